"""Return estimators, and the one place that reads the episode convention."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.types import PyTree, Scalar, TimeStep


class Transitions(NamedTuple):
    """What followed each of a rollout's T actions, `[T, N]`."""

    reward: Array  # 0 on filler rows
    valid: Array  # False on filler rows, whose action was discarded
    discount: Array  # gamma, or 0 into a terminal state; a time limit keeps gamma
    continues: Array  # whether the next action belongs to the same episode


def transitions(steps: TimeStep, gamma: Scalar) -> Transitions:
    """Reads T transitions off T + 1 rows."""
    valid = ~steps.last[:-1]
    return Transitions(
        reward=jnp.where(valid, steps.reward[1:], 0.0),
        valid=valid,
        discount=jnp.where(steps.terminated[1:], 0.0, gamma),
        continues=valid & ~steps.last[1:],
    )


def blank_fillers(tree: PyTree, valid: Array) -> PyTree:
    """Zeros the filler rows. Masking a loss is not enough: a NaN still reaches its gradient."""

    def blank(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(valid, range(valid.ndim, x.ndim)), x, jnp.zeros_like(x))

    return jax.tree.map(blank, tree)


def gae(moves: Transitions, values: Array, gae_lambda: Scalar) -> Array:
    """Generalised advantages: A[t] = δ[t] + γ λ A[t+1], with δ[t] = r[t] + γ V[t+1] - V[t].

    Schulman et al. 2016, eq. 16. `values` is `[T + 1, N]`. The result is `[T, N]`, and 0 on
    filler rows.
    """
    chex.assert_equal_shape([moves.reward, values[1:]])
    delta = jnp.where(moves.valid, moves.reward + moves.discount * values[1:] - values[:-1], 0.0)
    decay = jnp.where(moves.continues, moves.discount * gae_lambda, 0.0)

    def earlier(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = row[0] + row[1] * later
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def past_returns(moves: Transitions, start: Array) -> tuple[Array, Array]:
    """Each episode's rewards so far, discounted backwards: R[t] = γ R[t-1] + r[t].

    `start` is `[N]`. Returns the next rollout's `start`, and R, `[T, N]`.
    """

    def later(carried: Array, move: Transitions) -> tuple[Array, Array]:
        total = carried + move.reward
        return jnp.where(move.continues, move.discount * total, 0.0), total

    return jax.lax.scan(later, start, moves)
