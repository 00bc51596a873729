"""Return estimators, and the one place that reads the episode convention."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.convention import valid_steps
from jaxrl.core.timestep import Players, TimeStep
from jaxrl.core.types import PyTree, Scalar


class Transitions(NamedTuple):
    """What followed each of a rollout's T actions, `[T, N]`."""

    reward: Array  # 0 on filler rows
    valid: Array  # False on filler rows, whose action was discarded
    discount: Array  # gamma, or 0 into a terminal state; a time limit keeps gamma
    continues: Array  # whether the next action belongs to the same episode


def transitions(steps: TimeStep | Players, gamma: Scalar) -> Transitions:
    """Reads T transitions off T + 1 rows."""
    valid = valid_steps(steps)
    return Transitions(
        reward=jnp.where(valid, steps.reward[1:], 0.0),
        valid=valid,
        discount=jnp.where(steps.terminated[1:], 0.0, gamma),
        continues=valid & ~steps.last[1:],
    )


def zero_reset_steps(tree: PyTree, valid: Array) -> PyTree:
    """Zeros the filler rows. Masking a loss is not enough: a NaN still reaches its gradient."""

    def blank(x: Array) -> Array:
        return jnp.where(jnp.expand_dims(valid, range(valid.ndim, x.ndim)), x, jnp.zeros_like(x))

    return jax.tree.map(blank, tree)


def gae(transitions: Transitions, values: Array, gae_lambda: Scalar) -> Array:
    """Generalised advantages: A[t] = δ[t] + γ λ A[t+1], with δ[t] = r[t] + γ V[t+1] - V[t].

    Schulman et al. 2016, eq. 16. `values` is `[T + 1, N]`. The result is `[T, N]`, and 0 on
    filler rows.
    """
    chex.assert_equal_shape([transitions.reward, values[1:]])
    delta = jnp.where(
        transitions.valid, transitions.reward + transitions.discount * values[1:] - values[:-1], 0.0
    )
    return _summed_backwards(
        delta, jnp.where(transitions.continues, transitions.discount * gae_lambda, 0.0)
    )


def retrace(transitions: Transitions, q: Array, values: Array, ratio: Array) -> Array:
    """Targets for Q: R[t] = r[t] + γ V[t+1] + γ min(1, ρ[t+1]) (R[t+1] - Q[t+1]).

    Munos et al. 2016, as in Wang et al. 2017, eq. 5. `q` and the importance `ratio` are those of
    the actions taken, `[T, N]`, and `values` is `[T + 1, N]`. Filler rows get their `q`.
    """
    chex.assert_equal_shape([transitions.reward, q, values[1:], ratio])
    delta = jnp.where(
        transitions.valid, transitions.reward + transitions.discount * values[1:] - q, 0.0
    )
    trace = jnp.minimum(1, jnp.roll(ratio, -1, 0))  # nothing follows the last row
    return q + _summed_backwards(
        delta, jnp.where(transitions.continues, transitions.discount * trace, 0.0)
    )


def n_step(transitions: Transitions) -> tuple[Array, Array, Array]:
    """From the first of T transitions to the last, or to its episode's end: three of `[N]`.

    They are Σ γ^k r[k], the discount of the value of the row that is reached, and that row.
    """
    reward, discount, row = (
        transitions.reward[0],
        transitions.discount[0],
        transitions.valid[0].astype(jnp.int32),
    )
    goes_on = transitions.continues[0]
    for t in range(1, len(transitions.reward)):
        reward += jnp.where(goes_on, discount * transitions.reward[t], 0.0)
        discount *= jnp.where(goes_on, transitions.discount[t], 1.0)
        row, goes_on = row + goes_on, goes_on & transitions.continues[t]
    return reward, discount, row


def _summed_backwards(delta: Array, decay: Array) -> Array:
    """x[t] = delta[t] + decay[t] x[t+1], with x = 0 after the last row."""

    def earlier(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + row[1] * later
        return total, total

    return jax.lax.scan(earlier, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def past_returns(transitions: Transitions, start: Array) -> tuple[Array, Array]:
    """Each episode's rewards so far, discounted backwards: R[t] = γ R[t-1] + r[t].

    `start` is `[N]`. Returns the next rollout's `start`, and R, `[T, N]`.
    """

    def later(carried: Array, move: Transitions) -> tuple[Array, Array]:
        total = carried + move.reward
        return jnp.where(move.continues, move.discount * total, 0.0), total

    return jax.lax.scan(later, start, transitions)
