"""Means and gradients over a rollout's rows: over all of them, or over a minibatch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config import conditions
from jaxrl.config.fields import Condition, setting
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.ops import minibatches

# From weights, the carries at which B sequences start and their samples, to the loss and metrics
# of each of their B * L rows, or B * L * P. Without a memory, L is 1.
Loss = Callable[[PyTree, PyTree, Any], tuple[Array, Metrics]]


@dataclass(frozen=True)
class Minibatches:
    """How a rollout is dealt."""

    title = "Minibatches"
    minibatches: int = setting(
        4,
        "gradient steps per epoch",
        ge=1,
        replaces="minibatch_size",
        needs=Condition("no minibatch_size", lambda s: s["minibatch_size"] is None),
    )
    minibatch_size: int | None = setting(
        None, "rows per gradient step, in place of minibatches", ge=1, replaces="minibatches"
    )
    sequence_length: int | None = setting(
        None,
        "steps through which a memory's gradient flows. Default: as many as divide both "
        "rollout_length and a minibatch",
        ge=1,
        needs=conditions.MEMORY,
    )

    def count(self, num_envs: int, rollout_length: int) -> int:
        """Minibatches per epoch, or a `UsageError` that offers sizes which fit."""
        rows = num_envs * rollout_length
        asked = self.minibatch_size or self.minibatches
        if rows % asked == 0:
            return rows // asked if self.minibatch_size else asked
        small = [d for d in range(1, math.isqrt(rows) + 1) if rows % d == 0]
        divisors = sorted({*small, *(rows // d for d in small)})
        near = [d for d in divisors if d < asked][-1:] + [d for d in divisors if d > asked][:1]
        parts = f"minibatches of {asked}" if self.minibatch_size else f"{asked} minibatches"
        name = "minibatch_size" if self.minibatch_size else "minibatches"
        raise UsageError(
            f"num_envs * rollout_length = {num_envs} * {rollout_length} = {rows} does not divide "
            f"into {parts}. Set {name} to {' or '.join(map(str, near))}."
        )

    def validate(self, num_envs: int, rollout_length: int, is_recurrent: bool) -> "Minibatches":
        """With the `sequence_length` of a network that `remembers`, or else with none."""
        size = num_envs * rollout_length // self.count(num_envs, rollout_length)
        if not is_recurrent:
            return dataclasses.replace(self, sequence_length=None)
        longest = math.gcd(rollout_length, size)
        if longest % (self.sequence_length or longest) or longest == 1:
            fix = f"Set it to {longest}, or to a divisor of that."
            raise UsageError(
                f"sequence_length = {self.sequence_length or 'any above 1'} must divide both "
                f"rollout_length = {rollout_length} and a minibatch of {size} rows. "
                + (fix if longest > 1 else "Change one of these two.")
            )
        return dataclasses.replace(self, sequence_length=self.sequence_length or longest)


class RolloutDataset(NamedTuple):
    """A rollout to learn from. `chosen` sequences are `[blocks, share]`, and by default all."""

    carries: PyTree  # [T, N]: those that acting had before each row
    samples: PyTree  # [T or more, N]
    valid: Array  # [T, N]; this and `samples` may have a player axis too
    span: int  # the rows of a sequence
    limit: int | None  # the most rows to work on at once

    def blocks(self, count: int) -> tuple[int, int]:
        """The blocks of envs for `count` minibatches, and the sequences in each block."""
        length, num_envs = self.valid.shape[:2]
        blocks = minibatches.count_blocks(length // self.span, num_envs, count, self._most)
        return blocks, length * num_envs // self.span // blocks

    def valid_among(self, chosen: Array) -> Array:
        return self._take(self.valid, chosen).sum(dtype=jnp.float32)

    def gradient(
        self, loss: Loss, weights: PyTree, chosen: Array | None = None
    ) -> tuple[PyTree, Metrics]:
        """That of the mean loss of the valid rows, and the means of the metrics."""
        chosen = self._all() if chosen is None else chosen
        share_of_mean = functools.partial(self._share_of_mean, loss, self.valid_among(chosen))
        gradient = functools.partial(jax.grad(share_of_mean, has_aux=True), weights)
        return minibatches.sum_in_microbatches(gradient, chosen, self._most)

    def mean(self, loss: Loss, weights: PyTree) -> tuple[Array, Metrics]:
        """The mean loss and metrics of all valid rows."""
        total = self.valid.sum(dtype=jnp.float32)
        share_of_mean = functools.partial(self._share_of_mean, loss, total, weights)
        return minibatches.sum_in_microbatches(share_of_mean, self._all(), self._most)

    @property
    def _most(self) -> int | None:
        return self.limit and max(1, self.limit // self.span)

    def _all(self) -> Array:
        blocks, each = self.blocks(1)
        return jnp.broadcast_to(jnp.arange(each), (blocks, each))

    def _take(self, tree: PyTree, chosen: Array) -> PyTree:
        block_size = self.valid.shape[1] // len(chosen)
        return minibatches.take(tree, minibatches.rows_of(chosen, self.span, block_size))

    def _share_of_mean(
        self, loss: Loss, total: Array, weights: PyTree, piece: Array
    ) -> tuple[Array, Metrics]:
        taken = self._take((self.samples, self.valid), piece)
        batch, counts = minibatches.flatten_agents(taken, self.valid.ndim - 2)
        share = counts.astype(jnp.float32) / jnp.maximum(total, 1)
        starts = jax.tree.map(lambda x: x[:: self.span], self.carries)
        per_row = loss(weights, minibatches.take(starts, piece), batch)
        return jax.tree.map(lambda x: (x * share).sum(), per_row)
