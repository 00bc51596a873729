"""Several passes of minibatch gradient steps over one rollout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.batches import Loss, Minibatches, Rows
from jaxrl.agents.optimizer import Optimizer, OptimizerState
from jaxrl.ops import minibatches, schedules
from jaxrl.settings import Needs, pytree, setting
from jaxrl.types import Metrics, PyTree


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
    sizes: Minibatches
    epochs: int = setting(4, "passes over each rollout", least=1)
    target_kl: float | None = setting(
        None,
        "end an update at the first minibatch whose KL divergence passes this",
        above=0,
        needs=SEVERAL_STEPS,
    )
    target_kl_schedule: str = schedules.of("target_kl", SEVERAL_STEPS)

    def minimize(
        self,
        loss: Loss,
        rows: Rows,
        weights: PyTree,
        optimizer: Optimizer,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[Descent, Metrics]:
        """Lowers the mean loss of the valid rows. To follow a KL, `loss` must give "approx_kl"."""
        length, num_envs = rows.valid.shape[:2]
        count = self.sizes.count(num_envs, length)
        rows = rows._replace(span=self.sizes.sequence_length or 1)

        def descend(now: Descent, chosen: Array) -> tuple[Descent, Metrics]:
            grads, metrics = rows.gradient(loss, now.weights, chosen)
            metrics["minibatches"] = jnp.minimum(rows.valid_among(chosen), 1)
            moved = Descent(*optimizer.step(now.weights, now.optimizer, grads), now.stopped)
            if self.target_kl is None:
                return moved, metrics
            stop = metrics["approx_kl"] > self.target_kl
            kept = jax.tree.map(lambda old, new: jnp.where(stop, old, new), now, moved)
            return kept._replace(stopped=stop), metrics

        def unless_stopped(now: Descent, chosen: Array) -> tuple[Descent, Metrics]:
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(descend, now, chosen)[1])
            return jax.lax.cond(now.stopped, lambda *_: (now, nothing), descend, now, chosen)

        def epoch(now: Descent, order: Array) -> tuple[Descent, Metrics]:
            step = descend if self.target_kl is None else unless_stopped
            now, metrics = jax.lax.scan(step, now, order)
            mean = _average(metrics)
            adapted = optimizer.adapt(now.optimizer, mean.get("approx_kl"), mean["minibatches"] > 0)
            return now._replace(optimizer=adapted), metrics

        start = Descent(weights, optimizer_state, jnp.array(False))
        blocks, each = rows.blocks(count)
        orders = minibatches.shuffle(key, self.epochs, blocks, each)
        orders = orders.reshape(self.epochs, blocks, count, -1).swapaxes(1, 2)
        end, metrics = jax.lax.scan(epoch, start, orders)
        return end, _average(metrics)


def _average(metrics: Metrics) -> Metrics:
    """Means over the minibatches that ran and held a valid row, and how many those are."""
    count = metrics["minibatches"].sum()
    means = {name: x.sum() / jnp.maximum(count, 1) for name, x in metrics.items()}
    return {**means, "minibatches": count}
