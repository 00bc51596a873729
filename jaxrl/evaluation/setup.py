"""Opens a saved policy and builds the envs in which it is to run, for `eval` and `record`."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.algorithms import presets
from jaxrl.algorithms.choice import read_algorithm
from jaxrl.config import fields, literals, trust
from jaxrl.config.fields import parse, setting
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core import keys
from jaxrl.core.env import DeviceEnv, EnvLoop, HostEnv
from jaxrl.core.keys import Purpose
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.engine import memory
from jaxrl.envs import lookup, params
from jaxrl.envs.env_settings import Backend, EnvId, EnvSettings, parse_backend
from jaxrl.envs.workers import wrappers
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import UsageError
from jaxrl.networks.network_settings import read_module
from jaxrl.planning.run_settings import EPISODE_CAP
from jaxrl.policy import loading
from jaxrl.policy.policy import Policy, algorithm_of, description_of
from jaxrl.rollout.episodes import EvalRunner
from jaxrl.runtime import hardware
from jaxrl.spaces import Box, Discrete, Space, Tuple
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import policy_file

Source = Policy | str | os.PathLike[str]

_OF_TRAINING = ("domain_randomization", "env_groups", "env_threads", "env_loop")
_OVERRIDES = ("backend", "episodic_life", "log_info", "wrapper", "env_loop")
_OF_GYMNASIUM = ("wrapper", "workers", "first_rank")


def _named_again(what: str, parser: Callable[[Any], ObjectRef]) -> Any:
    return setting(None, f"{what}, named again", parser=parser, metavar="FILE.py:NAME")


@dataclass(frozen=True)
class PolicyChoice:
    """Which of a run's policies to open, and the code that it needs."""

    title = "The policy"
    best: bool = setting(False, "take the policy that scored highest in the run's evaluations")
    member: int | None = setting(None, "which member of a population. Default: the best", ge=0)
    trust: bool = setting(False, "allow the code, programs and paths that the run names")
    algo: ObjectRef | None = _named_again("your algorithm, if it has its own model", read_algorithm)
    encoder: ObjectRef | None = _named_again("the policy's own encoder", read_module)
    network: ObjectRef | None = _named_again("the policy's own network", read_module)


@dataclass(frozen=True)
class PlaySettings:
    """Which policy runs, how, and in what env."""

    title = "Playing"
    choice: PolicyChoice
    seed: int = setting(
        0, "the seed of the envs, whose episodes differ from training's", ge=0, le=2**32 - 1
    )
    stochastic: bool | None = setting(
        None,
        "sample actions, in place of taking the most likely. Default: as the env's preset says, "
        "which is only on Navix",
    )
    max_steps: int = setting(
        EPISODE_CAP, "cut an episode short after so many steps, with a warning", ge=1, le=2**24
    )
    backend: Backend | None = setting(
        None, "the env suite, in place of the run's", parser=parse_backend, metavar="SUITE"
    )
    env_kwargs: dict[str, Any] = setting({}, "the env's own options, which override the run's")
    env_params: dict[str, Any] = setting(
        {}, "values for the env's parameters, which override the run's", parser=params.parse_values
    )
    reset_options: dict[str, Any] = setting(
        {}, "the options of every reset of a Gymnasium env, which override the run's"
    )
    episodic_life: bool | None = setting(
        None, "whether a lost life ends an Atari episode. Default: as in the run"
    )
    env_loop: EnvLoop | None = setting(
        None,
        "how envpool is stepped: compiled pays off in long evaluations, and changes no result. "
        "Default: stepwise",
    )
    wrapper: tuple[Any, ...] = setting(
        (), "the wrappers, in place of the run's; or none", parser=wrappers.parse, metavar="NAME"
    )
    workers: int | None = setting(
        None, "processes for Gymnasium envs. Default: the run's number for each env", ge=0
    )
    first_rank: int = setting(
        0, "the rank of the first Gymnasium env, to keep clear of a run that is going", ge=0
    )


@contextlib.contextmanager
def open_resources(
    play: PlaySettings, warn: Callable[[str], None], render: bool = False
) -> Iterator[EnvResources]:
    """Provides the `EnvResources` of an `EvalSetup`. At the end it closes the envs, and warns."""
    env_resources = EnvResources(play.seed, Purpose.EVALUATE, render=render)
    with contextlib.closing(env_resources):
        env_resources.skip_ranks(play.first_rank)
        try:
            yield env_resources
        finally:
            for text in env_resources.take_warnings():
                warn(text.partition("\n")[0])


