"""Replaces the envs of a batch whose episodes have ended with newly reset ones.

Under `vmap`, a branch costs as much as both of its sides, so an env cannot reset only when it needs
to. These are two ways around that, which give the same result. Both take:

    reset: Maps one PRNG key to the pytree of one env.
    keys: A key for each env, `[N]`.
    ended: Which envs to reset, `[N]`.
    current: The pytree of all envs, `[N, ...]`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import PyTree
from jaxrl.runtime import xla
from jaxrl.spaces.arithmetic import ceil_div

Reset = Callable[[Array], PyTree]


def at_every_step(reset: Reset, keys: Array, ended: Array, current: PyTree) -> PyTree:
    """Resets all envs and discards most of the results, which is fastest if a reset is cheap."""

    def select(key: Array, ended: Array, current: PyTree) -> PyTree:
        return jax.tree.map(lambda new, old: jnp.where(ended, new, old), reset(key), current)

    return jax.vmap(select)(keys, ended, current)


def on_demand(reset: Reset, keys: Array, ended: Array, current: PyTree) -> PyTree:
    """Resets only the envs that have ended, a few at a time, and writes them over the old ones."""
    num_envs = len(ended)
    size = _resets_at_once(num_envs)

    def reset_some(loop_state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        waiting, current = loop_state
        # If too few envs are waiting, the other indices are out of range, and nothing is written.
        (chosen,) = jnp.nonzero(waiting, size=size, fill_value=num_envs)
        new = jax.vmap(reset)(keys[jnp.minimum(chosen, num_envs - 1)])
        return jax.tree.map(
            lambda old, new: old.at[chosen].set(new, mode="drop"),
            (waiting, current),
            (False, new),
        )

    return jax.lax.while_loop(lambda x: x[0].any(), reset_some, (ended, current))[1]


def _resets_at_once(num_envs: int) -> int:
    """A CPU pays for each reset that it computes, and an accelerator for each turn of the loop."""
    if xla.platform() == "cpu":
        return min(8, ceil_div(num_envs, 32))
    return ceil_div(num_envs, 16)
