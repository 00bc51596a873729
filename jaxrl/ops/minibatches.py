"""Dealing a rollout's rows into minibatches.

Rows are shuffled within fixed blocks of envs, and a minibatch takes an equal share of every
block. No row leaves its block, so a rollout that is sharded over envs need not be gathered.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.types import PyTree

_ROUNDS = 16  # a row is left where it was by all of them once in 2^16
_MIX = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # odd, with evenly spread bits


def count_blocks(length: int, num_envs: int, minibatches: int, most: int | None) -> int:
    """As many blocks as divide into the minibatches, but no more than `most`."""
    blocks = num_envs * math.gcd(minibatches, length) // minibatches
    return divisor(blocks, most or blocks)


def divisor(number: int, most: int) -> int:
    """The largest that is no more than `most`, or else 1."""
    return next(n for n in range(max(1, min(number, most)), 0, -1) if number % n == 0)


def shuffle(key: Array, epochs: int, blocks: int, rows: int) -> Array:
    """An order of each block's `rows` for each epoch, `[epochs, blocks, rows]`.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012). Each round pairs every x
    with `pivot - x` and tosses a coin for the pair. It needs no sort, which is slow.
    """
    draws = jax.random.bits(key, (_ROUNDS, 2, epochs, blocks, 1), jnp.uint32)
    size = np.uint32(rows)

    def swap_or_not(x: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = draw
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        coin = (jnp.maximum(x, partner) + salt) * _MIX[0]
        coin = (coin ^ coin >> 15) * _MIX[1]
        return jnp.where(coin >> 31 == 1, partner, x), None

    start = jnp.broadcast_to(jnp.arange(rows, dtype=jnp.uint32), (epochs, blocks, rows))
    return jax.lax.scan(swap_or_not, start, (draws[:, 0] % size, draws[:, 1]))[0].astype(jnp.int32)


def rows_of(sequences: Array, length: int, block_size: int) -> Array:
    """`[blocks, share] -> [blocks, share * length]`: each sequence's rows, in order of time.

    Like rows, a block's sequences are numbered by time and then by env.
    """
    if length == 1:
        return sequences
    turn, env = jnp.divmod(sequences[..., None], block_size)
    times = turn * length + jnp.arange(length).reshape(1, 1, -1)
    return (times * block_size + env).reshape(len(sequences), -1)


def take(tree: PyTree, rows: Array) -> PyTree:
    """The `[blocks, share]` rows of arrays that are `[T or more, N, ...]`, as one flat batch."""

    def from_block(x: Array, rows: Array) -> Array:
        if x.shape[1] == 1:
            return x[:, 0].at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
        index = jnp.divmod(rows, x.shape[1])
        return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def pick(x: Array) -> Array:
        blocked = x.reshape(len(x), len(rows), -1, *x.shape[2:])
        return jax.vmap(from_block, (1, 0))(blocked, rows).reshape(rows.size, *x.shape[2:])

    return jax.tree.map(pick, tree)


def flatten_agents(tree: PyTree, axes: int) -> PyTree:
    """`[B, P, ...] -> [B * P, ...]`, if there are such `axes`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 1 + axes), tree) if axes else tree


def sum_in_microbatches(
    function: Callable[[Array], PyTree], rows: Array, most: int | None
) -> PyTree:
    """`function(rows)` for a function that sums over `[blocks, share]` rows, `most` at a time."""
    if most is None or rows.size <= most:
        return function(rows)
    blocks, share = rows.shape
    width = max(1, most // blocks)
    pieces, spare = divmod(share, width)
    whole = rows[:, spare:].reshape(blocks, pieces, width).swapaxes(0, 1)
    if spare:
        total = function(rows[:, :spare])
    else:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, whole[0]))

    def add(total: PyTree, piece: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(piece)), None

    return jax.lax.scan(add, total, whole)[0]
