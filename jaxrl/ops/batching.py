"""Rules that tell `jax.vmap` of a cheaper way to map a function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import PyTree


def in_one_batch(
    function: Callable[[PyTree, PyTree], PyTree],
) -> Callable[[PyTree, PyTree], PyTree]:
    """Makes `vmap` over the inputs alone join its axis to the batch axis that they already have.

    `function(weights, inputs)` must map arrays `[B, ...]` to arrays `[B, ...]`, sample by sample.
    """
    joined = jax.custom_batching.custom_vmap(lambda weights, inputs: function(weights, inputs))

    @joined.def_vmap
    def rule(size: int, mapped: list[PyTree], weights: PyTree, inputs: PyTree) -> PyTree:
        if any(jax.tree.leaves(mapped[0])) or not all(jax.tree.leaves(mapped[1])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            results = jax.vmap(function, axes)(weights, inputs)
        else:
            results = joined(weights, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), inputs))
            results = jax.tree.map(lambda x: jnp.reshape(x, (size, -1, *x.shape[1:])), results)
        return results, jax.tree.map(lambda _: True, results)

    # A function with a rule for `vmap` has no gradient, so derivatives go past the rule.
    differentiable = jax.custom_jvp(lambda weights, inputs: joined(weights, inputs))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return differentiable


@jax.custom_batching.custom_vmap
def largest_of_all(x: Array) -> Array:
    """Returns a scalar as it is, or under `vmap` its largest value, which is then not mapped.

    Use it for the condition of a loop or a branch that all members may share. With a mapped
    condition, `vmap` runs both branches, and copies a loop's state at every turn.
    """
    return x


@largest_of_all.def_vmap
def _over_members(size: int, mapped: list[bool], x: Array) -> tuple[Array, bool]:
    return largest_of_all(x.max(0) if mapped[0] else x), False
