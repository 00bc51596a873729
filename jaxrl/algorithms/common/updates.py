"""Gradient steps whose number differs from one iteration to the next."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Mean, Metrics, PyTree


def repeat(
    count: Array, step: Callable[[Array, PyTree], tuple[PyTree, Metrics]], start: PyTree
) -> tuple[PyTree, Metrics]:
    """Returns the state after `count` calls of `step(number, state)`, and their metrics' means."""
    step = jax.jit(step)  # With this, its shapes and the loop share one trace.

    def added(number: Array, so_far: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
        state, totals = so_far
        state, metrics = step(number, state)
        return state, jax.tree.map(jnp.add, totals, metrics)

    _, shapes = step.eval_shape(count, start)
    nothing = jax.tree.map(jnp.zeros_like, shapes)
    end, totals = jax.lax.fori_loop(jnp.zeros_like(count), count, added, (start, nothing))
    steps = count.astype(jnp.float32)
    return end, {name: Mean(x, steps) for name, x in totals.items()} | {"gradient_steps": steps}


def updates_due(pending_steps: Array, new_steps: int, period: int) -> tuple[Array, Array]:
    """Works out how many rounds of gradient steps to take after a rollout.

    One round is due for every `period` steps. Steps that do not fill a round carry over to the next
    call. `pending_steps` starts at minus `learning_starts`, so nothing is due before then.

    Returns:
        The number of rounds to take now, and the new `pending_steps`.
    """
    rounds = jnp.maximum(pending_steps + new_steps, 0) // period
    return same_for_all(rounds), pending_steps + new_steps - rounds * period


@jax.custom_batching.custom_vmap
def same_for_all(count: Array) -> Array:
    """Tells `vmap` that members share a count. Otherwise a loop would copy its state every time."""
    return count


@same_for_all.def_vmap
def _of_the_first(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return same_for_all(count[0] if batched[0] else count), False
