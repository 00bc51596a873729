"""Several passes of minibatch gradient steps over one rollout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.batches import Loss, Minibatches, RolloutDataset
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.config import schedules
from jaxrl.config.fields import Condition, pytree, setting
from jaxrl.core.types import Metrics, PyTree
from jaxrl.ops import minibatches


def _takes_several_steps(s: Mapping[str, Any]) -> bool:
    rows = s["num_envs"] * s["rollout_length"]
    return s["epochs"] > 1 or (s["minibatch_size"] or rows // s["minibatches"]) < rows


# The first gradient of an update is taken at the policy that acted: its ratio is 1 and its KL 0.
SEVERAL_STEPS = Condition("more than one gradient step per update", _takes_several_steps)


class SGDState(NamedTuple):
    weights: PyTree
    optimizer: OptimizerState
    stopped: Array  # whether the KL has passed `target_kl`


@pytree
@dataclass(frozen=True)
class Epochs:
    """The passes over a rollout, and the gradient steps in each."""

    title = "Epochs"
    sizes: Minibatches
    epochs: int = setting(4, "passes over each rollout", ge=1)
    target_kl: float | None = setting(
        None,
        "end an update at the first minibatch whose KL divergence passes this",
        gt=0,
        needs=SEVERAL_STEPS,
    )
    target_kl_schedule: str = schedules.of("target_kl", SEVERAL_STEPS)

    def run_sgd_epochs(
        self,
        loss: Loss,
        rows: RolloutDataset,
        weights: PyTree,
        optimizer: Optimizer,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[SGDState, Metrics]:
        """Lowers the mean loss of the valid rows. To follow a KL, `loss` must give "approx_kl"."""
        length, num_envs = rows.valid.shape[:2]
        count = self.sizes.count(num_envs, length)
        rows = rows._replace(span=self.sizes.sequence_length or 1)

        def descend(now: SGDState, chosen: Array) -> tuple[SGDState, Metrics]:
            grads, metrics = rows.gradient(loss, now.weights, chosen)
            metrics["minibatches"] = jnp.minimum(rows.valid_among(chosen), 1)
            moved = SGDState(*optimizer.step(now.weights, now.optimizer, grads), now.stopped)
            if self.target_kl is None:
                return moved, metrics
            stop = metrics["approx_kl"] > self.target_kl
            kept = jax.tree.map(lambda old, new: jnp.where(stop, old, new), now, moved)
            return kept._replace(stopped=stop), metrics

        def unless_stopped(now: SGDState, chosen: Array) -> tuple[SGDState, Metrics]:
            nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(descend, now, chosen)[1])
            return jax.lax.cond(now.stopped, lambda *_: (now, nothing), descend, now, chosen)

        def epoch(now: SGDState, order: Array) -> tuple[SGDState, Metrics]:
            step = descend if self.target_kl is None else unless_stopped
            now, metrics = jax.lax.scan(step, now, order)
            mean = _average(metrics)
            adapted = optimizer.adapt(now.optimizer, mean.get("approx_kl"), mean["minibatches"] > 0)
            return now._replace(optimizer=adapted), metrics

        start = SGDState(weights, optimizer_state, jnp.array(False))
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
