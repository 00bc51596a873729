"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.advantages import Minibatch
from jaxrl.algorithms.common.batches import Loss, RolloutDataset
from jaxrl.algorithms.common.epochs import SEVERAL_STEPS, Epochs, approx_kl
from jaxrl.algorithms.common.on_policy import OnPolicyAlgorithm
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.config.fields import Condition, setting
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import Outputs
from jaxrl.ops import losses

LR_SCALE_RANGE = (0.01, 10.0)  # The adaptive rate stays within these multiples of `lr`.


class KLAdaptiveOptimizer(Optimizer):
    """An optimiser whose rate can follow the KL divergence from the policy that acted."""

    title = "Optimiser"
    adaptive_kl: float = setting(
        0.01,
        "the KL divergence from the acting policy that the adaptive schedule aims at",
        gt=0,
        schedule=True,
        condition=Condition("lr_schedule = 'adaptive'", lambda s: s["lr_schedule"] == "adaptive"),
    )

    def validate(self) -> None:
        """Accepts the adaptive schedule, which a plain optimiser refuses."""

    def adapt(self, state: OptimizerState, metrics: Metrics) -> OptimizerState:
        """Divides the rate by 1.5 above twice the target KL, and multiplies it below half of it."""
        if self.lr_schedule != "adaptive":
            return state
        kl = approx_kl(metrics, "lr_schedule = 'adaptive'")
        target = self.adaptive_kl
        change = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(kl < target / 2, 1.5, 1.0))
        scale = jnp.clip(state.lr_scale * change, *LR_SCALE_RANGE)
        was_measured = metrics["minibatches"] > 0
        return dataclasses.replace(state, lr_scale=jnp.where(was_measured, scale, state.lr_scale))


class PPO(OnPolicyAlgorithm):
    """Takes several epochs of clipped policy steps on each rollout."""

    preset = "ppo"

    optimizer: KLAdaptiveOptimizer
    epochs: Epochs
    rollout_length: int = 128
    clip: float = setting(
        0.2,
        "how far the probability ratio may move from 1",
        gt=0,
        schedule=True,
        condition=SEVERAL_STEPS,
    )
    entropy_coef: float = declarations.entropy_coef()
    value_coef: float = declarations.value_coef()
    value_clip: float | None = setting(
        None, "how far a value may move per update", gt=0, schedule=True, condition=SEVERAL_STEPS
    )

    def loss(self, outputs: Outputs, batch: Minibatch) -> tuple[Array, Metrics]:
        """Computes equation 9 of the paper, with its sign turned."""
        log_ratio = batch.log_ratio(outputs)
        policy_loss = losses.clipped_surrogate(log_ratio, batch.advantage, self.clip)
        value_loss = batch.value_loss(outputs, self.value_clip)
        entropy = outputs.policy.entropy()
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": jnp.abs(jnp.expm1(log_ratio)) > self.clip,
        }

    def optimize(
        self,
        loss: Loss,
        dataset: RolloutDataset,
        weights: PyTree,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[PyTree, OptimizerState, Metrics]:
        return self.epochs.run_sgd_epochs(
            loss, dataset, weights, self.optimizer, optimizer_state, key, self.optimizer.adapt
        )

    def validate(self) -> Self:
        shape = (self.context.num_envs, self.rollout_length)
        gradient_steps = self.epochs.epochs * self.epochs.sizes.count(*shape)
        if gradient_steps == 1 and self.optimizer.lr_schedule == "adaptive":
            raise UsageError(
                f"lr_schedule = 'adaptive' needs {SEVERAL_STEPS.description} to measure a KL "
                "divergence. Raise epochs or minibatches, or use lr_schedule = 'constant'."
            )
        if self.value_clip is not None and self.network_settings.value_bins:
            raise UsageError("value_clip limits a squared error. With value_bins, leave it out.")
        algorithm = super().validate()
        epochs = self.epochs.validate(self.context, self.rollout_length, algorithm.net.is_recurrent)
        return dataclasses.replace(algorithm, epochs=epochs)
