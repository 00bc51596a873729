"""The parallelised Q-network, PQN (Gallici et al. 2025, arXiv:2407.04811)."""

import dataclasses
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.action_values import EpsilonGreedyAlgorithm
from jaxrl.algorithms.common.advantages import Advantages, Minibatch
from jaxrl.algorithms.common.batches import Loss, RolloutDataset
from jaxrl.algorithms.common.epochs import Epochs
from jaxrl.algorithms.common.on_policy import OnPolicyAlgorithm
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.config.fields import Condition, setting
from jaxrl.core.algorithm import DISCRETE_ACTIONS
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import Outputs, QNetwork
from jaxrl.ops import losses

_POLICY_GRADIENT = Condition("an algorithm with a policy gradient", lambda _: False)


class QLambda(Advantages):
    """Peng's Q(λ), which is the λ-return with the highest action value as each state's value.

        R[t] = r[t] + γ ((1 - λ) max Q(s[t+1]) + λ R[t+1])

    A `QNetwork` gives that maximum as its `value`, so GAE's target is this return.
    """

    normalize_advantage: bool = setting(False, condition=_POLICY_GRADIENT)


class ValueEpochs(Epochs):
    """Passes over a rollout that have no KL divergence to stop at."""

    target_kl: float | None = setting(None, condition=_POLICY_GRADIENT)


class PQN(EpsilonGreedyAlgorithm, OnPolicyAlgorithm):
    """Fits action values to the λ-returns of each rollout, without replay or a target network.

    What keeps that stable is the many envs, and the `layer_norm` of its presets.
    """

    preset = "pqn"
    supported_actions = DISCRETE_ACTIONS
    model = QNetwork

    advantages: QLambda
    epochs: ValueEpochs
    rollout_length: int = 32

    def loss(self, outputs: Outputs, batch: Minibatch) -> tuple[Array, Metrics]:
        q = losses.chosen(outputs.q, batch.action)
        loss = 0.5 * jnp.square(q - batch.target)
        return loss, {"value_loss": loss, "value": q}

    def optimize(
        self,
        loss: Loss,
        dataset: RolloutDataset,
        weights: PyTree,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[PyTree, OptimizerState, Metrics]:
        weights, optimizer_state, metrics = self.epochs.run_sgd_epochs(
            loss, dataset, weights, self.optimizer, optimizer_state, key
        )
        return weights, optimizer_state, metrics | self.exploration()

    def validate(self) -> Self:
        algorithm = super().validate()
        epochs = self.epochs.validate(self.context, self.rollout_length, algorithm.net.is_recurrent)
        return dataclasses.replace(algorithm, epochs=epochs)