def describe_cut(episodes: int, max_steps: int) -> str:
    """Returns the warning for episodes that were cut short."""
    return (
        f"{episodes:,} of the episodes did not end within max_steps = {max_steps:,}, and stopped "
        "there. If this env never ends an episode, train it with --time-limit."
    )


class EvalSetup:
    """A policy, and the envs in which it is to run.

    Args:
        source: A policy, a run or a path.
        env: The env, or None for the one that the policy trained on.
        user_settings: The parsed `PlaySettings` that the user gave.
        num_envs: How many envs run at once. Unless the user has set this, an env that may be open
            only once runs alone.
        env_resources: What `open_resources` provides.
        say: Receives notices.
    """

    def __init__(
        self,
        source: Source,
        env: Any,
        user_settings: Values,
        num_envs: int,
        env_resources: EnvResources,
        say: Callable[[str], None],
    ) -> None:
        self._play: PlaySettings = fields.build(PlaySettings, user_settings)
        hardware.prepare(deterministic=True)
        self.policy = open_policy(source, user_settings, say)
        self.env_id, self.env_settings = find_env(self.policy, env, user_settings, num_envs)
        self.stochastic = self._play.stochastic
        if self.stochastic is None:
            self.stochastic = presets.evaluation(self.env_id.family).get("eval_stochastic", False)
            if self.stochastic:
                say("actions are sampled, as the preset says; --no-stochastic takes the likeliest")
        self.env = lookup.make(self.env_id, self.env_settings, env_resources)
        if self._play.env_loop and isinstance(self.env, DeviceEnv):
            raise UsageError("env_loop would have no effect: this env steps on the device.")
        memory.check_envs(
            [(self.env, self.env_settings.num_envs)], str(self.env_id), "Lower num_envs"
        )
        made_for = algorithm_of(self.policy).context.spec
        spec, self._regroup = regroup_for_policy(self.env.spec, made_for)
        mismatch = spec.mismatch(made_for, str(self.env_id))
        if mismatch:
            raise UsageError(mismatch)
        self.params: PyTree = jax.tree.map(lambda x: np.asarray(x)[None], self.policy.params)
        self.roots = keys.derived(keys.roots([self._play.seed]), Purpose.EVALUATE)

    def runner(self, env: DeviceEnv | HostEnv, keep_states: bool = False) -> EvalRunner:
        """Returns what runs the policy in `env`, which is this one's env or a form of it."""
        actor = algorithm_of(self.policy).actor

        def act(params: PyTree, key: Array, carry: PyTree, step: TimeStep) -> Any:
            step = step._replace(obs=self._regroup(step.obs))
            return actor.act(params, key, carry, step, greedy=not self.stochastic)

        num_envs = env.size or self.env_settings.num_envs
        carry = actor.initial_carry()
        return EvalRunner(
            env,
            act,
            carry,
            self.policy.params,
            num_envs=num_envs,
            keep_states=keep_states,
            env_params=params.fixed(env, self.env_settings.env_params),
        )


def open_policy(source: Source, user_settings: Values, say: Callable[[str], None]) -> Policy:
    """Returns the policy that the parsed `PolicyChoice` in `user_settings` picks from `source`."""
    choice: PolicyChoice = fields.build(PolicyChoice, user_settings)
    if isinstance(source, Policy):
        if choice.member is not None or choice.best:
            name = "best" if choice.best else "member"
            raise UsageError(f"{name} would have no effect: a Policy is one member. Give the run.")
        for name in sorted(user_settings.keys() & trust.MODULES):
            raise UsageError(f"{name} would have no effect: a Policy has its modules.")
        return source
    file = policy_file.read(source, choice.best, choice.trust)
    size = len(file.places)
    if choice.member is None and size > 1:
        say(f"member {file.default} of {size}, the best; --member picks another")
    loaded = loading.trusted_in(source)
    return loading.policy_from(file, choice.member, user_settings, choice.trust, loaded)


