"""Running means and variances."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# Added to each variance. It is below that of any units in use, and above float64's rounding.
_FLOOR = 1e-18


class Moments(NamedTuple):
    """The mean and variance of `count` samples. A float counts past 2^31."""

    count: Array  # type: ignore[assignment]  # hides tuple.count
    mean: Array
    var: Array

    @property
    def std(self) -> Array:
        return jnp.sqrt(self.var + _FLOOR)

    def standardize(self, x: Array) -> Array:
        mean, scale = (jnp.broadcast_to(y, x.shape) for y in (self.mean, 1 / self.std))
        return (x - mean) * scale

    def restore(self, x: Array) -> Array:
        """The inverse of `standardize`, for scalar samples."""
        return x * self.std + self.mean


def init(shape: tuple[int, ...] = ()) -> Moments:
    """Moments of no samples, which standardise nothing."""
    return Moments(*(jnp.full(s, x, jnp.float32) for s, x in (((), 0), (shape, 0), (shape, 1))))


def of(x: Array, valid: Array) -> Moments:
    """The moments of the valid samples. `valid` covers the leading axes of `x`.

    Two passes: E[x²] - E[x]² cancels to nothing in float32 when the mean is large. The second
    also corrects the first's rounding, which would otherwise pass for the deviation of a constant.
    """
    axes = tuple(range(valid.ndim))
    count = valid.sum(dtype=jnp.float32)
    mask = jnp.expand_dims(valid, range(valid.ndim, x.ndim))

    def average(y: Array) -> Array:
        return jnp.where(mask, y, 0.0).sum(axes) / jnp.maximum(count, 1)

    rough = average(x)
    rest = x - jnp.expand_dims(rough, axes)
    error = average(rest)
    return Moments(count, rough + error, jnp.maximum(average(rest * rest) - error * error, 0))


def merge(a: Moments, b: Moments) -> Moments:
    """The moments of both sets of samples (Chan, Golub and LeVeque 1979)."""
    count = a.count + b.count
    share = b.count / jnp.maximum(count, 1)
    delta = b.mean - a.mean
    var = (1 - share) * a.var + share * b.var + share * (1 - share) * jnp.square(delta)
    return Moments(count, a.mean + share * delta, var)
