"""The parallelised Q-network, PQN (Gallici et al. 2025, arXiv:2407.04811)."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.advantages import Minibatch
from jaxrl.algorithms.common.batches import Loss, RolloutDataset
from jaxrl.algorithms.common.held_noise import HeldNoise
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.regression import OnPolicyRegression
from jaxrl.core.algorithm import DISCRETE_ACTIONS, Explorer
from jaxrl.core.types import Metrics, PyTree, Scalar
from jaxrl.networks import NetworkConfig, Outputs, QNetwork, kernels
from jaxrl.ops import losses, value_bins


class PQN(OnPolicyRegression):
    """Fits action values to the λ-returns of each rollout, without replay or a target network.

        R[t] = r[t] + γ ((1 - λ) max Q(s[t+1]) + λ R[t+1])

    This is Peng's Q(λ), since a `QNetwork` gives that maximum as its `value`. The many envs and the
    `layer_norm` of its presets keep it stable.
    """

    preset = "pqn"
    supported_actions = DISCRETE_ACTIONS
    model = QNetwork

    held_noise: HeldNoise
    epsilon: float = declarations.epsilon()
    dueling: bool = declarations.dueling()

    @property
    def explorer(self) -> Explorer:
        return self.held_noise.explorer(self.actor)

    def loss(self, outputs: Outputs, batch: Minibatch) -> tuple[Array, Metrics]:
        q = losses.chosen(outputs.q, batch.action)
        if outputs.value_logits is None:
            loss = 0.5 * jnp.square(q - batch.target)
        else:
            logits = losses.chosen(outputs.value_logits, batch.action, axis=-2)
            loss = value_bins.regression_loss(logits, batch.target)
        return loss, {"value_loss": loss, "value": q}

    def optimize(
        self,
        loss: Loss,
        dataset: RolloutDataset,
        weights: PyTree,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[PyTree, OptimizerState, Metrics]:
        with kernels.rounding_results():
            weights, optimizer_state, metrics = super().optimize(
                loss, dataset, weights, optimizer_state, key
            )
        return weights, optimizer_state, metrics | self.exploration()

    def make_model(self, config: NetworkConfig) -> QNetwork:
        return QNetwork(config, self.dueling)

    def exploration(self) -> dict[str, Scalar]:
        return {"epsilon": self.epsilon}

    def default_shared_trunk(self) -> bool:
        return not self.context.spec.critic_keys

    def validate(self) -> Self:
        QNetwork(self.net.config, self.dueling).check_settings()
        return super().validate()
