"""All that decides the shape of a network."""

import contextlib
import enum
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax

from jaxrl.config.user_code import ObjectRef
from jaxrl.networks import encoders, user_modules
from jaxrl.networks.heads import output_sizes
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.spaces.env_spec import EnvSpec


class Kind(enum.Enum):
    """What a network estimates."""

    STATE_VALUE = enum.auto()  # a policy, and the value of the state
    ACTION_VALUES = enum.auto()  # a policy, and the value of each discrete action
    GREEDY = enum.auto()  # only those values, on which its policy is ε-greedy
    DUELING = enum.auto()  # the same, as a state's value and each action's advantage
    SOFT = enum.auto()  # a policy of continuous actions, and two critics that are given one


@dataclass(frozen=True)
class NetworkConfig:
    settings: NetworkSettings
    spec: EnvSpec
    platform: str
    kind: Kind = Kind.STATE_VALUE
    in_loss: bool = False  # whether the gradient is about to be taken
    side: Any = None  # `AlgorithmContext.side`

    @property
    def cpu_gradient(self) -> bool:
        return self.in_loss and self.platform == "cpu"

    @property
    def core_gradient(self) -> bool:
        """Whether a memory uses its own gradient, which JAX traces outside `at_precision`."""
        return self.in_loss and not self._needs_full_precision

    @property
    def activation(self) -> encoders.Activation:
        return getattr(nn, self.settings.activation)

    @property
    def reads_inputs(self) -> bool:
        """Whether more than the encoders looks at the observation."""
        team = self.settings.team
        return bool(
            self.side or team.communication == "map" or (team.communication and team.reconstruction)
        )

    def at_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Within it, products obey `precision`. By default a GPU uses TF32, and a TPU bfloat16."""
        if self._needs_full_precision:
            return jax.default_matmul_precision("highest")
        return contextlib.nullcontext()

    def own(self, code: ObjectRef) -> Any:
        return user_modules.instance(code, sum(output_sizes(self.spec.action)))

    @property
    def _needs_full_precision(self) -> bool:
        return self.settings.precision == "float32" and self.platform != "cpu"
