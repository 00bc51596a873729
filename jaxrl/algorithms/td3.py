"""Twin delayed deterministic policy gradients, TD3 (Fujimoto et al. 2018, arXiv:1802.09477)."""

from typing import Self

import jax.numpy as jnp
import optax
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import declarations, twin_critics
from jaxrl.algorithms.common.off_policy import OffPolicyAlgorithm
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import SoftTarget
from jaxrl.algorithms.common.twin_critics import CriticErrors, DelayedLearnerState
from jaxrl.config.fields import setting
from jaxrl.core.algorithm import BOUNDED_ACTIONS
from jaxrl.core.types import Metrics, PyTree, Scalar
from jaxrl.errors import UsageError
from jaxrl.networks import DeterministicActorCritic
from jaxrl.ops.distributions import add_after_tanh
from jaxrl.replay.sampling import ReplayBatch
from jaxrl.spaces import Box


class TD3(OffPolicyAlgorithm):
    """Fits two critics to replayed transitions, and a deterministic policy to the first one."""

    preset = "td3"
    supported_actions = BOUNDED_ACTIONS
    model = DeterministicActorCritic

    target: SoftTarget
    rollout_length: int = 8
    policy_delay: int = declarations.policy_delay(2)
    action_noise: float = setting(
        1.0,
        "the first standard deviation of the noise that explores, for actions scaled to [-1, 1]",
        gt=0,
        schedule="linear:0.1@5k",
    )
    target_noise: float = setting(
        0.2, "the standard deviation of the noise on a target's action", ge=0, schedule=True
    )
    target_noise_clip: float = setting(0.5, "the largest size of that noise", ge=0, schedule=True)

    def exploration(self) -> dict[str, Scalar]:
        return {"action_noise": self.action_noise}

    def critic_errors(
        self, params: Params, learner: DelayedLearnerState, batch: ReplayBatch, key: Array
    ) -> CriticErrors:
        """Compares the critics with the lower target critic, near the target policy's action."""
        target_params = params.with_weights(learner.target).with_new_noise(1)
        features = target_params.encode(self.net, batch.next_obs)
        action = self.apply_to_features(target_params, features).policy.mode()
        normal = optax.tree.random_like(key, action)
        action = spaces.apply(self._smoothed, self.context.spec.action, action, normal)
        following = self.apply_to_features(target_params, features, action)
        return twin_critics.compare(self.apply(params, batch.obs, batch.action), following, batch)

    def policy_loss(
        self, params: Params, log_temperature: None, batch: ReplayBatch, key: Array
    ) -> Array:
        """Returns minus the first critic's value of the policy's actions."""
        features = params.encode(self.net, batch.obs)
        action = self.apply_to_features(params, features).policy.mode()
        action, excess = twin_critics.clip_to_batch(self.context.spec.action, action, batch)
        return batch.mean(excess - self.apply_to_features(params, features, action).q[0])

    def init_learner(self, params: Params) -> DelayedLearnerState:
        return twin_critics.init_delayed(self, params, log_temperature=None)

    def gradient_step(
        self, params: Params, learner: DelayedLearnerState, key: Array, batch: ReplayBatch
    ) -> tuple[Params, DelayedLearnerState, Array, Metrics]:
        return twin_critics.delayed_step(self, params, learner, key, batch)

    def target_weights(self, params: Params) -> PyTree:
        net = self.net
        weights = params.weights
        return (
            net.critic_weights(weights) | net.shared_weights(weights) | net.actor_weights(weights)
        )

    def validate(self) -> Self:
        if self.network_settings.log_std_init:
            raise UsageError("log_std_init would have no effect: td3 explores with action_noise.")
        twin_critics.require_tanh(self.preset, self.context.spec.action)
        return super().validate()

    def _smoothed(self, box: Box, action: Array, normal: Array) -> Array:
        limit = self.target_noise_clip
        noise = jnp.clip(self.target_noise * normal, -limit, limit)
        return add_after_tanh(action, noise, box.unsquashed)
