"""Cheaper ways to map a function over a batch, over devices or over members."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import PyTree

# It takes weights and arrays `[B, ...]`, and returns arrays `[B, ...]`, sample by sample.
OfBatch = Callable[[PyTree, PyTree], PyTree]


def in_shards(function: OfBatch, shards: int) -> OfBatch:
    """Maps a function over equal parts of its batch, so that each device can keep its own part."""

    def mapped(weights: PyTree, inputs: PyTree) -> PyTree:
        count = math.gcd(shards, len(jax.tree.leaves(inputs)[0]))
        parts = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), inputs)
        results = jax.vmap(function, (None, 0))(weights, parts)
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), results)

    return mapped


def in_one_batch(function: OfBatch) -> OfBatch:
    """Makes `vmap` over the inputs alone join its axis to the batch axis that they already have."""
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
    differentiable = jax.custom_vjp(lambda weights, inputs: joined(weights, inputs))
    differentiable.defvjp(functools.partial(jax.vjp, function), lambda pull_back, dy: pull_back(dy))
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
