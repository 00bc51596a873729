"""The parts of TRPO's and ACER's updates that keep a new policy near an old one."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Scalar

_TOLERANCE = 1e-12  # The squared residual as a share of the first one. float32 gets no further.
_MIN_PROB = 1e-6


def conjugate_gradient(
    product: Callable[[Array], Array], b: Array, iterations: int
) -> tuple[Array, Array]:
    """Solves A x = b approximately, without forming A (Hestenes and Stiefel 1952).

    Args:
        product: It maps a vector v `[D]` to A v, for a positive definite matrix A.
        b: The right-hand side, `[D]`.
        iterations: The number of calls of `product`. Once x has converged it stops changing.

    Returns:
        The solution x, `[D]`, and the scalar xᵀ A x.
    """
    chex.assert_rank(b, 1)

    def step(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, direction = state
        a_direction = product(direction)
        squared_residual = _dot(residual, residual)
        curvature = _dot(direction, a_direction)
        active = (squared_residual > _TOLERANCE * _dot(b, b)) & (curvature > 0)
        alpha = jnp.where(active, squared_residual / curvature, 0.0)
        residual -= alpha * a_direction
        beta = jnp.where(active, _dot(residual, residual) / squared_residual, 0.0)
        return x + alpha * direction, residual, residual + beta * direction

    x, residual, _ = jax.lax.fori_loop(0, iterations, step, (jnp.zeros_like(b), b, b))
    return x, _dot(x, b - residual)


class _Search(NamedTuple):
    tries: Array
    accepted: Array
    value: Array
    step_size: Array


def backtrack(
    accept_step: Callable[[Array], tuple[Array, Array]], shrink: Scalar, tries: int
) -> tuple[Array, Array]:
    """Searches the step sizes 1, `shrink`, `shrink`², ... for the first that is acceptable.

    Args:
        accept_step: It maps a step size to a flag that accepts it, and a float32 scalar to report,
            such as the step's KL divergence.
        shrink: The factor between one step size and the next.
        tries: The greatest number of step sizes to try.

    Returns:
        The accepted step size and its scalar. Both are 0 if none was accepted.
    """

    def goes_on(search: _Search) -> Array:
        return ~search.accepted & (search.tries < tries)

    def try_next(search: _Search) -> _Search:
        step_size = jnp.asarray(shrink, jnp.float32) ** search.tries
        accepted, value = accept_step(step_size)
        return _Search(search.tries + 1, accepted, value, step_size)

    zero = jnp.zeros((), jnp.float32)
    start = _Search(tries=zero, accepted=jnp.array(False), value=zero, step_size=zero)
    found = jax.lax.while_loop(goes_on, try_next, start)
    step_size = jnp.where(found.accepted, found.step_size, 0.0)
    return step_size, jnp.where(found.accepted, found.value, 0.0)


def held_near(gradient: Array, probs: Array, average_probs: Array, delta: Scalar) -> Array:
    """Projects a policy gradient into ACER's trust region (Wang et al. 2017, eq. 12).

        z = g - max(0, (k·g - δ) / |k|²) k

    Here g and k are the gradients of the objective and of KL(average ‖ policy) with respect to the
    policy's probabilities.

    Args:
        gradient: The objective's gradient with respect to the log-probabilities, `[..., A]`.
        probs: The policy's probabilities, `[..., A]`.
        average_probs: The probabilities of the running average of the policy, `[..., A]`.
        delta: δ, the size of the trust region.

    Returns:
        z, as a gradient with respect to the log-probabilities, `[..., A]`.
    """
    chex.assert_equal_shape([gradient, probs, average_probs])
    floored = jnp.maximum(probs, _MIN_PROB)
    g = gradient / floored
    k = -average_probs / floored
    excess = ((k * g).sum(-1, keepdims=True) - delta) / jnp.square(k).sum(-1, keepdims=True)
    return gradient - jnp.maximum(excess, 0) * k * floored


def _dot(a: Array, b: Array) -> Array:
    """Computes a dot product in full float32, even on an accelerator."""
    return jnp.dot(a, b, precision="highest")
