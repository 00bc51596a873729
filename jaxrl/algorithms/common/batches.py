"""Means and gradients over a rollout's samples: over all of them, or over a minibatch."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.config.fields import RECURRENT, Condition, setting
from jaxrl.config.settings import Settings
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.ops import minibatches
from jaxrl.runtime import xla

# A loss takes the weights, the carries that B sequences start at, and their samples. It returns the
# loss and the metrics of each of the B * L samples, or B * L * P. Without recurrence, L is 1.
Loss = Callable[[PyTree, PyTree, Any], tuple[Array, Metrics]]


class Minibatches(Settings):
    """How a rollout is split into minibatches."""

    minibatches: int = setting(
        4,
        "gradient steps per epoch",
        ge=1,
        replaces="minibatch_size",
        condition=Condition("no minibatch_size", lambda s: s["minibatch_size"] is None),
    )
    minibatch_size: int | None = setting(
        None, "samples per gradient step, in place of minibatches", ge=1, replaces="minibatches"
    )
    sequence_length: int | None = setting(
        None,
        "steps through which a recurrent network's gradient flows. Default: as many as divide both "
        "rollout_length and a minibatch",
        ge=1,
        condition=RECURRENT,
    )

    def count(self, num_envs: int, rollout_length: int) -> int:
        """Returns the minibatches per epoch, or raises an error that offers sizes which fit."""
        samples = num_envs * rollout_length
        requested = self.minibatch_size or self.minibatches
        if samples % requested == 0:
            return samples // requested if self.minibatch_size else requested
        small = [d for d in range(1, math.isqrt(samples) + 1) if samples % d == 0]
        divisors = sorted({*small, *(samples // d for d in small)})
        above = bisect.bisect(divisors, requested)
        near = divisors[above - 1 : above + 1]
        parts = f"minibatches of {requested}" if self.minibatch_size else f"{requested} minibatches"
        name = "minibatch_size" if self.minibatch_size else "minibatches"
        raise UsageError(
            f"num_envs * rollout_length = {num_envs} * {rollout_length} = {samples} does not "
            f"divide into {parts}. Set {name} to {' or '.join(map(str, near))}."
        )

    def validate(self, num_envs: int, rollout_length: int, is_recurrent: bool) -> "Minibatches":
        """Returns these settings with `sequence_length` chosen, or None without recurrence."""
        size = num_envs * rollout_length // self.count(num_envs, rollout_length)
        if not is_recurrent:
            return dataclasses.replace(self, sequence_length=None)
        longest = math.gcd(rollout_length, size)
        if longest % (self.sequence_length or longest) or longest == 1:
            fix = f"Set it to {longest}, or to a divisor of that."
            raise UsageError(
                f"sequence_length = {self.sequence_length or 'any above 1'} must divide both "
                f"rollout_length = {rollout_length} and a minibatch of {size} samples. "
                + (fix if longest > 1 else "Change one of these two.")
            )
        return dataclasses.replace(self, sequence_length=self.sequence_length or longest)


class RolloutDataset(NamedTuple):
    """A rollout to learn from, divided into sequences.

    The envs are divided into blocks, as `ops.minibatches` explains. A minibatch is given as the
    numbers of its sequences within each block, `[blocks, share]`.

    Attributes:
        carries: The recurrent state that acting had before each step, `[T, N, ...]`.
        samples: A pytree of arrays, `[T or more, N, ...]`, which may have a player axis too.
        valid: False on reset steps, `[T, N]` or `[T, N, P]`.
        sequence_length: The steps in a sequence.
        limit: The most samples to work on at once, or None for any number.
        is_separable: Whether each sample's loss is known not to depend on the other samples.
    """

    carries: PyTree
    samples: PyTree
    valid: Array
    sequence_length: int
    limit: int | None
    is_separable: bool = False

    def blocks(self, count: int) -> tuple[int, int]:
        """Returns the number of blocks for `count` minibatches, and the sequences in each block."""
        length, num_envs = self.valid.shape[:2]
        per_env = length // self.sequence_length
        blocks = minibatches.count_blocks(per_env, num_envs, count, self._max_sequences)
        return blocks, per_env * num_envs // blocks

    def count_valid(self, sequences: Array) -> Array:
        """Returns the number of valid samples in a minibatch."""
        return self._take(self.valid, sequences).sum(dtype=jnp.float32)

    def gradient(
        self,
        loss: Loss,
        weights: PyTree,
        sequences: Array | None = None,
        total: Array | None = None,
    ) -> tuple[PyTree, Metrics]:
        """Returns the gradient of the mean loss of the valid samples, and the metrics' means.

        It uses the minibatch of these `sequences`, or else the whole rollout. `total` is their
        `count_valid`, if the caller has that already.
        """
        sequences = self._all() if sequences is None else sequences
        total = self.count_valid(sequences) if total is None else total

        def of_part(arrays: PyTree, sequences: Array) -> tuple[PyTree, Metrics]:
            part = self._replace(**arrays)
            share_of_mean = functools.partial(part._share_of_mean, loss, total)
            gradient = functools.partial(jax.grad(share_of_mean, has_aux=True), weights)
            return minibatches.sum_in_microbatches(gradient, sequences, self._max_sequences)

        arrays = {"carries": self.carries, "samples": self.samples, "valid": self.valid}
        if self.is_separable and not self.limit:  # `vmap` would slow a convolution down.
            return _sum_over_devices(of_part, arrays, sequences)
        return of_part(arrays, sequences)

    def mean(self, loss: Loss, weights: PyTree) -> tuple[Array, Metrics]:
        """Returns the mean loss and the mean metrics of all valid samples."""
        total = self.valid.sum(dtype=jnp.float32)
        share_of_mean = functools.partial(self._share_of_mean, loss, total, weights)
        return minibatches.sum_in_microbatches(share_of_mean, self._all(), self._max_sequences)

    @property
    def _max_sequences(self) -> int | None:
        return self.limit and max(1, self.limit // self.sequence_length)

    def _all(self) -> Array:
        blocks, each = self.blocks(1)
        return jnp.broadcast_to(jnp.arange(each), (blocks, each))

    def _take(self, tree: PyTree, sequences: Array) -> PyTree:
        block_size = self.valid.shape[1] // len(sequences)
        return minibatches.take(
            tree, minibatches.timesteps_of(sequences, self.sequence_length, block_size)
        )

    def _share_of_mean(
        self, loss: Loss, total: Array, weights: PyTree, microbatch: Array
    ) -> tuple[Array, Metrics]:
        """Returns what a microbatch adds to the means over `total` valid samples."""
        samples = self._take((self.samples, self.valid), microbatch)
        batch, valid = minibatches.flatten_agents(samples, self.valid.ndim - 2)
        share = valid.astype(jnp.float32) / jnp.maximum(total, 1)
        starts = jax.tree.map(lambda x: x[:: self.sequence_length], self.carries)
        losses, metrics = loss(weights, minibatches.take(starts, microbatch), batch)
        parts = [x * share for x in metrics.values()]
        # One sum of all metrics saves an accelerator launches, but stacking them is slow on a CPU.
        stacks = parts and xla.platform() != "cpu"
        sums = jnp.stack(parts).sum(1) if stacks else map(jnp.sum, parts)
        return (losses * share).sum(), dict(zip(metrics, sums, strict=True))


def _sum_over_devices(
    function: Callable[[PyTree, Array], PyTree], tree: PyTree, indices: Array
) -> PyTree:
    """Computes a sum over a minibatch, such that CPU devices exchange only one vector for it.

    They would otherwise wait for each other once for every array of the result.

    Args:
        function: It maps parts of the other two arguments to a pytree of sums over those samples.
        tree: Arrays `[T, N, ...]` or `[T + 1, N, ...]`.
        indices: The whole minibatch, `[blocks, share]`.
    """
    shards = xla.shards()
    if shards == 1 or len(indices) % shards or xla.platform() != "cpu":
        return function(tree, indices)
    tree = jax.tree.map(
        lambda x: x.reshape(len(x), shards, x.shape[1] // shards, *x.shape[2:]), tree
    )
    sums = jax.vmap(function, (1, 0))(tree, indices.reshape(shards, -1, indices.shape[1]))
    _, split = ravel_pytree(jax.tree.map(lambda x: x[0], sums))
    return split(jax.vmap(lambda x: ravel_pytree(x)[0])(sums).sum(0))
