"""Steps that keep a policy near another."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Scalar

_SOLVED = 1e-12  # the squared residual, as a share of the first; float32 gets no further
_LEAST_CHANCE = 1e-6


def conjugate_gradient(
    product: Callable[[Array], Array], b: Array, iterations: int
) -> tuple[Array, Array]:
    """An x for which A x is near b, and x·A x. `product` multiplies by a positive definite A.

    Hestenes and Stiefel 1952. It takes `iterations` products, and stands still once it is solved.
    """
    chex.assert_rank(b, 1)

    def improve(_: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, direction = now
        image, size = product(direction), _dot(residual, residual)
        curvature = _dot(direction, image)
        open_ = (size > _SOLVED * _dot(b, b)) & (curvature > 0)
        step = jnp.where(open_, size / curvature, 0.0)
        residual -= step * image
        turn = jnp.where(open_, _dot(residual, residual) / size, 0.0)
        return x + step * direction, residual, residual + turn * direction

    x, residual, _ = jax.lax.fori_loop(0, iterations, improve, (jnp.zeros_like(b), b, b))
    return x, _dot(x, b - residual)


def backtrack(
    judge: Callable[[Array], tuple[Array, Array]], shrink: Scalar, tries: int
) -> tuple[Array, Array]:
    """The first of 1, `shrink`, `shrink`², ... that `judge` accepts, and the number that it gave.

    Both are 0 if it accepts none of the `tries`.
    """

    def attempt(now: tuple[Array, ...]) -> tuple[Array, Array, Array, Array]:
        share = jnp.asarray(shrink, jnp.float32) ** now[0]
        return now[0] + 1, *judge(share), share

    zero = jnp.zeros((), jnp.float32)
    _, accepted, number, share = jax.lax.while_loop(
        lambda now: ~now[1] & (now[0] < tries), attempt, (zero, zero > 0, zero, zero)
    )
    return jnp.where(accepted, share, 0.0), jnp.where(accepted, number, 0.0)


def held_near(gains: Array, chances: Array, average: Array, delta: Scalar) -> Array:
    """ACER's trust region: z = g - max(0, (k·g - δ) / |k|²) k (Wang et al. 2017, eq. 12).

    g and k are the gradients, by the policy's `chances`, of its objective and of KL(average,
    policy). `gains` and the result are gradients by the logs of the chances. All are `[..., A]`.
    """
    chex.assert_equal_shape([gains, chances, average])
    floored = jnp.maximum(chances, _LEAST_CHANCE)
    g, k = gains / floored, -average / floored
    excess = ((k * g).sum(-1, keepdims=True) - delta) / jnp.square(k).sum(-1, keepdims=True)
    return gains - jnp.maximum(excess, 0) * k * floored


def _dot(a: Array, b: Array) -> Array:
    """In full float32 on any device."""
    return jnp.dot(a, b, precision="highest")
