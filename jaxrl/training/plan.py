"""From what a user gave to a checked agent and env, before anything runs or is written."""

import math
from collections.abc import Mapping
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
from jaxrl.settings import Setting, Values, setting
from jaxrl.spaces import EnvSpec
from jaxrl.types import Agent, DeviceEnv, HostEnv, Job
from jaxrl.xla import require_memory

_INT32_MAX = 2**31 - 1  # the device counts iterations and a rollout's rows in int32
_BYTES_BESIDE_OBS = 32  # the least that a row's reward, flags, action and extras take


@dataclass(frozen=True)
class RunSettings:
    """The budget, the seed, and how often to log and save."""

    title = "Run"
    steps: int = setting(1_000_000, "env steps to take, rounded up to whole iterations", least=1)
    seed: int = setting(0, "decides every random number", least=0, most=2**32 - 1)
    log_every: int | None = setting(
        None, "steps between rows of metrics. Default: a hundredth of the budget", least=1
    )
    checkpoint_every: int | None = setting(
        None, "steps between checkpoints. Default: every five minutes", least=1
    )
    deterministic: bool = setting(True, "on a GPU, use only operations that repeat exactly")


@dataclass(frozen=True)
class Plan:
    """A run that is ready to start. `config` holds every setting that it uses."""

    config: Config
    run: RunSettings
    env_id: EnvId
    env: DeviceEnv | HostEnv
    agent: Agent
    iterations: int

    @property
    def batch(self) -> int:
        """Steps per iteration."""
        return self.agent.job.num_envs * self.agent.rollout_length

    @property
    def description(self) -> str:
        """What a saved policy says of itself. Numbers that a caller traces are left out."""
        values = {
            name: value
            for name, value in self.config.settings.items()
            if name not in settings.declared(RunSettings) and not _is_traced(value)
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


def make_plan(
    algo: str, env_name: str, stored: Values, given: Values, same_env: bool = True
) -> Plan:
    """Lays a file's `stored` settings over the preset, and the `given` ones over those.

    Both come from `parse`. `same_env` says whether the file was written for this env.
    """
    known = known_settings(algo)
    if not same_env:
        stored = {name: x for name, x in stored.items() if name not in ("backend", "env_kwargs")}
    chosen = _override(known, stored, given)
    env_id = envs.find(env_name, chosen.get("backend"))
    tuned = parse(known, preset(algo, env_id.family, env_id.id))
    values = {name: s.default for name, s in known.items()} | _override(known, tuned, chosen)
    values["backend"] = env_id.backend

    env = envs.make(env_id, settings.build(EnvSettings, values))
    batch = values["num_envs"] * values["rollout_length"]
    iterations = -(-values["steps"] // batch)
    _check_size(env.spec, values, iterations)
    job = Job(env.spec, jax.default_backend(), values["num_envs"], float(iterations))
    agent: Agent = settings.build(agent_class(algo), values, job=job).checked()

    values |= settings.flatten(agent)
    values["log_every"] = values["log_every"] or max(batch, values["steps"] // 100)
    if not isinstance(env, DeviceEnv):
        values["env_groups"] = env.groups
    facts = {"family": env_id.family, "spec": env.spec}
    unused = _unused(known, values, **facts)
    # A file's setting is no mistake if only an override makes it idle.
    idle_in_file = _unused(known, values | stored, **facts).keys() & stored.keys()
    if not same_env or stored.get("backend", env_id.backend) != env_id.backend:
        idle_in_file.clear()
    if refused := [name for name in unused if name in given or name in idle_in_file]:
        raise UsageError(
            "\n".join(
                f"{name} = {values[name]!r} would have no effect: it needs {unused[name]}."
                for name in refused
            )
        )
    used = {name: value for name, value in values.items() if name not in unused}
    run = settings.build(RunSettings, values)
    return Plan(Config(algo, env_name, used), run, env_id, env, agent, iterations)


def _check_size(spec: EnvSpec, values: Values, iterations: int) -> None:
    num_envs, length = values["num_envs"], values["rollout_length"]
    sizes = f"num_envs * rollout_length = {num_envs} * {length}"
    row = math.prod(spec.observation.shape) * np.dtype(spec.observation.dtype).itemsize
    needed = num_envs * (length + 1) * (row + _BYTES_BESIDE_OBS)
    require_memory(needed, f"a rollout of {sizes} steps", "Lower one of the two.")
    if num_envs * length > _INT32_MAX:
        raise UsageError(f"{sizes} is above {_INT32_MAX:,}. Lower one of the two.")
    if iterations > _INT32_MAX:
        raise UsageError(
            f"steps = {values['steps']} is over {_INT32_MAX:,} iterations of {sizes} steps. "
            "Lower steps, or raise num_envs."
        )


def _override(known: Mapping[str, Setting], under: Values, over: Values) -> Values:
    replaced = {known[name].replaces for name, value in over.items() if value is not None}
    merged = {n: under[n] | x for n, x in over.items() if isinstance(under.get(n), dict)}
    return {name: value for name, value in under.items() if name not in replaced} | over | merged


def _unused(known: Mapping[str, Setting], values: Values, **facts: Any) -> dict[str, str]:
    """The settings that this run would not use, and what each needs."""
    facts |= {name: math.nan if _is_traced(value) else value for name, value in values.items()}
    return {n: s.needs.description for n, s in known.items() if s.needs and not s.needs.test(facts)}


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)
