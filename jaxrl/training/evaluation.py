"""Scoring a saved policy on fresh envs."""

import contextlib
import os
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.config import fields, literals, trust
from jaxrl.config.fields import parse, setting
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core import keys
from jaxrl.core.env import DeviceEnv, EnvLoop, HostEnv
from jaxrl.core.keys import Purpose
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs import suites
from jaxrl.envs.env_settings import Backend, EnvId, EnvSettings, parse_backend
from jaxrl.envs.workers import wrappers
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import DivergenceError, UsageError
from jaxrl.networks.network_settings import read_module
from jaxrl.policy import loading
from jaxrl.policy.policy import Policy, algorithm_of, description_of
from jaxrl.rollout.episodes import EvalRunner, run_episodes
from jaxrl.runtime import hardware
from jaxrl.storage import policy_file
from jaxrl.training import regrouping
from jaxrl.training.limits import MAX_HOST_ENVS
from jaxrl.training.run_settings import EPISODE_CAP, MAX_EVAL_ENVS

_OF_TRAINING = ("env_groups", "env_threads", "env_loop")
_OVERRIDES = ("backend", "episodic_life", "log_info", "wrapper", "env_loop")
_OF_GYMNASIUM = ("wrapper", "workers", "first_rank")
_AGAIN: dict[str, Any] = {"parser": read_module, "metavar": "FILE.py:NAME"}
Source = Policy | str | os.PathLike[str]


@dataclass(frozen=True)
class PlaySettings:
    """Which policy plays, how, and in what env."""

    title = "Playing"
    seed: int = setting(0, "decides the envs, which differ from training's", ge=0, le=2**32 - 1)
    best: bool = setting(False, "the policy that scored highest in the run's evaluations")
    member: int | None = setting(None, "which member of a population. Default: the best", ge=0)
    stochastic: bool = setting(False, "sample actions, in place of taking the most likely")
    max_steps: int = setting(
        EPISODE_CAP, "cut a game short after so many steps, with a warning", ge=1, le=2**24
    )
    backend: Backend | None = setting(
        None, "the env suite, in place of the run's", parser=parse_backend, metavar="SUITE"
    )
    env_kwargs: dict[str, Any] = setting({}, "the env's own options, over the run's")
    episodic_life: bool | None = setting(None, "Atari: in place of the run's")
    env_loop: EnvLoop | None = setting(
        None, "envpool: compiled pays off in long evaluations; changes no result. Default: stepwise"
    )
    wrapper: tuple[Any, ...] = setting(
        (), "in place of the run's; or none", parser=wrappers.parse, metavar="NAME"
    )
    workers: int | None = setting(
        None, "processes for Gymnasium envs. Default: the run's number for each env", ge=0
    )
    first_rank: int = setting(
        0, "the rank of the first Gymnasium env, to keep clear of a run that is going", ge=0
    )
    trust: bool = setting(False, "allow the code, programs and paths that the run names")
    encoder: ObjectRef | None = setting(None, "the policy's own encoder, named again", **_AGAIN)
    network: ObjectRef | None = setting(None, "the policy's own network, named again", **_AGAIN)


@dataclass(frozen=True)
class EvaluationSettings:
    """How many games to score."""

    title = "Evaluation"
    play: PlaySettings
    episodes: int = setting(10, "whole games to play", ge=1, le=2**24)
    num_envs: int | None = setting(
        None,
        f"envs that share them. Default: one for each, up to {MAX_EVAL_ENVS}",
        ge=1,
        le=MAX_HOST_ENVS,
    )
    log_info: tuple[str, ...] = setting(
        (),
        "keys of the env's info to read at the end of each game. Default: the run's",
        metavar="KEY",
    )


@dataclass(frozen=True)
class Evaluation:
    """Raw, whole-game returns. `info` has each game's last value of the keys in `log_info`.

    A team's return is the sum of the `player_returns`.
    """

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    info: dict[str, list[float]] = field(default_factory=dict)
    player_returns: dict[str, list[float]] = field(default_factory=dict)


def evaluate(policy: Source, env: Any = None, **options: Any) -> Evaluation:
    """Plays a policy, or that of a run, on `env` or else on the env that it was trained on.

    The options are the flags of `jaxrl eval`, such as `episodes` (10), `seed` (0), `stochastic`,
    `best`, `member`, `env_kwargs` and `trust`.
    """
    return score(policy, env, options, lambda _: None, lambda x: warnings.warn(x, stacklevel=4))


def score(
    source: Source,
    env: Any,
    options: Mapping[str, Any],
    say: Callable[[str], None],
    warn: Callable[[str], None],
) -> Evaluation:
    given = parse(fields.declared(EvaluationSettings), options)
    asked: EvaluationSettings = fields.build(EvaluationSettings, given)
    num_envs = asked.num_envs or min(asked.episodes, MAX_EVAL_ENVS)
    if num_envs > asked.episodes:
        raise UsageError(f"num_envs = {num_envs}: it must be at most episodes = {asked.episodes}.")
    cap = asked.play.max_steps
    with playing(asked.play, warn) as env_resources:
        match = EvalSetup(source, env, given, num_envs, env_resources, say)
        player = match.player(match.env)
        scores = run_episodes(
            player, match.params, match.roots, episodes=asked.episodes, max_steps=cap
        )
    if scores.errors:
        raise DivergenceError(scores.errors[0])
    if scores.cut[0]:
        warn(describe_cut(int(scores.cut[0]), cap))
    returns, lengths = scores.returns[0].tolist(), scores.lengths[0].tolist()
    told = iter(scores.info[0].T.tolist())
    info, players = (
        {x: next(told) for x in own} for own in (match.env.info_keys, match.env.spec.players)
    )
    mean, std = statistics.fmean(returns), statistics.pstdev(returns)
    return Evaluation(mean, std, returns, lengths, info, players)


