"""Rules that tell `jax.vmap` of a cheaper way to map a function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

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
