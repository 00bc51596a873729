"""Several passes of minibatch gradient steps over one rollout."""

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

# From weights and rows to the loss per row, and metrics per row that include "approx_kl".
Loss = Callable[[PyTree, PyTree], tuple[Array, Metrics]]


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

    def minimize(
        self,
        loss: Loss,
        samples: PyTree,
        valid: Array,
        *,
        weights: PyTree,
        optimizer: Optimizer,
        optimizer_state: OptimizerState,
        key: Array,
        batch_limit: int | None,
    ) -> tuple[Descent, Metrics]:
        """Lowers the mean loss of the valid rows of `samples`, which are `[T or more, N, ...]`."""
        length, num_envs = valid.shape
        count = self.count(num_envs, length)
        blocks = minibatches.count_blocks(length, num_envs, count, batch_limit)

        def descend(now: Descent, rows: Array) -> tuple[Descent, Metrics]:
            grads, metrics = _mean_gradient(loss, now.weights, samples, valid, rows, batch_limit)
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
        orders = minibatches.shuffle(key, self.epochs, blocks, valid.size // blocks)
        orders = orders.reshape(self.epochs, blocks, count, -1).swapaxes(1, 2)
        end, metrics = jax.lax.scan(epoch, start, orders)
        return end, _average(metrics)


def _mean_gradient(
    loss: Loss, weights: PyTree, samples: PyTree, valid: Array, rows: Array, batch_limit: int | None
) -> tuple[PyTree, Metrics]:
    total = minibatches.take(valid, rows).sum(dtype=jnp.float32)

    def summed(weights: PyTree, piece: Array) -> tuple[Array, Metrics]:
        batch, counts = minibatches.take((samples, valid), piece)
        share = counts.astype(jnp.float32) / jnp.maximum(total, 1)
        return jax.tree.map(lambda x: (x * share).sum(), loss(weights, batch))

    gradient = functools.partial(jax.grad(summed, has_aux=True), weights)
    grads, metrics = minibatches.sum_in_pieces(gradient, rows, batch_limit)
    return grads, {**metrics, "minibatches": jnp.minimum(total, 1)}


def _average(metrics: Metrics) -> Metrics:
    """Means over the minibatches that ran and held a valid row, and how many those are."""
    count = metrics["minibatches"].sum()
    means = {name: x.sum() / jnp.maximum(count, 1) for name, x in metrics.items()}
    return {**means, "minibatches": count}
