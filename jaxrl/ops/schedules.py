"""Factors that scale a setting as training goes on."""

from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxrl.types import Scalar

Schedule = Literal["constant", "linear", "cosine"]
ADAPTIVE_RANGE = (0.01, 10.0)


def factor(schedule: Schedule, progress: Array) -> Array:
    """1 at `progress` 0. Linear and cosine schedules fall to 0 at `progress` 1."""
    if schedule == "linear":
        return 1 - progress
    if schedule == "cosine":
        return 0.5 * (1 + jnp.cos(jnp.pi * progress))
    return jnp.ones_like(progress)


def adapt_to_kl(scale: Array, kl: Array, target: Scalar) -> Array:
    """Divides `scale` by 1.5 above twice the target KL, and multiplies it below half of it."""
    change = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(kl < target / 2, 1.5, 1.0))
    return jnp.clip(scale * change, *ADAPTIVE_RANGE)
