"""Dealing a rollout's rows into minibatches.

Rows are shuffled within fixed blocks of envs, and a minibatch takes an equal share of every
block. No row leaves its block, so a rollout that is sharded over envs need not be gathered.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.types import PyTree


def shuffle(key: Array, length: int, num_envs: int, minibatches: int) -> Array:
    """Row numbers for `take`, `[minibatches, blocks, share]`, that cover the rollout once."""
    envs_per_block = minibatches // math.gcd(minibatches, length)
    blocks, rows = num_envs // envs_per_block, envs_per_block * length
    order = jnp.broadcast_to(jnp.arange(rows), (blocks, rows))
    order = jax.random.permutation(key, order, axis=1, independent=True)
    return order.reshape(blocks, minibatches, -1).swapaxes(0, 1)


def take(tree: PyTree, rows: Array) -> PyTree:
    """The `[blocks, share]` rows of arrays that are `[T or more, N, ...]`, as one flat batch."""
    blocks = rows.shape[0]

    def pick(x: Array) -> Array:
        width = x.shape[1] // blocks
        env = jnp.arange(blocks)[:, None] * width + rows % width
        return x.at[(rows // width).ravel(), env.ravel()].get(mode="promise_in_bounds")

    return jax.tree.map(pick, tree)


def sum_in_pieces(function: Callable[[PyTree], PyTree], batch: PyTree, most: int | None) -> PyTree:
    """`function(batch)` for a function that sums over rows, about `most` rows at a time."""
    size = len(jax.tree.leaves(batch)[0])
    if most is None or size <= most:
        return function(batch)
    pieces, spare = divmod(size, most)
    whole = jax.tree.map(lambda x: x[spare:].reshape(pieces, most, *x.shape[1:]), batch)
    if spare:
        total = function(jax.tree.map(lambda x: x[:spare], batch))
    else:
        shapes = jax.eval_shape(function, jax.tree.map(lambda x: x[0], whole))
        total = jax.tree.map(jnp.zeros_like, shapes)

    def add(total: PyTree, piece: PyTree) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(piece)), None

    return jax.lax.scan(add, total, whole)[0]
