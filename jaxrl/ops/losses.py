"""Losses and diagnostics, per sample unless they say otherwise."""

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Scalar
from jaxrl.ops import moments


def clipped_surrogate(log_ratio: Array, advantage: Array, clip: Scalar) -> Array:
    """PPO's policy loss: -min(r A, clip(r, 1 - ε, 1 + ε) A).

    Schulman et al. 2017, eq. 7. Both arrays have one shape, which the result keeps.
    """
    chex.assert_equal_shape([log_ratio, advantage])
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def value_loss(value: Array, old_value: Array, target: Array, clip: Scalar | None) -> Array:
    """(V - R)², or with `clip` the larger of that and the error of V held near its old value."""
    chex.assert_equal_shape([value, old_value, target])
    error = jnp.square(value - target)
    if clip is None:
        return error
    held = old_value + jnp.clip(value - old_value, -clip, clip)
    return jnp.maximum(error, jnp.square(held - target))


def chosen(values: Array, action: Array) -> Array:
    """Each action's own entry of `values`, which is `[..., actions]`."""
    chex.assert_shape(action, values.shape[:-1])
    return jnp.where(jax.nn.one_hot(action, values.shape[-1], dtype=bool), values, 0.0).sum(-1)


def approximate_kl(log_ratio: Array) -> Array:
    """r - 1 - log r: an unbiased estimate of KL(old, new) that is never negative."""
    return jnp.expm1(log_ratio) - log_ratio


def explained_variance(target: Array, error: Array, valid: Array) -> Array:
    """1 - Var(error) / Var(target) over the valid rows, or 0 for a constant target."""
    spread = moments.of(target, valid).var
    return jnp.where(spread > 0, 1 - moments.of(error, valid).var / (spread + 1e-20), 0.0)
