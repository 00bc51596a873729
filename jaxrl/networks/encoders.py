"""The MLPs, and the convolutional encoders, which map images `[B, H, W, C]` to `[B, features]`."""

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
EXPANSION = 4  # Inside a residual block, the features are so many times as wide.


def smallest_side(layers: Sequence[Layer]) -> int:
    """Returns the side of the smallest image that the layers accept, which becomes one pixel."""
    side = 1
    for _, size, stride in reversed(layers):
        side = (side - 1) * stride + size
    return side


def _normalized(x: Array, index: int) -> Array:
    return nn.LayerNorm(dtype=x.dtype, name=f"norm{index}")(x)


class MLP(nn.Module):
    """A stack of `Dense` layers, with an activation after each, the last one included.

    Calling it maps `[B, inputs]` to `[B, widths[-1]]`. Without widths, it returns its input.

    Attributes:
        widths: The number of outputs of each layer.
        activation: The nonlinearity, such as `jax.nn.relu`.
        layer_norm: Whether layer normalisation comes before each activation.
        dense: The class of the layers.
    """

    widths: tuple[int, ...]
    activation: Activation
    layer_norm: bool = False
    dense: type[Dense] = Dense

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths):
            x = self.dense(width, name=f"dense{index}")(x)
            x = self.activation(_normalized(x, index) if self.layer_norm else x)
        return x


class ResidualMLP(nn.Module):
    """The residual MLP of SimBa (Lee et al. 2025, arXiv:2410.09754).

        x ← x + Dense(activation(Dense(LayerNorm(x))))

    It has such a block for each of `widths`, and a last layer normalisation. A linear layer leads
    into the first block, and into each that changes the width. Without widths, it does nothing.
    """

    widths: tuple[int, ...]
    activation: Activation

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths):
            if index == 0 or width != x.shape[-1]:
                x = Dense(width, 1.0, name=f"embed{index}")(x)
            y = nn.LayerNorm(name=f"norm{index}")(x)
            y = self.activation(Dense(EXPANSION * width, name=f"expand{index}")(y))
            x = x + Dense(width, 1.0, name=f"project{index}")(y)
        return nn.LayerNorm(name="last_norm")(x) if self.widths else x


class CNN(nn.Module):
    """A stack of convolutions, each followed by the activation.

    If `padded` is true, a layer with a stride of 1 keeps the size of the image. With `layer_norm`,
    each pixel's channels are normalised before the activation. The first `Conv` gets `frames`.
    """

    layers: tuple[Layer, ...]
    activation: Activation
    platform: str
    padded: bool = False
    layer_norm: bool = False
    frames: int = 1

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, (channels, size, stride) in enumerate(self.layers):
            padding = size // 2 if self.padded else 0
            frames = 1 if index else self.frames
            conv = Conv(
                channels, size, stride, self.platform, padding, frames=frames, name=f"conv{index}"
            )
            x = self.activation(_normalized(conv(x), index) if self.layer_norm else conv(x))
        return x.reshape(len(x), -1)


class Impala(nn.Module):
    """The deep network of Espeholt et al. 2018, fig. 3, with a stage for each of `channels`."""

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