def find_env(
    policy: Policy, env: Any, user_settings: Values, num_envs: int
) -> tuple[EnvId, EnvSettings]:
    """Returns the env in which a policy is to run. `EvalSetup` explains the arguments."""
    play: PlaySettings = fields.build(PlaySettings, user_settings)
    values = _env_values(policy, env, user_settings, play)
    values["env_params"] = values.get("env_params", {}) | play.env_params
    if play.workers is not None:
        values["workers"] = play.workers
    options = {"eval_env_kwargs": play.env_kwargs, "eval_reset_options": play.reset_options}
    found = lookup.choose(values["env"], values | options)
    if play.episodic_life is not None and found.family != "atari":
        raise UsageError("episodic_life would have no effect: it needs an Atari game.")
    for name in _OF_GYMNASIUM:
        if found.backend != "gymnasium" and (user_settings.get(name) or values.get(name)):
            raise UsageError(f"{name} would have no effect: it needs a Gymnasium env.")
    of_run: EnvSettings = fields.build(EnvSettings, values | {"backend": found.backend})
    if not user_settings.get("num_envs") and of_run.may_open_once(found):
        num_envs = 1
    if play.workers is not None:  # They are a total, and not the run's number for each env.
        of_run = dataclasses.replace(of_run, num_envs=num_envs)
    return found, of_run.for_evaluation(num_envs, play.env_kwargs, play.reset_options)


def _env_values(policy: Policy, env: Any, user_settings: Values, play: PlaySettings) -> Values:
    """Returns the policy's env settings, under what this process knows, under the user's."""
    described = description_of(policy)
    declarations = fields.declared(EnvSettings)
    names = (declarations.keys() & described["settings"].keys()) - set(_OF_TRAINING)
    values = parse(declarations, {name: described["settings"][name] for name in sorted(names)})
    values["env"] = ObjectRef(described["env"])
    overrides = {
        name: x for name, x in user_settings.items() if name in _OVERRIDES and x is not None
    }
    if env is not None:
        overrides["env"] = lookup.read(env).with_absolute_path(Path())
    of_process = dict(loading.trusted_in(policy).env)
    options = {}
    for name in ("env_kwargs", "reset_options"):
        options[name] = None if name in of_process else getattr(play, name)
        # A sweep's members differ in their options, and share only the objects among them.
        values[name] = literals.filled(values.get(name, {}), of_process.pop(name, {}))
    is_same = "env" not in overrides or overrides["env"].stands_for(values["env"])
    if play.backend and not lookup.is_same_backend(play.backend, values.get("backend")):
        is_same = False
    if not is_same:
        dropped = {"workers", *(name for name, x in declarations.items() if x.env_specific)}
        dropped.remove("origins")  # The policy's inputs are relative to them, in any env.
        of_process = {name: x for name, x in of_process.items() if name not in dropped}
        values = {name: x for name, x in values.items() if name not in dropped}
    if not play.choice.trust:
        named = overrides | of_process | options
        trust.check("the policy", trust.not_given(values, named))
    return values | of_process | overrides


def regroup_for_policy(
    spec: EnvSpec, made_for: EnvSpec
) -> tuple[EnvSpec, Callable[[PyTree], PyTree]]:
    """Adapts an env's observations to a policy, if only their grouping differs.

    For example, one back end gives Blackjack's three numbers as an array, and another as a tuple.

    Args:
        spec: The spec of the env in which the policy is to run.
        made_for: The spec of the env on which it was trained.

    Returns:
        `spec` with its observation grouped as the policy expects, and a function that regroups an
        observation. If there is nothing to adapt, they are `spec` and the identity.
    """
    provided = spec.preprocessor.raw
    expected = made_for.preprocessor.raw
    if spec.mask or not (_hold_the_same(provided, expected) or _hold_the_same(expected, provided)):
        return spec, lambda obs: obs

    def regroup(obs: PyTree) -> PyTree:
        if isinstance(expected, Box):
            return jnp.stack(obs, -1).astype(expected.dtype)
        return tuple(jnp.unstack(obs.astype(Discrete.dtype), axis=-1))

    steps = dataclasses.replace(spec.preprocessor, raw=expected)
    return dataclasses.replace(spec, observation=steps.space, preprocessing=steps), regroup


def _hold_the_same(array: Space, numbers: Space) -> bool:
    if not isinstance(array, Box) or not isinstance(numbers, Tuple):
        return False
    parts = numbers.parts
    return array.shape == (len(parts),) and all(isinstance(part, Discrete) for part in parts)
