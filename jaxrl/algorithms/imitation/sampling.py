"""Samples timesteps from demonstrations and from rollouts."""

import jax
import jax.numpy as jnp
from jax import Array


def sample_indices(key: Array, allowed: Array, shape: tuple[int, ...]) -> Array:
    """Returns indices that are uniform over those `allowed`, or the last one if there are none."""
    counts = jnp.cumsum(allowed, dtype=jnp.int32)
    ranks = jax.random.randint(key, shape, 0, counts[-1])
    return jnp.minimum(jnp.searchsorted(counts, ranks, "right"), len(allowed) - 1)
