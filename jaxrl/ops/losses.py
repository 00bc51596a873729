"""Losses and diagnostics. Losses are per sample, so that the caller can mask and average them."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Scalar
from jaxrl.ops import moments


def clipped_surrogate(log_ratio: Array, advantage: Array, clip: Scalar) -> Array:
    """Computes PPO's policy loss (Schulman et al. 2017, eq. 7).

        L = -min(r A, clip(r, 1 - ε, 1 + ε) A)

    Args:
        log_ratio: log r, the action's log-probability now minus that when it was taken, `[...]`.
        advantage: A, of the same shape.
        clip: ε.

    Returns:
        The loss of each sample, `[...]`.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def value_loss(value: Array, old_value: Array, target: Array, clip: Scalar | None) -> Array:
    """Computes the critic's squared error, with PPO's optional clipping and no factor of 1/2.

        L = max((V - R)², (V_old + clip(V - V_old, -c, c) - R)²)

    Args:
        value: V, the critic's output, `[...]`.
        old_value: V_old, its output before the update, of the same shape.
        target: R, of the same shape.
        clip: c, or None for the plain error (V - R)².

    Returns:
        The loss of each sample, `[...]`.
    """
    chex.assert_equal_shape([value, old_value, target])
    error = jnp.square(value - target)
    if clip is None:
        return error
    clipped = old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum(error, jnp.square(clipped - target))


def chosen(values: Array, action: Array, axis: int = -1) -> Array:
    """Picks the entry of the action that was taken, such as Q(s, a) out of Q(s, ·).

    Args:
        values: A number for each action, `[..., A]`.
        action: The integer actions, `[...]`.
        axis: The axis of the actions. With -2, `values` has a vector for each, `[..., A, bins]`.

    Returns:
        Each sample's entry, in the shape of `values` without that axis.
    """
    chex.assert_shape(action, values.shape[:axis])
    is_taken = jax.nn.one_hot(action, values.shape[axis], dtype=bool)
    return jnp.where(jnp.expand_dims(is_taken, tuple(range(axis + 1, 0))), values, 0.0).sum(axis)


def approximate_kl(log_ratio: Array) -> Array:
    """Estimates KL(old ‖ new) as r - 1 - log r, which is unbiased and never negative.

    Args:
        log_ratio: log r = log new(a) - log old(a), for actions of the old policy, `[...]`.

    Returns:
        The estimate from each sample, `[...]`.
    """
    return jnp.expm1(log_ratio) - log_ratio


def explained_variance(target: Array, error: Array, valid: Array) -> Array:
    """Measures how well a critic fits, as 1 - Var(error) / Var(target).

    Args:
        target: The critic's targets, `[...]`.
        error: The targets minus its predictions, of the same shape.
        valid: Which samples count, of the same shape.

    Returns:
        A scalar that is 1 for a perfect fit, and 0 if the target is constant.
    """
    variance = moments.of(target, valid).var
    return jnp.where(variance > 0, 1 - moments.of(error, valid).var / (variance + 1e-20), 0.0)
