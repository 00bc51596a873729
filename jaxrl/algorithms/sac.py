"""Soft actor-critic with a learnt temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl import spaces
from jaxrl.algorithms.common.off_policy import OffPolicyAlgorithm
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import SoftTarget
from jaxrl.config.fields import setting
from jaxrl.core.algorithm import BOUNDED_ACTIONS
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import TwinQActorCritic
from jaxrl.networks.features import Features
from jaxrl.networks.heads import output_sizes
from jaxrl.replay.sampling import ReplayBatch


class SACLearnerState(NamedTuple):
    """The target critics, the temperature, and the one optimiser of the weights and temperature."""

    target: PyTree
    log_temperature: Array
    optimizer: OptimizerState


class SAC(OffPolicyAlgorithm):
    """Fits two critics to replayed transitions, and a policy to their values plus its entropy."""

    preset = "sac"
    supported_actions = BOUNDED_ACTIONS
    model = TwinQActorCritic

    target: SoftTarget  # type: ignore[assignment]
    rollout_length: int = 8
    temperature: float = setting(1.0, "the first weight of the entropy, which is learnt", gt=0)
    target_entropy: float | None = setting(
        None,
        "the entropy that the temperature aims at, for actions scaled to [-1, 1]. Default: minus "
        "their number",
    )

    def default_shared_trunk(self) -> None:
        return None

    def validate(self) -> Self:
        if not all(box.squashed for box in spaces.boxes(self.context.spec.action)):
            raise UsageError("sac needs action_bound = 'tanh'. Leave that setting out.")
        return super().validate()

    def target_weights(self, params: Params) -> PyTree:
        return self.net.critic_weights(params.weights) | self.net.shared_weights(params.weights)

    def init_learner(self, params: Params) -> SACLearnerState:
        log_temperature = jnp.log(jnp.float32(self.temperature))
        trained = (self.net.trained(params.weights), log_temperature)
        optimizer_state = self.optimizer.init(trained, small_batches=True)
        return SACLearnerState(self.target_weights(params), log_temperature, optimizer_state)

    def gradient_step(
        self, params: Params, learner: SACLearnerState, key: Array, batch: ReplayBatch
    ) -> tuple[Params, SACLearnerState, Array, Metrics]:
        """Steps the critics (eq. 5), the policy (eq. 7) and the temperature (eq. 18)."""
        next_key, policy_key = jax.random.split(key)
        temperature = jnp.exp(learner.log_temperature)
        next_features = params.encode(self.net, batch.next_obs)
        next_action, next_entropy = self._sample(params, next_features, next_key)
        next_q = self.apply(params.with_weights(learner.target), batch.next_obs, next_action).value
        target = batch.reward + batch.discount * (next_q + temperature * next_entropy)

        def total_loss(trained: tuple[PyTree, Array]) -> tuple[Array, tuple[Array, Metrics]]:
            weights, log_temperature = trained
            current = params.with_weights(weights)
            features = current.encode(self.net, batch.obs)
            errors = self.apply_to_features(current, features, batch.action).q - target[None]
            action, entropy = self._sample(current, features, policy_key)
            # The policy's loss must not train the critics, so they have their old weights here.
            value = self.apply_to_features(params, stop_gradient(features), action).value
            metrics = {
                # Importance weights correct the critics alone.
                "value_loss": (batch.weight * (0.5 * jnp.square(errors).sum(0))).sum(),
                "policy_loss": batch.mean(-value - temperature * entropy),
                "entropy": batch.mean(entropy),
                "value": batch.mean(value),
            }
            excess_entropy = batch.mean(stop_gradient(entropy) - self._target_entropy)
            loss = metrics["value_loss"] + metrics["policy_loss"] + log_temperature * excess_entropy
            loss, metrics = self.add_loss_terms(current, batch, loss, metrics)
            return loss, (jnp.abs(errors).mean(0), metrics)

        trained = (self.net.trained(params.weights), learner.log_temperature)
        grads, (errors, metrics) = jax.grad(total_loss, has_aux=True)(trained)
        trained, optimizer_state = self.optimizer.step(trained, learner.optimizer, grads)
        weights, log_temperature = trained
        params = params.with_weights(weights)
        moved, _ = self.target(learner.target, self.target_weights(params), None, self.replay)
        return params, SACLearnerState(moved, log_temperature, optimizer_state), errors, metrics

    def learner_metrics(self, learner: SACLearnerState) -> Metrics:
        return super().learner_metrics(learner) | {"temperature": jnp.exp(learner.log_temperature)}

    def _sample(self, params: Params, features: Features, key: Array) -> tuple[PyTree, Array]:
        """Returns actions, and minus their log-densities in [-1, 1], which have no units."""
        policy = self.apply_to_features(params, features).policy
        action = policy.sample(key)
        return action, -policy.log_prob(action)

    @property
    def _target_entropy(self) -> float:
        if self.target_entropy is None:
            return -sum(output_sizes(self.context.spec.action))
        return self.target_entropy
