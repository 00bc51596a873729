"""One choice of settings that has passed its checks, with its algorithm and its envs."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl import spaces
from jaxrl.algorithms.choice import AlgorithmChoice, ExtensionSettings
from jaxrl.config import fields, trust
from jaxrl.config.fields import Setting
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.context import with_data
from jaxrl.core.env import DeviceEnv, EnvParams, HostEnv
from jaxrl.core.extensions import DataSource, SharedData
from jaxrl.core.types import PyTree
from jaxrl.envs.env_settings import EnvId
from jaxrl.errors import UsageError
from jaxrl.planning.run_settings import RunSettings
from jaxrl.policy import description
from jaxrl.policy.policy import Policy
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage.config_file import Config

_BYTES_BESIDE_OBS = 32  # A timestep's reward, flags, action and extras take at least this much.


@dataclass(frozen=True)
class Experiment:
    """One choice of settings, ready to start. Members that differ only in their seed share one.

    Attributes:
        config: Every setting that it uses, as `config.toml` stores them.
        declarations: The declarations of all settings that it could use.
        preset: Their values where the user gives none.
        run: The settings of the run as a whole.
        choice: The classes of the algorithm and its extensions.
        source: The env as the user gave it.
        env_id: The env as it was found.
        env: The env to train on.
        eval_env: The env for evaluations during training, if there are any. It is `env` itself if
            the two take turns.
        eval_env_params: The values that its parameters have in every episode of those.
        algorithm: The algorithm, with its settings.
        data_checksum: The checksum of the algorithm's `DataSource`, if it has one.
        iterations: The budget. For an endless one, it is as many as the device can count.
        unused: A message for each of the user's settings that it would not use.
        errors: What is wrong with it. The caller must report these, and not start.
    """

    config: Config
    declarations: dict[str, Setting]
    preset: dict[str, Any]
    run: RunSettings
    choice: AlgorithmChoice
    source: ObjectRef
    env_id: EnvId
    env: DeviceEnv | HostEnv
    eval_env: DeviceEnv | HostEnv | None
    eval_env_params: EnvParams
    algorithm: Algorithm
    data_checksum: str | None
    iterations: int
    unused: dict[str, str]
    errors: list[str]

    @property
    def steps_per_iteration(self) -> int:
        return self.algorithm.context.num_envs * self.algorithm.rollout_length

    @property
    def steps(self) -> int:
        """The budget, rounded up to whole iterations."""
        return self.iterations * self.steps_per_iteration

    @functools.cached_property
    def description(self) -> str:
        """What a saved policy says of itself. Numbers that a caller traces are left out."""
        sources = map(type, data_sources(self.algorithm))
        of_training = fields.declared(RunSettings, ExtensionSettings, *sources)
        values = {
            name: value
            for name, value in self.config.settings.items()
            if name not in of_training and not is_traced(value)
        }
        config = self.config
        of_env = {x: getattr(self.env, x, None) for x in ("replaced_wrappers", "policy_metadata")}
        return description.describe(config.algo, config.env, values, self.algorithm, **of_env)

    def policy(self, params: PyTree) -> Policy:
        """Returns the policy with these parameters, and with the code that has been loaded."""
        values = self.config.settings | {"env": self.source}
        shaping = (
            x for name, x in self.config.settings.items() if self.declarations[name].shapes_policy
        )
        modules = (self.choice.algorithm, *(x for x in shaping if isinstance(x, ObjectRef)))
        of_env = {name: values[name] for name in trust.OF_ENV if name in values}
        return Policy(params, self.description, trust.Trusted(modules, of_env))


def rollout_bytes(spec: EnvSpec, num_envs: int, length: int) -> int:
    """Returns the least memory that one member's rollout takes."""
    timestep = spaces.size_in_bytes(spec.observation) + _BYTES_BESIDE_OBS
    return num_envs * (length + 1) * math.prod(spec.agent_shape) * timestep


def is_traced(value: Any) -> bool:
    """Returns whether a setting's value is traced, as the caller of `make_train` may have it."""
    return isinstance(value, jax.core.Tracer)


def data_sources(algorithm: Algorithm) -> list[DataSource]:
    """Returns the algorithm's data source in a list, which is empty if it has none."""
    found = [x for x in vars(algorithm).values() if isinstance(x, DataSource)]
    if len(found) > 1:
        raise UsageError(f"{type(algorithm).__name__} may have only one DataSource.")
    return found


def attach_data(
    algorithm: Algorithm, load: Callable[[DataSource], SharedData]
) -> tuple[Algorithm, SharedData | None]:
    """Returns the algorithm with `context.data` filled in, and what `load` has read for it."""
    for source in data_sources(algorithm):
        data = load(source)
        return with_data(algorithm, data.arrays), data
    return algorithm, None


def checksum_settings(declarations: Mapping[str, Setting]) -> dict[str, str]:
    """Returns the name of each path that has a checksum, and of the setting that stores it."""
    return {name: x.checksum for name, x in declarations.items() if x.checksum}


def unused_in_all(experiments: Sequence[Experiment], spared: Collection[str] = ()) -> list[str]:
    """Returns a line for each of the user's settings that no experiment uses, but for `spared`."""
    return [
        message
        for name, message in experiments[0].unused.items()
        if name not in spared and all(name in x.unused for x in experiments)
    ]
