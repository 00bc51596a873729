"""Splits a rollout into shuffled minibatches, and a minibatch into microbatches.

The N envs are divided into fixed *blocks*. Samples are shuffled within their block, and a minibatch
takes an equal share of every block. No sample leaves its block, so a rollout that is sharded over
envs need not be gathered. A minibatch is therefore an array of indices `[blocks, share]`, where the
sample at time t of a block's env n has the index `t * block_size + n`.

```python
blocks = minibatches.count_blocks(T, N, num_minibatches, None)
for order in minibatches.shuffle(key, epochs, blocks, T * N // blocks):
    for indices in jnp.split(order, num_minibatches, axis=1):
        batch = minibatches.take(data, indices)  # [T, N, ...] to [B, ...]
```
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.types import PyTree
from jaxrl.runtime import xla

_ROUNDS = 16  # An index is left alone by all rounds with a probability of 2^-16.
_HASH_FACTORS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)  # Odd, with evenly spread bits.


def count_blocks(length: int, num_envs: int, minibatches: int, max_blocks: int | None) -> int:
    """Finds the greatest number of blocks of envs that each divide evenly into the minibatches.

    Args:
        length: The number of samples of each env.
        num_envs: The number of envs.
        minibatches: The number of minibatches, which must divide `length * num_envs`.
        max_blocks: An upper limit on the result, or None.

    Returns:
        The number of blocks, which divides `num_envs`.
    """
    blocks = num_envs * math.gcd(minibatches, length) // minibatches
    return divisor(blocks, max_blocks or blocks)


def divisor(number: int, limit: int) -> int:
    """Returns the largest divisor of `number` that is at most `limit`, or else 1."""
    return next(n for n in range(max(1, min(number, limit)), 0, -1) if number % n == 0)


def shuffle(key: Array, epochs: int, blocks: int, samples: int) -> Array:
    """Draws a random order of each block's samples for each epoch.

    This is the swap-or-not shuffle (Hoang, Morris and Rogaway 2012). Each round pairs every index x
    with `pivot - x`, and swaps the two if a hash of the pair says so. Unlike
    `jax.random.permutation` it needs no sort. benchmarks/shuffle.py compares their speeds.

    Args:
        key: A random key.
        epochs: The number of orders for each block.
        blocks: The number of blocks.
        samples: The number of samples in a block.

    Returns:
        Permutations of `range(samples)`, as int32 `[epochs, blocks, samples]`.
    """
    bits = jax.random.bits(key, (_ROUNDS, 2, epochs, blocks, 1), jnp.uint32)
    size = np.uint32(samples)

    def swap_or_not(x: Array, round_keys: tuple[Array, Array]) -> tuple[Array, None]:
        pivot, salt = round_keys
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        coin = (jnp.maximum(x, partner) + salt) * _HASH_FACTORS[0]
        coin = (coin ^ coin >> 15) * _HASH_FACTORS[1]
        return jnp.where(coin >> 31 == 1, partner, x), None

    start = jnp.broadcast_to(jnp.arange(samples, dtype=jnp.uint32), (epochs, blocks, samples))
    rounds = bits[:, 0] % size, bits[:, 1]
    order, _ = jax.lax.scan(swap_or_not, start, rounds, unroll=xla.unroll())
    return order.astype(jnp.int32)


def timesteps_of(sequences: Array, length: int, block_size: int) -> Array:
    """Expands the indices of sequences into the indices of their timesteps, for recurrent networks.

    Args:
        sequences: Indices `[blocks, share]`. Like samples, they count by time and then by env.
        length: The number of timesteps in a sequence.
        block_size: The number of envs in a block.

    Returns:
        Indices `[blocks, share * length]`, with each sequence's timesteps together and in order.
    """
    if length == 1:
        return sequences
    position, env = jnp.divmod(sequences[..., None], block_size)
    times = position * length + jnp.arange(length).reshape(1, 1, -1)
    return (times * block_size + env).reshape(len(sequences), -1)


def take(tree: PyTree, indices: Array) -> PyTree:
    """Gathers a minibatch from a rollout.

    Args:
        tree: Arrays `[T, N, ...]` or `[T + 1, N, ...]`.
        indices: The samples to take from each block, `[blocks, share]`. They must be in bounds.

    Returns:
        The same tree, with arrays `[blocks * share, ...]`.
    """

    def from_block(x: Array, indices: Array) -> Array:
        if x.shape[1] == 1:
            return x[:, 0].at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
        time_and_env = jnp.divmod(indices, x.shape[1])
        return x.at[time_and_env].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def gather(x: Array) -> Array:
        blocked = x.reshape(len(x), len(indices), -1, *x.shape[2:])
        return jax.vmap(from_block, (1, 0))(blocked, indices).reshape(indices.size, *x.shape[2:])

    return jax.tree.map(gather, tree)


def flatten_agents(tree: PyTree, axes: int) -> PyTree:
    """Merges the agent axis into the batch axis, so that each agent is a sample.

    Args:
        tree: Arrays `[B, P, ...]`, or `[B, ...]` in a single-agent env.
        axes: The number of agent axes, `len(spec.agent_shape)`.

    Returns:
        The same tree with arrays `[B * P, ...]`, or unchanged if `axes` is 0.
    """
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 1 + axes), tree) if axes else tree


def sum_in_microbatches(
    function: Callable[[Array], PyTree], indices: Array, max_size: int | None
) -> PyTree:
    """Computes a sum over a minibatch a few samples at a time, as in gradient accumulation.

    Args:
        function: It maps indices `[blocks, any share]` to a pytree of sums over those samples.
        indices: The whole minibatch, `[blocks, share]`.
        max_size: The greatest number of samples in one call, or None for a single call. A call
            always gets at least one sample of each block.

    Returns:
        `function(indices)`, up to rounding.
    """
    if max_size is None or indices.size <= max_size:
        return function(indices)
    blocks, share = indices.shape
    width = max(1, max_size // blocks)
    count, remainder = divmod(share, width)
    microbatches = indices[:, remainder:].reshape(blocks, count, width).swapaxes(0, 1)
    if remainder:
        total = function(indices[:, :remainder])
    else:
        total = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, microbatches[0]))

    def accumulate(total: PyTree, microbatch: Array) -> tuple[PyTree, None]:
        return jax.tree.map(jnp.add, total, function(microbatch)), None

    total, _ = jax.lax.scan(accumulate, total, microbatches)
    return total


def sample_indices(key: Array, allowed: Array, shape: tuple[int, ...]) -> Array:
    """Returns indices that are uniform over those `allowed`, or the last one if there are none."""
    counts = jnp.cumsum(allowed, dtype=jnp.int32)
    ranks = jax.random.randint(key, shape, 0, counts[-1])
    return jnp.minimum(jnp.searchsorted(counts, ranks, "right"), len(allowed) - 1)
