"""From features to a distribution over an action space."""

import math

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.networks.dense import Dense
from jaxrl.ops.distributions import RULED_OUT, Categorical, Distribution, Gaussian, Joint, Squashed
from jaxrl.spaces import Box, Choice, Discrete, Leaf, Space

GAIN = 0.01  # the first policy hardly depends on the observation


def output_sizes(space: Space) -> list[int]:
    """For each part of an action: its logits, or its means."""
    leaves = spaces.leaves(space).values()
    return [math.prod(x.shape) if isinstance(x, Box) else sum(x.counts) for x in leaves]


class PolicyHead(nn.Module):
    """Categorical for discrete parts; else Gaussian, with one learnt deviation per entry.

    Unless it `projects`, it takes the logits and means themselves, in the order of the parts.
    With `state_dependent_std`, the deviation depends on the observation too.
    """

    space: Space
    log_std_init: float
    projects: bool = True
    state_dependent_std: bool = False

    @nn.compact
    def __call__(self, x: Array, mask: Array | None) -> Distribution:
        lone, made, offset, masked = isinstance(self.space, Leaf), [], 0, 0
        leaves = zip(spaces.leaves(self.space).values(), output_sizes(self.space), strict=True)
        for index, (leaf, size) in enumerate(leaves):
            number = "" if lone else index
            if self.projects:
                name = f"{'mean' if isinstance(leaf, Box) else 'logits'}{number}"
                y = Dense(size, GAIN, name=name)(x)
            else:
                y, offset = x[:, offset : offset + size], offset + size
            if isinstance(leaf, Box):
                start = nn.initializers.constant(self.log_std_init)
                log_std = self.param(f"log_std{number}", start, leaf.shape, "float32")
                mean = y.reshape(len(y), *leaf.shape)
                if self.state_dependent_std:
                    change = Dense(size, GAIN, name=f"spread{number}")(x)
                    log_std = log_std[None] + change.reshape(mean.shape)
                made.append(_continuous(leaf, mean, log_std))
            else:
                made.append(
                    _discrete(leaf, y, None if mask is None else mask[:, masked:][:, :size])
                )
                masked += size
        return made[0] if lone else Joint(spaces.assemble(self.space, made))


def _continuous(space: Box, mean: Array, log_std: Array) -> Distribution:
    if not space.squashed:
        return Gaussian(mean, log_std)
    return Squashed(mean, log_std, len(space.shape))


def _discrete(space: Choice, logits: Array, mask: Array | None) -> Distribution:
    """An entry for which the mask allows nothing may take any of its values."""
    if not isinstance(space, Discrete):
        logits = _by_entry(space, logits, RULED_OUT)
        mask = None if mask is None else _by_entry(space, mask, False)
    if mask is not None:
        logits = jnp.where(mask | ~mask.any(-1, keepdims=True), logits, RULED_OUT)
    return Categorical(logits, len(space.shape))


def _by_entry(space: Choice, x: Array, fill: float) -> Array:
    """`[B, sum of the counts] -> [B, ...shape, largest count]`."""
    counts = np.array(space.counts)[:, None]
    values = np.arange(counts.max())
    if counts.min() < counts.max():
        picks = counts.cumsum(0) - counts + np.minimum(values, counts - 1)
        x = jnp.where((values < counts)[None], x[:, picks], fill)
    return x.reshape(len(x), *space.shape, len(values))
