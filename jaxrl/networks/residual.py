"""The residual MLP of SimBa (Lee et al. 2025, arXiv:2410.09754)."""

import flax.linen as nn
from jax import Array

from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import Activation

_EXPANSION = 4  # Inside a block, the features are so many times as wide.


class ResidualMLP(nn.Module):
    """A residual block for each of `widths`, and a last layer normalisation.

        x ← x + Dense(activation(Dense(LayerNorm(x))))

    A linear layer leads into the first block, and into each that is of another width than the one
    before. Without widths, it returns its input.
    """

    widths: tuple[int, ...]
    activation: Activation

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths):
            if index == 0 or width != x.shape[-1]:
                x = Dense(width, 1.0, name=f"embed{index}")(x)
            y = nn.LayerNorm(name=f"norm{index}")(x)
            y = self.activation(Dense(_EXPANSION * width, name=f"expand{index}")(y))
            x = x + Dense(width, 1.0, name=f"project{index}")(y)
        return nn.LayerNorm(name="last_norm")(x) if self.widths else x
