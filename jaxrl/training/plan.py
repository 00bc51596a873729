"""From what a user gave to a checked agent and env, before anything runs or is written."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxrl import envs, settings
from jaxrl.agents import agent_class
from jaxrl.envs.settings import EnvId, EnvSettings
from jaxrl.errors import UsageError, suggest
from jaxrl.presets import preset
from jaxrl.runs import policy
from jaxrl.runs.config import Config
from jaxrl.settings import Setting, Values
from jaxrl.spaces import EnvSpec
from jaxrl.training.settings import RunSettings
from jaxrl.types import Agent, DeviceEnv, HostEnv, Job

_INT32_MAX = 2**31 - 1  # the device counts iterations and a rollout's rows in int32
_BYTES_BESIDE_OBS = 32  # the least that a row's reward, flags, action and extras take


@dataclass(frozen=True)
class Plan:
    """One choice of settings, ready to start. `config` holds every setting that it uses."""

    config: Config
    run: RunSettings
    env_id: EnvId
    env: DeviceEnv | HostEnv
    agent: Agent
    iterations: int
    idle: dict[str, str]  # the user's settings that it would not use, each with a message

    @property
    def batch(self) -> int:
        """Steps per iteration."""
        return self.agent.job.num_envs * self.agent.rollout_length

    @property
    def steps(self) -> int:
        """The budget, rounded up to whole iterations."""
        return self.iterations * self.batch

    @functools.cached_property
    def description(self) -> str:
        """What a saved policy says of itself. Numbers that a caller traces are left out."""
        of_run = settings.declared(RunSettings)
        values = {
            name: value
            for name, value in self.config.settings.items()
            if name not in of_run and not _is_traced(value)
        }
        return policy.describe(self.config.algo, self.config.env, values, self.env.spec)


def known_settings(algo: str) -> dict[str, Setting]:
    return settings.declared(RunSettings, EnvSettings, agent_class(algo))


def parse(known: Mapping[str, Setting], given: Mapping[str, Any]) -> Values:
    """The checked values, or a `UsageError` with a line for each mistake."""
    values, mistakes = {}, []
    for name, value in given.items():
        try:
            if name not in known:
                raise UsageError(f"unknown setting {name!r}.{suggest(name, known)}")
            values[name] = known[name].parse(value)
        except UsageError as error:
            mistakes.append(str(error))
    if mistakes:
        raise UsageError("\n".join(mistakes))
    return values


class Planner:
    """Plans runs of one algorithm on one env. Plans with the same env settings share their env.

    `same_env` says whether the settings of a file were written for this env.
    """

    def __init__(self, algo: str, env_name: str, same_env: bool = True) -> None:
        self._algo, self._env_name, self.same_env = algo, env_name, same_env
        self.known = known_settings(algo)
        self._found = functools.cache(self._find)
        self._envs: dict[str, DeviceEnv | HostEnv] = {}

    def plan(self, stored: Values, given: Values) -> Plan:
        """Lays a file's `stored` settings over the preset, and the `given` ones over those.

        Both come from `parse`.
        """
        known = self.known
        if not self.same_env:
            stored = {n: x for n, x in stored.items() if n not in ("backend", "env_kwargs")}
        chosen = override(known, stored, given)
        env_id, tuned = self._found(chosen.get("backend"))
        values = {name: s.default for name, s in known.items()} | override(known, tuned, chosen)
        values["backend"] = env_id.backend

        env = self._make(env_id, settings.build(EnvSettings, values))
        batch = values["num_envs"] * values["rollout_length"]
        iterations = -(-values["steps"] // batch)
        _check_size(values, iterations)
        job = Job(env.spec, jax.default_backend(), values["num_envs"], float(iterations))
        agent: Agent = settings.build(agent_class(self._algo), values, job=job).checked()

        values |= settings.flatten(agent)
        values["log_every"] = values["log_every"] or max(batch, values["steps"] // 100)
        if not isinstance(env, DeviceEnv):
            values["env_groups"] = env.groups
        facts = {"family": env_id.family, "spec": env.spec}
        unused = _unused(known, values, **facts)
        # A file's setting is no mistake if only an override makes it idle.
        idle_in_file = (
            _unused(known, values | stored, **facts).keys() & stored.keys() & chosen.keys()
        )
        if not self.same_env or stored.get("backend", env_id.backend) != env_id.backend:
            idle_in_file.clear()
        idle = {
            name: f"{name} = {values[name]!r} would have no effect: it needs {needs}."
            for name, needs in unused.items()
            if name in given or name in idle_in_file
        }
        unused |= {name: "" for name in ("seeds", "sweep") if not values[name]}
        config = Config(
            self._algo, self._env_name, {n: values[n] for n in known if n not in unused}
        )
        run = settings.build(RunSettings, values)
        return Plan(config, run, env_id, env, agent, iterations, idle)

    def _find(self, backend: str | None) -> tuple[EnvId, Values]:
        env_id = envs.find(self._env_name, backend)
        return env_id, parse(self.known, preset(self._algo, env_id.family, env_id.id))

    def _make(self, env_id: EnvId, env_settings: EnvSettings) -> DeviceEnv | HostEnv:
        if (key := repr(env_settings)) not in self._envs:
            self._envs[key] = envs.make(env_id, env_settings)
        return self._envs[key]


def refuse_idle(plans: Sequence[Plan], spared: Collection[str] = ()) -> None:
    """Refuses the user's settings that none of the plans would use, but for the `spared` ones."""
    everywhere = [name for name in plans[0].idle if all(name in plan.idle for plan in plans)]
    if idle := [plans[0].idle[name] for name in everywhere if name not in spared]:
        raise UsageError("\n".join(idle))


def make_plan(algo: str, env_name: str, given: Values) -> Plan:
    """The plan of a lone run without a file."""
    plan = Planner(algo, env_name).plan({}, given)
    refuse_idle([plan])
    return plan


def rollout_bytes(spec: EnvSpec, num_envs: int, length: int) -> int:
    """The least that one member's rollout takes."""
    row = math.prod(spec.observation.shape) * np.dtype(spec.observation.dtype).itemsize
    return num_envs * (length + 1) * (row + _BYTES_BESIDE_OBS)


def _check_size(values: Values, iterations: int) -> None:
    num_envs, length = values["num_envs"], values["rollout_length"]
    sizes = f"num_envs * rollout_length = {num_envs} * {length}"
    if num_envs * length > _INT32_MAX:
        raise UsageError(f"{sizes} is above {_INT32_MAX:,}. Lower one of the two.")
    if iterations > _INT32_MAX:
        raise UsageError(
            f"steps = {values['steps']} is over {_INT32_MAX:,} iterations of {sizes} steps. "
            "Lower steps, or raise num_envs."
        )


def override(known: Mapping[str, Setting], under: Values, over: Values) -> Values:
    replaced = {known[name].replaces for name, value in over.items() if value is not None}
    merged = {n: under[n] | x for n, x in over.items() if isinstance(under.get(n), dict)}
    return {name: value for name, value in under.items() if name not in replaced} | over | merged


def _unused(known: Mapping[str, Setting], values: Values, **facts: Any) -> dict[str, str]:
    """The settings that this run would not use, and what each needs."""
    facts |= {name: math.nan if _is_traced(value) else value for name, value in values.items()}
    return {n: s.needs.description for n, s in known.items() if s.needs and not s.needs.test(facts)}


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
