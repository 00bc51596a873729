"""Several passes of minibatch gradient steps over one rollout."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.optimizer import Optimizer, OptimizerState
from jaxrl.errors import UsageError
from jaxrl.ops import minibatches, schedules
from jaxrl.settings import Needs, pytree, setting
from jaxrl.types import Metrics, PyTree

# From weights, the carries at which B sequences start and their B * L rows, to the loss per row
# and metrics per row that include "approx_kl". Without a memory, L is 1.
Loss = Callable[[PyTree, PyTree, PyTree], tuple[Array, Metrics]]


def _takes_several_steps(s: Mapping[str, Any]) -> bool:
    rows = s["num_envs"] * s["rollout_length"]
    return s["epochs"] > 1 or (s["minibatch_size"] or rows // s["minibatches"]) < rows


# The first gradient of an update is taken at the policy that acted: its ratio is 1 and its KL 0.
SEVERAL_STEPS = Needs("more than one gradient step per update", _takes_several_steps)


class Descent(NamedTuple):
    weights: PyTree
    optimizer: OptimizerState
    stopped: Array  # whether the KL has passed `target_kl`


@pytree
@dataclass(frozen=True)
class Epochs:
    """The passes over a rollout, and the gradient steps in each."""

    title = "Epochs"
    epochs: int = setting(4, "passes over each rollout", least=1)
    minibatches: int = setting(
        4,
        "gradient steps per epoch",
        least=1,
        replaces="minibatch_size",
        needs=Needs("no minibatch_size", lambda s: s["minibatch_size"] is None),
    )
    minibatch_size: int | None = setting(
        None, "rows per gradient step, in place of minibatches", least=1, replaces="minibatches"
    )
    sequence_length: int | None = setting(
        None,
        "steps through which a memory's gradient flows. Default: as many as divide both "
        "rollout_length and a minibatch",
        least=1,
        needs=Needs("a network with a memory", lambda s: s["remembers"]),
    )
    target_kl: float | None = setting(
        None,
        "end an update at the first minibatch whose KL divergence passes this",
        above=0,
        needs=SEVERAL_STEPS,
    )
    target_kl_schedule: str = schedules.of("target_kl", SEVERAL_STEPS)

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

    def in_sequences(self, num_envs: int, rollout_length: int) -> "Epochs":
        """With a checked `sequence_length`."""
        size = num_envs * rollout_length // self.count(num_envs, rollout_length)
        longest = math.gcd(rollout_length, size)
        if longest % (self.sequence_length or longest) or longest == 1:
            fix = f"Set it to {longest}, or to a divisor of that."
            raise UsageError(
                f"sequence_length = {self.sequence_length or 'any above 1'} must divide both "
                f"rollout_length = {rollout_length} and a minibatch of {size} rows. "
                + (fix if longest > 1 else "Change one of these two.")
            )
        return dataclasses.replace(self, sequence_length=self.sequence_length or longest)

    def minimize(
        self,
        loss: Loss,
        carries: PyTree,
        samples: PyTree,
        valid: Array,
        *,
        weights: PyTree,
        optimizer: Optimizer,
        optimizer_state: OptimizerState,
        key: Array,
        batch_limit: int | None,
    ) -> tuple[Descent, Metrics]:
        """Lowers the mean loss of the valid rows of `samples`, which are `[T or more, N, ...]`.

        `carries`, `[T, N, ...]`, are those that acting had before each row.
        """
        length, num_envs = valid.shape
        count, span = self.count(num_envs, length), self.sequence_length or 1
        most = batch_limit and max(1, batch_limit // span)
        blocks = minibatches.count_blocks(length // span, num_envs, count, most)
        data = _Data(jax.tree.map(lambda x: x[::span], carries), samples, valid, span)

        def descend(now: Descent, rows: Array) -> tuple[Descent, Metrics]:
            grads, metrics = _mean_gradient(loss, now.weights, data, rows, most)
            moved = Descent(*optimizer.step(now.weights, now.optimizer, grads), now.stopped)
            if self.target_kl is None:
                return moved, metrics
            stop = metrics["approx_kl"] > self.target_kl
            kept = jax.tree.map(lambda old, new: jnp.where(stop, old, new), now, moved)
            return kept._replace(stopped=stop), metrics

        def unless_stopped(now: Descent, rows: Array) -> tuple[Descent, Metrics]:
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(descend, now, rows)[1])
            return jax.lax.cond(now.stopped, lambda *_: (now, nothing), descend, now, rows)

        def epoch(now: Descent, order: Array) -> tuple[Descent, Metrics]:
            step = descend if self.target_kl is None else unless_stopped
            now, metrics = jax.lax.scan(step, now, order)
            mean = _average(metrics)
            adapted = optimizer.adapt(now.optimizer, mean["approx_kl"], mean["minibatches"] > 0)
            return now._replace(optimizer=adapted), metrics

        start = Descent(weights, optimizer_state, jnp.array(False))
        orders = minibatches.shuffle(key, self.epochs, blocks, valid.size // span // blocks)
        orders = orders.reshape(self.epochs, blocks, count, -1).swapaxes(1, 2)
        end, metrics = jax.lax.scan(epoch, start, orders)
        return end, _average(metrics)


class _Data(NamedTuple):
    starts: PyTree  # each sequence's carry
    samples: PyTree
    valid: Array
    span: int  # the rows of a sequence

    def take(self, tree: PyTree, sequences: Array) -> PyTree:
        block_size = self.valid.shape[1] // len(sequences)
        return minibatches.take(tree, minibatches.rows_of(sequences, self.span, block_size))


def _mean_gradient(
    loss: Loss, weights: PyTree, data: _Data, sequences: Array, most: int | None
) -> tuple[PyTree, Metrics]:
    total = data.take(data.valid, sequences).sum(dtype=jnp.float32)

    def summed(weights: PyTree, piece: Array) -> tuple[Array, Metrics]:
        batch, counts = data.take((data.samples, data.valid), piece)
        share = counts.astype(jnp.float32) / jnp.maximum(total, 1)
        per_row = loss(weights, minibatches.take(data.starts, piece), batch)
        return jax.tree.map(lambda x: (x * share).sum(), per_row)

    gradient = functools.partial(jax.grad(summed, has_aux=True), weights)
    grads, metrics = minibatches.sum_in_pieces(gradient, sequences, most)
    return grads, {**metrics, "minibatches": jnp.minimum(total, 1)}


def _average(metrics: Metrics) -> Metrics:
    """Means over the minibatches that ran and held a valid row, and how many those are."""
    count = metrics["minibatches"].sum()
    means = {name: x.sum() / jnp.maximum(count, 1) for name, x in metrics.items()}
    return {**means, "minibatches": count}
