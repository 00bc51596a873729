"""All that decides the shape of a network."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax

from jaxrl.config.user_code import ObjectRef
from jaxrl.networks import encoders, kernels, user_modules
from jaxrl.networks.dense import Dense
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.networks.noisy import NoisyDense
from jaxrl.runtime.hardware import cpu_has_bfloat16
from jaxrl.spaces.env_spec import EnvSpec

_NARROW = 32  # channels


@dataclass(frozen=True)
class NetworkConfig:
    """What a model is built from. A `Model` has it as `self.config`.

    Attributes:
        settings: The encoder, the hidden layers, the recurrent core and so on.
        spec: The env's spaces, `spec.observation` and `spec.action`.
        platform: "cpu", "gpu" or "tpu".
        extra_features: Takes this config and a name, and returns a Flax module from the network's
            `Inputs` to features, `[B, F]`, which are joined to the hidden layers' result.
    """

    settings: NetworkSettings
    spec: EnvSpec
    platform: str
    extra_features: Callable[..., Any] | None = None

    @property
    def activation(self) -> encoders.Activation:
        """The function that the setting `activation` names."""
        return getattr(nn, self.settings.activation)

    @property
    def dense(self) -> type[Dense]:
        """The class of dense layers that obeys the setting `noisy`."""
        return NoisyDense if self.settings.noisy else Dense

    @property
    def core_gradient(self) -> bool:
        """Whether a recurrent core uses its own gradient, which ignores `at_precision`."""
        return kernels.in_gradient() and not self._needs_full_precision

    @property
    def convolves_by_products(self) -> bool:
        """Whether the encoder's convolutions run as matrix products, which a CPU may prefer."""
        settings = self.settings
        if self.platform != "cpu" or not settings.has_strided_cnn or kernels.in_forward_mode():
            return False
        if settings.precision == "bfloat16":
            return True
        # In float32, only the gradient of narrow layers is faster that way.
        is_narrow = all(channels <= _NARROW for channels, _, _ in settings.layers)
        return is_narrow and kernels.in_cpu_gradient()

    @property
    def reads_inputs(self) -> bool:
        """Whether a part of the network other than the encoders reads the observation."""
        return bool(self.extra_features) or self.settings.team.reads_inputs

    def dense_layers(self, widths: tuple[int, ...], name: str) -> nn.Module:
        """Returns layers of these widths that obey `activation`, `layer_norm` and so on."""
        if self.settings.residual:
            return encoders.ResidualMLP(widths, self.activation, name=name)
        return encoders.MLP(
            widths, self.activation, self.settings.layer_norm, self.dense, name=name
        )

    def at_precision(self) -> contextlib.AbstractContextManager[Any]:
        """Returns a context in which matrix products obey the setting `precision`.

        By default a GPU uses TF32 for them, and a TPU bfloat16. A CPU that has instructions for
        bfloat16 uses them to train large dense layers.
        """
        if self._needs_full_precision:
            return jax.default_matmul_precision("highest")
        if self.platform == "cpu" and self.settings.precision != "float32" and cpu_has_bfloat16():
            return kernels.rounding_gradients()
        return contextlib.nullcontext()

    def user_module(self, code: ObjectRef) -> Any:
        """Returns the user's encoder or network as a Linen module."""
        return user_modules.instance(code, self.spec)

    @property
    def _needs_full_precision(self) -> bool:
        return self.settings.precision == "float32" and self.platform != "cpu"
