"""Scoring a saved policy on fresh envs."""

import functools
import os
import statistics
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from jaxrl import envs, keys, settings
from jaxrl.collect.play import Player, play
from jaxrl.envs.settings import OF_ONE_ENV, EnvId, EnvSettings
from jaxrl.errors import DivergenceError, UsageError
from jaxrl.keys import Purpose
from jaxrl.runs import policy_file
from jaxrl.runs.policy import Policy, agent_of, description_of
from jaxrl.settings import Values, parse, setting
from jaxrl.training import hardware
from jaxrl.training.settings import EPISODE_CAP, MOST_EVAL_ENVS
from jaxrl.types import DeviceEnv, HostEnv, PyTree

_OF_TRAINING = ("num_envs", "env_groups", "env_threads")
Source = Policy | str | os.PathLike[str]


@dataclass(frozen=True)
class PlaySettings:
    """Which policy plays, how, and in what env."""

    title = "Playing"
    seed: int = setting(
        0, "decides the envs, which differ from training's", least=0, most=2**32 - 1
    )
    best: bool = setting(False, "the policy that scored highest in the run's evaluations")
    member: int | None = setting(None, "which member of a population. Default: the best", least=0)
    stochastic: bool = setting(False, "sample actions, in place of taking the most likely")
    max_steps: int = setting(
        EPISODE_CAP, "cut a game short after so many steps, with a warning", least=1, most=2**24
    )
    backend: Literal["gymnax", "envpool"] | None = setting(None, "in place of the run's")
    env_kwargs: dict[str, Any] = setting({}, "the env's own options, over the run's")
    episodic_life: bool | None = setting(None, "Atari: in place of the run's")


@dataclass(frozen=True)
class EvaluationSettings:
    """How many games to score."""

    title = "Evaluation"
    play: PlaySettings
    episodes: int = setting(10, "whole games to play", least=1, most=2**24)
    num_envs: int | None = setting(
        None, f"envs that share them. Default: one for each, up to {MOST_EVAL_ENVS}", least=1
    )
    log_info: tuple[str, ...] = setting(
        (),
        "keys of the env's info to read at the end of each game. Default: the run's",
        metavar="KEY",
    )


@dataclass(frozen=True)
class Evaluation:
    """Raw, whole-game returns. `info` has each game's last value of the keys in `log_info`."""

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]
    info: dict[str, list[float]] = field(default_factory=dict)


def evaluate(policy: Source, env: str | None = None, **options: Any) -> Evaluation:
    """Plays a policy, or that of a run, on `env` or else on the env that it was trained on.

    The options are the flags of `jaxrl eval`, such as `episodes` (10), `seed` (0), `stochastic`,
    `best`, `member` and `env_kwargs`.
    """
    return score(policy, env, options, lambda _: None, lambda x: warnings.warn(x, stacklevel=4))


def score(
    source: Source,
    env: str | None,
    options: Mapping[str, Any],
    say: Callable[[str], None],
    warn: Callable[[str], None],
) -> Evaluation:
    given = parse(settings.declared(EvaluationSettings), options)
    asked: EvaluationSettings = settings.build(EvaluationSettings, given)
    num_envs = asked.num_envs or min(asked.episodes, MOST_EVAL_ENVS)
    if num_envs > asked.episodes:
        raise UsageError(f"num_envs = {num_envs}: it must be at most episodes = {asked.episodes}.")
    match = Match(source, env, given, num_envs, say)
    cap = asked.play.max_steps
    scores = play(match.player(match.env), match.params, match.roots, games=asked.episodes, cap=cap)
    if scores.faults:
        raise DivergenceError(scores.faults[0])
    if scores.cut[0]:
        warn(describe_cut(int(scores.cut[0]), cap))
    returns, lengths = scores.returns[0].tolist(), scores.lengths[0].tolist()
    info = dict(zip(match.env.info_keys, scores.info[0].T.tolist(), strict=True))
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), returns, lengths, info)


def describe_cut(games: int, cap: int) -> str:
    return f"{games:,} of the games did not end within max_steps = {cap:,}, and stopped there."


class Match:
    """A policy and the envs in which it is to play. `given` holds parsed `PlaySettings`."""

    def __init__(
        self,
        source: Source,
        env: str | None,
        given: Values,
        num_envs: int,
        say: Callable[[str], None],
    ) -> None:
        self._asked: PlaySettings = settings.build(PlaySettings, given)
        hardware.prepare(deterministic=True)
        self.policy = self._choose(source, say)
        self.env_id, self.env_settings = self._find(env, given, num_envs)
        self.env, spec = envs.make(self.env_id, self.env_settings), agent_of(self.policy).job.spec
        if self.env.spec != spec:
            raise UsageError(
                f"{self.env_id} has {self.env.spec}, but the policy was made for {spec}."
            )
        self.params: PyTree = jax.tree.map(lambda x: np.asarray(x)[None], self.policy.params)
        self.roots = keys.derived(keys.roots([self._asked.seed]), Purpose.EVALUATE)

    def player(self, env: DeviceEnv | HostEnv) -> Player:
        agent, num_envs = agent_of(self.policy), self.env_settings.num_envs
        act = functools.partial(agent.act, greedy=not self._asked.stochastic)
        return Player(env, act, agent.initial_carry(), self.policy.params, num_envs=num_envs)

    def _choose(self, source: Source, say: Callable[[str], None]) -> Policy:
        member, best = self._asked.member, self._asked.best
        if isinstance(source, Policy):
            if member is not None or best:
                name = "best" if best else "member"
                raise UsageError(
                    f"{name} would have no effect: a Policy is one member. Give the run."
                )
            return source
        stored = policy_file.read(source, best)
        if member is None and (size := len(stored.places)) > 1:
            say(f"member {stored.default} of {size}, the best; --member picks another")
        return stored.policy(member)

    def _find(self, env: str | None, given: Values, num_envs: int) -> tuple[EnvId, EnvSettings]:
        described, known = description_of(self.policy), settings.declared(EnvSettings)
        stored, backend = described["settings"], self._asked.backend
        same = env in (None, described["env"]) and backend in (None, stored.get("backend"))
        dropped = _OF_TRAINING if same else _OF_TRAINING + OF_ONE_ENV
        values = parse(known, {n: x for n, x in stored.items() if n in known and n not in dropped})
        found = envs.find(env or described["env"], backend or values.get("backend"))
        if self._asked.episodic_life is not None and found.family != "atari":
            raise UsageError("episodic_life would have no effect: it needs an Atari game.")
        values |= {n: given[n] for n in ("episodic_life", "log_info") if given.get(n) is not None}
        of_run: EnvSettings = settings.build(EnvSettings, values | {"backend": found.backend})
        return found, of_run.for_playing(num_envs, self._asked.env_kwargs)
