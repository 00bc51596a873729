"""Gradient steps whose number differs from one iteration to the next."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import Mean, Metrics, PyTree


def repeat(
    count: Array, step: Callable[[Array, PyTree], tuple[PyTree, Metrics]], start: PyTree
) -> tuple[PyTree, Metrics]:
    """The state after `count` gradient steps, and the means of their metrics."""
    step = jax.jit(step)  # so that its shapes and the loop share one trace

    def added(number: Array, so_far: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
        now, metrics = step(number, so_far[0])
        return now, jax.tree.map(jnp.add, so_far[1], metrics)

    nothing = jax.tree.map(jnp.zeros_like, step.eval_shape(count, start)[1])
    end, totals = jax.lax.fori_loop(jnp.zeros_like(count), count, added, (start, nothing))
    steps = count.astype(jnp.float32)
    return end, {name: Mean(x, steps) for name, x in totals.items()} | {"gradient_steps": steps}


def updates_due(pending_steps: Array, steps: int, period: int) -> tuple[Array, Array]:
    """How many whole periods have passed after `steps` more, and what is still owed."""
    periods = jnp.maximum(pending_steps + steps, 0) // period
    return _same_for_all(periods), pending_steps + steps - periods * period


@jax.custom_batching.custom_vmap
def _same_for_all(count: Array) -> Array:
    """Tells `vmap` that members share a count, or a loop would copy its state at every turn."""
    return count


@_same_for_all.def_vmap
def _of_the_first(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return _same_for_all(count[0] if batched[0] else count), False