@contextlib.contextmanager
def playing(
    asked: PlaySettings, warn: Callable[[str], None], drawn: bool = False
) -> Iterator[EnvResources]:
    """A fleet for a `EvalSetup`, which is closed at the end."""
    with contextlib.closing(
        EnvResources(asked.seed, Purpose.EVALUATE, render=drawn)
    ) as env_resources:
        env_resources.skip_ranks(asked.first_rank)
        try:
            yield env_resources
        finally:
            for text in env_resources.take_warnings():
                warn(text.partition("\n")[0])


def describe_cut(games: int, cap: int) -> str:
    return f"{games:,} of the games did not end within max_steps = {cap:,}, and stopped there."


class EvalSetup:
    """A policy and the envs in which it is to play. `given` holds parsed `PlaySettings`."""

    def __init__(
        self,
        source: Source,
        env: Any,
        given: Values,
        num_envs: int,
        env_resources: EnvResources,
        say: Callable[[str], None],
    ) -> None:
        self._asked: PlaySettings = fields.build(PlaySettings, given)
        hardware.prepare(deterministic=True)
        self.policy = self._choose(source, given, say)
        self.env_id, self.env_settings = self._find(env, given, num_envs)
        self.env = suites.make(self.env_id, self.env_settings, env_resources)
        if self._asked.env_loop and isinstance(self.env, DeviceEnv):
            raise UsageError("env_loop would have no effect: this env steps on the device.")
        made_for = algorithm_of(self.policy).context.spec
        spec, self._regroup = regrouping.for_policy(self.env.spec, made_for)
        if mismatch := spec.mismatch(made_for, str(self.env_id)):
            raise UsageError(mismatch)
        self.params: PyTree = jax.tree.map(lambda x: np.asarray(x)[None], self.policy.params)
        self.roots = keys.derived(keys.roots([self._asked.seed]), Purpose.EVALUATE)

    def player(self, env: DeviceEnv | HostEnv) -> EvalRunner:
        algorithm, num_envs = algorithm_of(self.policy), env.size or self.env_settings.num_envs

        def act(params: PyTree, key: Array, carry: PyTree, step: TimeStep) -> Any:
            step = step._replace(obs=self._regroup(step.obs))
            return algorithm.actor.act(params, key, carry, step, greedy=not self._asked.stochastic)

        return EvalRunner(
            env, act, algorithm.actor.initial_carry(), self.policy.params, num_envs=num_envs
        )

    def _choose(self, source: Source, given: Values, say: Callable[[str], None]) -> Policy:
        member, best = self._asked.member, self._asked.best
        if isinstance(source, Policy):
            if member is not None or best:
                name = "best" if best else "member"
                raise UsageError(
                    f"{name} would have no effect: a Policy is one member. Give the run."
                )
            if named := given.keys() & trust.MODULES:
                raise UsageError(f"{named.pop()} would have no effect: a Policy has its modules.")
            return source
        stored = policy_file.read(source, best)
        if member is None and (size := len(stored.places)) > 1:
            say(f"member {stored.default} of {size}, the best; --member picks another")
        return stored.policy(member, self._asked.trust, given, loading.trusted_in(source))

    def _find(self, env: Any, given: Values, num_envs: int) -> tuple[EnvId, EnvSettings]:
        described, known = description_of(self.policy), fields.declared(EnvSettings)
        stored, asked = described["settings"], self._asked
        values = {name: x for name, x in stored.items() if name in known}
        values = parse(known, {name: x for name, x in values.items() if name not in _OF_TRAINING})
        values["env"] = ObjectRef(described["env"])
        over = {name: x for name, x in given.items() if name in _OVERRIDES and x is not None}
        over |= {} if env is None else {"env": suites.read(env).with_absolute_path(Path())}
        of_process = dict(loading.trusted_in(self.policy).env)
        options_are_own = "env_kwargs" in of_process
        # A sweep's members differ in their options, and share only the objects among them.
        values["env_kwargs"] = literals.filled(
            values.get("env_kwargs", {}), of_process.pop("env_kwargs", {})
        )
        same = "env" not in over or over["env"].stands_for(values["env"])
        if asked.backend and not suites.is_same_backend(asked.backend, values.get("backend")):
            same = False
        if not same:
            dropped = {"workers", *(name for name, x in known.items() if x.env_specific)}
            of_process = {name: x for name, x in of_process.items() if name not in dropped}
            values = {name: x for name, x in values.items() if name not in dropped}
        if not asked.trust:
            named = (
                over | of_process | {"env_kwargs": None if options_are_own else asked.env_kwargs}
            )
            trust.check("the policy", trust.not_given(values, named))
        values |= of_process | over
        if asked.workers is not None:
            values |= {"workers": asked.workers, "num_envs": num_envs}

        found = suites.choose(values["env"], values | {"eval_env_kwargs": asked.env_kwargs})
        if asked.episodic_life is not None and found.family != "atari":
            raise UsageError("episodic_life would have no effect: it needs an Atari game.")
        idle = [name for name in _OF_GYMNASIUM if given.get(name) or values.get(name)]
        if idle and found.backend != "gymnasium":
            raise UsageError(f"{idle[0]} would have no effect: it needs a Gymnasium env.")
        of_run: EnvSettings = fields.build(EnvSettings, values | {"backend": found.backend})
        return found, of_run.for_evaluation(num_envs, asked.env_kwargs)
