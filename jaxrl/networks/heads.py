"""The layer that turns features into a distribution over an action space."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.networks.dense import Dense
from jaxrl.ops.distributions import (
    RULED_OUT,
    Categorical,
    Distribution,
    Gaussian,
    Joint,
    NoisyTanh,
    Squashed,
)
from jaxrl.spaces import Box, Choice, Discrete, Leaf, Space

GAIN = 0.01  # small, so that the initial policy hardly depends on the observation


def output_sizes(space: Space) -> list[int]:
    """Returns the number of logits or means for each part of an action."""
    leaves = spaces.leaves(space).values()
    return [math.prod(x.shape) if isinstance(x, Box) else sum(x.counts) for x in leaves]


class PolicyHead(nn.Module):
    """Maps features `[B, F]` and any mask `[B, choices]` to a distribution over actions.

    Discrete parts are categorical. Continuous parts are Gaussian, with a learnt standard deviation
    for each entry.

    Attributes:
        space: The action space.
        log_std_init: The log of the initial standard deviation.
        projects: Whether dense layers compute the logits and means. If false, the input already
            holds them, in the order of the parts.
        state_dependent_std: Whether the standard deviation also depends on the features.
    """

    space: Space
    log_std_init: float
    projects: bool = True
    state_dependent_std: bool = False

    @nn.compact
    def __call__(self, x: Array, mask: Array | None, noise: Array | None = None) -> Distribution:
        """Returns the distribution. With `noise`, continuous parts have that fixed deviation."""
        is_leaf = isinstance(self.space, Leaf)
        parts: list[Distribution] = []
        offset = 0
        mask_offset = 0
        leaves = zip(spaces.leaves(self.space).values(), output_sizes(self.space), strict=True)
        for index, (leaf, size) in enumerate(leaves):
            number = "" if is_leaf else index
            if self.projects:
                name = f"{'mean' if isinstance(leaf, Box) else 'logits'}{number}"
                y = Dense(size, GAIN, name=name)(x)
            else:
                y = x[:, offset : offset + size]
                offset = offset + size
            if isinstance(leaf, Box) and noise is not None:
                log_std = jnp.full(leaf.shape, jnp.log(noise))
                parts.append(NoisyTanh(y.reshape(len(y), *leaf.shape), log_std, leaf.unsquashed))
            elif isinstance(leaf, Box):
                start = nn.initializers.constant(self.log_std_init)
                log_std = self.param(f"log_std{number}", start, leaf.shape, "float32")
                mean = y.reshape(len(y), *leaf.shape)
                if self.state_dependent_std:
                    change = Dense(size, GAIN, name=f"spread{number}")(x)
                    log_std = log_std[None] + change.reshape(mean.shape)
                if leaf.squashed:
                    rank = len(leaf.shape)
                    parts.append(Squashed(mean, log_std, rank, unsquashed=leaf.unsquashed))
                else:
                    parts.append(Gaussian(mean, log_std, len(leaf.shape)))
            else:
                allowed = None if mask is None else mask[:, mask_offset:][:, :size]
                parts.append(_discrete(leaf, y, allowed))
                mask_offset += size
        return parts[0] if is_leaf else Joint(spaces.assemble(self.space, parts))


def allowed_by(mask: Array) -> Array:
    """Returns which values a policy may pick. Where the mask allows nothing, it may pick any."""
    return mask | ~mask.any(-1, keepdims=True)


def _discrete(space: Choice, logits: Array, mask: Array | None) -> Distribution:
    """Returns a masked categorical."""
    if not isinstance(space, Discrete):
        logits = _by_entry(space, logits, RULED_OUT)
        mask = None if mask is None else _by_entry(space, mask, False)
    if mask is not None:
        logits = jnp.where(allowed_by(mask), logits, RULED_OUT)
    return Categorical(logits, len(space.shape))


def _by_entry(space: Choice, x: Array, fill: float) -> Array:
    """Reshapes `[B, sum of counts]` to `[B, *shape, largest count]`, padded with `fill`."""
    counts = np.array(space.counts)[:, None]
    values = np.arange(counts.max())
    if counts.min() < counts.max():
        picks = counts.cumsum(0) - counts + np.minimum(values, counts - 1)
        x = jnp.where((values < counts)[None], x[:, picks], fill)
    return x.reshape(len(x), *space.shape, len(values))
