"""Values as categorical distributions over evenly spaced bins, learnt by cross-entropy.

The bins span -`LIMIT` to `LIMIT`, and rewards are scaled so that the returns lie within that range.
The last axis of every array of logits or probabilities runs over the bins.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

LIMIT = 5.0
_SMOOTHING = 0.75  # This is the deviation of a smoothed target, in bins.


def centers(bins: int) -> np.ndarray:
    """Returns the value that each bin stands for."""
    return np.linspace(-LIMIT, LIMIT, bins, dtype=np.float32)


def mean(logits: Array) -> Array:
    """Returns the expected value, `[...]`, of logits `[..., bins]`."""
    values = jnp.broadcast_to(centers(logits.shape[-1]), logits.shape)
    return (jax.nn.softmax(logits) * values).sum(-1)


def cross_entropy(logits: Array, target: Array) -> Array:
    """Returns the loss, `[...]`, of logits against target probabilities, which get no gradient."""
    return -(jax.lax.stop_gradient(target) * jax.nn.log_softmax(logits)).sum(-1)


def regression_loss(logits: Array, target: Array) -> Array:
    """Returns the loss, `[B]`, of logits `[B, bins]` against one number each, `[B]`.

    The number is spread over its neighbouring bins by a Gaussian, as in HL-Gauss (Farebrother et
    al. 2024, arXiv:2403.03950).
    """
    distance = _distances(target, logits.shape[-1])
    return cross_entropy(logits, jax.nn.softmax(-0.5 * jnp.square(distance / _SMOOTHING)))


def backup(
    next_logits: Array, reward: Array, discount: Array, widest: float | None = None
) -> Array:
    """Returns the distribution of `reward + discount * Z` (Bellemare et al. 2017, eq. 7).

    Each bin's probability moves to its new value, and is shared between the two nearest bins.

    Args:
        next_logits: The distribution of Z, `[B, bins]`.
        reward: The rewards, `[B]`.
        discount: The discounts, `[B]`.
        widest: If Z's standard deviation is larger than this, Z is first narrowed about its mean.

    Returns:
        Probabilities, `[B, bins]`.
    """
    bins = next_logits.shape[-1]
    probabilities = jax.nn.softmax(next_logits)
    values = jnp.broadcast_to(centers(bins), next_logits.shape)
    if widest is not None:
        middle = mean(next_logits)[:, None]
        deviation = jnp.sqrt((probabilities * jnp.square(values - middle)).sum(1, keepdims=True))
        values = middle + (values - middle) * (widest / jnp.maximum(deviation, widest))
    moved = reward[:, None] + discount[:, None] * values
    shares = jnp.maximum(1 - jnp.abs(_distances(moved, bins)), 0)  # [B, from, to]
    return (probabilities[..., None] * shares).sum(1)


def _distances(value: Array, bins: int) -> Array:
    """Returns by how many bins each value, clipped to the range, lies above each bin's centre."""
    position = (jnp.clip(value, -LIMIT, LIMIT) + LIMIT) * ((bins - 1) / (2 * LIMIT))
    return position[..., None] - np.arange(bins, dtype=np.float32)[(None,) * value.ndim]
