"""Stacks of layers. Those for images map `[B, H, W, C]` to `[B, features]`."""

from collections.abc import Callable, Sequence

import flax.linen as nn
from jax import Array

from jaxrl.networks.convolution import Conv, max_pool
from jaxrl.networks.dense import Dense

Activation = Callable[[Array], Array]
Layer = tuple[int, int, int]  # channels, size, stride

NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015
LIGHT = ((16, 8, 4), (32, 4, 2))  # Mnih et al. 2013
FULLYCONV = ((16, 5, 1), (32, 3, 1))  # Vinyals et al. 2017
IMPALA_CHANNELS = (16, 32, 32)


def smallest_side(layers: Sequence[Layer]) -> int:
    """The side that these layers reduce to one pixel."""
    side = 1
    for _, size, stride in reversed(layers):
        side = (side - 1) * stride + size
    return side


class MLP(nn.Module):
    """Dense layers, each with an activation."""

    widths: tuple[int, ...]
    activation: Activation

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths):
            x = self.activation(Dense(width, name=f"dense{index}")(x))
        return x


class CNN(nn.Module):
    """Convolutions, each with an activation. If `padded`, a stride of 1 keeps the image's size."""

    layers: tuple[Layer, ...]
    activation: Activation
    platform: str
    padded: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, layer in enumerate(self.layers):
            padding = layer[1] // 2 * self.padded
            x = self.activation(Conv(*layer, self.platform, padding, name=f"conv{index}")(x))
        return x.reshape(len(x), -1)


class Impala(nn.Module):
    """The deep network of Espeholt et al. 2018, fig. 3: a stage for each of `channels`."""

    channels: tuple[int, ...]
    activation: Activation
    platform: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def convolve(x: Array, channels: int, gain: float, name: str) -> Array:
            return Conv(channels, 3, 1, self.platform, 1, gain, name=name)(x)

        for stage, channels in enumerate(self.channels):
            x = max_pool(convolve(x, channels, 1.0, f"conv{stage}"))
            for block in (f"block{stage}a", f"block{stage}b"):
                y = convolve(self.activation(x), channels, 2**0.5, f"{block}_first")
                # Without normalisation, full-sized branches would double the variance in each.
                x = x + convolve(self.activation(y), channels, 0.5, f"{block}_second")
        return self.activation(x).reshape(len(x), -1)
