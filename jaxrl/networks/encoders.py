"""From observations to feature vectors."""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.networks.convolution import Conv
from jaxrl.networks.dense import Dense
from jaxrl.spaces import Box, Discrete, Space

Activation = Callable[[Array], Array]

NATURE_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, size, stride
NATURE_SMALLEST = 36  # the side that those layers reduce to one pixel


def as_floats(space: Space, obs: Array) -> Array:
    """Raw observations as float32: one-hot if discrete, and pixels scaled to [0, 1]."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(obs - space.start, space.n, dtype=jnp.float32)
    if space.layout and space.dtype == "uint8":
        return obs.astype(jnp.float32) * (1 / 255)
    return obs.astype(jnp.float32)


def float_shape(space: Space) -> tuple[int, ...]:
    """The shape of one observation after `as_floats`."""
    return (space.n,) if isinstance(space, Discrete) else space.shape


def fits_nature(space: Space) -> bool:
    """Whether observations are images that are large enough for `NatureCNN`."""
    if not isinstance(space, Box) or not space.layout:
        return False
    return all(space.shape[space.layout.index(side)] >= NATURE_SMALLEST for side in "HW")


class MLP(nn.Module):
    """Dense layers, each with an activation."""

    widths: tuple[int, ...]
    activation: Activation
    cpu_gradient: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths):
            x = self.activation(Dense(width, self.cpu_gradient, name=f"dense{index}")(x))
        return x


class NatureCNN(nn.Module):
    """The three convolutions of Mnih et al. 2015, `[B, ...image] -> [B, features]`."""

    channels_first: bool
    activation: Activation
    precision: str
    platform: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.astype(self.precision)
        if self.channels_first:
            x = x.transpose(0, 2, 3, 1)
        for index, layer in enumerate(NATURE_LAYERS):
            x = self.activation(Conv(*layer, self.platform, name=f"conv{index}")(x))
        return x.reshape(len(x), -1).astype(jnp.float32)
