"""Soft actor-critic with a learnt temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl.algorithms.common import declarations, twin_critics
from jaxrl.algorithms.common.off_policy import OffPolicyAlgorithm
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import SoftTarget
from jaxrl.core.algorithm import BOUNDED_ACTIONS
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import TwinQActorCritic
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

    target: SoftTarget
    rollout_length: int = 8
    temperature: float = declarations.temperature()
    target_entropy: float | None = declarations.target_entropy()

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
        space = self.context.spec.action
        next_key, policy_key = jax.random.split(key)
        temperature = jnp.exp(learner.log_temperature)
        next_policy = self.apply(params.with_new_noise(1), batch.next_obs).policy
        next_action, next_entropy = twin_critics.sample_with_entropy(next_policy, next_key)
        target_params = params.with_weights(learner.target).with_new_noise(1)
        following = self.apply(target_params, batch.next_obs, next_action)

        def total_loss(trained: tuple[PyTree, Array]) -> tuple[Array, tuple[Array, Metrics]]:
            weights, log_temperature = trained
            current = params.with_weights(weights)
            features = current.encode(self.net, batch.obs)
            outputs = self.apply_to_features(current, features, batch.action)
            critics = twin_critics.compare(outputs, following, batch, temperature * next_entropy)
            policy = self.apply_to_features(current, features).policy
            action, entropy = twin_critics.sample_with_entropy(policy, policy_key)
            action, excess = twin_critics.clip_to_batch(space, action, batch)
            # The policy's loss must not train the critics, so they have their old weights here.
            value = self.apply_to_features(params, stop_gradient(features), action).value
            metrics = {
                "value_loss": critics.loss(batch),
                "policy_loss": batch.mean(excess - value - temperature * entropy),
                "entropy": batch.mean(entropy),
                "value": batch.mean(value),
            }
            loss = metrics["value_loss"] + metrics["policy_loss"]
            loss += twin_critics.temperature_loss(
                log_temperature, entropy, self.target_entropy, space, batch
            )
            loss, metrics = self.add_loss_terms(current, batch, loss, metrics)
            return loss, (jnp.abs(critics.errors).mean(0), metrics)

        trained = (self.net.trained(params.weights), learner.log_temperature)
        grads, (errors, metrics) = jax.grad(total_loss, has_aux=True)(trained)
        trained, optimizer_state = self.optimizer.step(trained, learner.optimizer, grads)
        weights, log_temperature = trained
        params = params.with_weights(weights)
        moved, _ = self.target(learner.target, self.target_weights(params), None, self.replay)
        return params, SACLearnerState(moved, log_temperature, optimizer_state), errors, metrics

    def learner_metrics(self, learner: SACLearnerState) -> Metrics:
        return super().learner_metrics(learner) | {"temperature": jnp.exp(learner.log_temperature)}

    def validate(self) -> Self:
        twin_critics.require_tanh(self.preset, self.context.spec.action)
        return super().validate()
