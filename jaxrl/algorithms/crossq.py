"""CrossQ (Bhatt et al. 2024, arXiv:1902.05605): SAC with batch normalisation and no targets."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl.algorithms.common import declarations, twin_critics
from jaxrl.algorithms.common.off_policy import OffPolicyAlgorithm
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import TargetUpdate
from jaxrl.algorithms.common.twin_critics import CriticErrors, DelayedLearnerState
from jaxrl.core.algorithm import BOUNDED_ACTIONS
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import BatchNormActorCritic, Outputs
from jaxrl.networks.features import Features
from jaxrl.replay.sampling import ReplayBatch


class ShortMomentum(Optimizer):
    """An optimiser whose Adam soon forgets its gradients, since the targets move at every step."""

    title = "Optimiser"
    momentum = 0.5


class CrossQ(OffPolicyAlgorithm):
    """Trains as SAC does, with critics that are batch-normalised and are their own targets."""

    preset = "crossq"
    supported_actions = BOUNDED_ACTIONS
    model: ClassVar[Any] = BatchNormActorCritic
    entropy_per_action: ClassVar[float] = -1.0

    optimizer: ShortMomentum
    target: TargetUpdate
    rollout_length: int = 8
    policy_delay: int = declarations.policy_delay(3)
    temperature: float = declarations.temperature()
    target_entropy: float | None = declarations.target_entropy()

    def critic_errors(
        self, params: Params, learner: DelayedLearnerState, batch: ReplayBatch, key: Array
    ) -> CriticErrors:
        """Values this step and the next in one batch, so that both get the same statistics."""
        features = params.encode(self.net, batch.obs)
        next_params = params.with_new_noise(1)
        next_features = stop_gradient(next_params.encode(self.net, batch.next_obs))
        next_policy = self.apply_to_features(next_params, next_features).policy
        next_action, next_entropy = twin_critics.sample_with_entropy(next_policy, key)
        features, action = jax.tree.map(
            lambda *parts: jnp.concatenate(parts),
            (features, batch.action),
            (next_features, next_action),
        )
        outputs, constants = self.net.apply_to_batch(params.variables, features, action)
        following = _half(self.target_outputs(params, learner, features, action, outputs), 1)
        bonus = jnp.exp(learner.log_temperature) * next_entropy
        result = twin_critics.compare(_half(outputs, 0), following, batch, bonus)
        metrics = result.metrics | {"entropy": batch.mean(next_entropy)}
        return result._replace(metrics=metrics, constants=constants)

    def target_outputs(
        self,
        params: Params,
        learner: DelayedLearnerState,
        features: Features,
        action: PyTree,
        outputs: Outputs,
    ) -> Outputs:
        """Returns the outputs that the targets come from, which here are the critics' own."""
        return outputs

    def policy_loss(
        self, params: Params, log_temperature: Array, batch: ReplayBatch, key: Array
    ) -> Array:
        """Returns SAC's loss of the policy and of the temperature."""
        space = self.context.spec.action
        features = params.encode(self.net, batch.obs)
        policy = self.net.apply_to_batch(params.variables, features, None)[0].policy
        action, entropy = twin_critics.sample_with_entropy(policy, key)
        action, excess = twin_critics.clip_to_batch(space, action, batch)
        value = self.apply_to_features(params, features, action).value
        loss = batch.mean(excess - value - stop_gradient(jnp.exp(log_temperature)) * entropy)
        return loss + twin_critics.temperature_loss(
            log_temperature, entropy, self.target_entropy, space, batch, self.entropy_per_action
        )

    def init_learner(self, params: Params) -> DelayedLearnerState:
        return twin_critics.init_delayed(self, params, jnp.log(jnp.float32(self.temperature)))

    def gradient_step(
        self, params: Params, learner: DelayedLearnerState, key: Array, batch: ReplayBatch
    ) -> tuple[Params, DelayedLearnerState, Array, Metrics]:
        return twin_critics.delayed_step(self, params, learner, key, batch)

    def target_weights(self, params: Params) -> PyTree:
        return {}

    def learner_metrics(self, learner: DelayedLearnerState) -> Metrics:
        return super().learner_metrics(learner) | {"temperature": jnp.exp(learner.log_temperature)}

    def validate(self) -> Self:
        twin_critics.require_tanh(self.preset, self.context.spec.action)
        return super().validate()


def _half(outputs: Outputs, index: int) -> Outputs:
    """Returns the critics' results for one half of their batch."""
    of_critics = outputs.q, outputs.value_logits
    q, logits = jax.tree.map(lambda x: jnp.split(x, 2, axis=1)[index], of_critics)
    return Outputs(None, q.min(0), q, value_logits=logits)
