"""Running means and variances, for normalising observations, rewards and advantages.

```python
running = moments.init(obs.shape[2:])
running = moments.merge(running, moments.of(obs, valid))  # obs is [T, N, ...]
normalized = running.standardize(obs)
```
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

# This is added to each variance. It lies below the variance of data in any practical units, and
# above the rounding errors of float64.
_VARIANCE_FLOOR = 1e-18


class Moments(NamedTuple):
    """The mean and the variance of a set of samples.

    Attributes:
        count: The number of samples. It is a float32 scalar, so it can pass 2^31.
        mean: Their mean, in the shape of one sample.
        var: Their variance, in the same shape and without Bessel's correction.
    """

    count: Array  # type: ignore[assignment]  # It hides tuple.count.
    mean: Array
    var: Array

    @property
    def std(self) -> Array:
        """The standard deviation is never 0, so it is safe to divide by."""
        return jnp.sqrt(self.var + _VARIANCE_FLOOR)

    def standardize(self, x: Array) -> Array:
        """Returns (x - mean) / std, for samples `x` with any batch axes."""
        mean = jnp.broadcast_to(self.mean, x.shape)
        scale = jnp.broadcast_to(1 / self.std, x.shape)
        return (x - mean) * scale

    def restore(self, x: Array) -> Array:
        """Returns x * std + mean, which undoes `standardize` for scalar samples."""
        return x * self.std + self.mean


def init(shape: tuple[int, ...] = ()) -> Moments:
    """Returns the moments of no samples of a given shape, with a mean of 0 and a variance of 1."""
    return Moments(
        count=jnp.zeros((), jnp.float32),
        mean=jnp.zeros(shape, jnp.float32),
        var=jnp.ones(shape, jnp.float32),
    )


def of(x: Array, valid: Array) -> Moments:
    """Computes the moments of the valid samples of a batch.

    Args:
        x: The samples, `[*batch, *shape]`.
        valid: Which samples count, `[*batch]`.

    Returns:
        Their moments, with a mean and a variance of `[*shape]`.
    """
    axes = tuple(range(valid.ndim))
    count = valid.sum(dtype=jnp.float32)
    mask = jnp.expand_dims(valid, range(valid.ndim, x.ndim))

    def average(y: Array) -> Array:
        return jnp.where(mask, y, 0.0).sum(axes) / jnp.maximum(count, 1)

    # One pass will not do: E[x²] - E[x]² cancels in float32 when the mean is large. The second pass
    # also corrects the rounding of the first, which would give a constant a deviation.
    rough_mean = average(x)
    centered = x - jnp.expand_dims(rough_mean, axes)
    error = average(centered)
    mean = rough_mean + error
    return Moments(count, mean, jnp.maximum(average(centered * centered) - error * error, 0))


def merge(a: Moments, b: Moments) -> Moments:
    """Combines the moments of two sets of samples (Chan, Golub and LeVeque 1979).

        mean = mean_a + w δ,  var = (1 - w) var_a + w var_b + w (1 - w) δ²

    Here w is the share of the samples that are in `b`, and δ = mean_b - mean_a.

    Args:
        a: The moments of the first set, which may be empty.
        b: The moments of the second, of the same shape.

    Returns:
        The moments of their union.
    """
    count = a.count + b.count
    share = b.count / jnp.maximum(count, 1)
    delta = b.mean - a.mean
    var = (1 - share) * a.var + share * b.var + share * (1 - share) * jnp.square(delta)
    return Moments(count, a.mean + share * delta, var)
