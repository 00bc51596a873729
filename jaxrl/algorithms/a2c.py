"""Advantage actor-critic: the synchronous form of Mnih et al. 2016, arXiv:1602.01783."""

from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.advantages import Minibatch
from jaxrl.algorithms.common.on_policy import OnPolicyAlgorithm
from jaxrl.core.types import Metrics
from jaxrl.networks import Outputs


class A2C(OnPolicyAlgorithm):
    """Takes one policy-gradient step on each short rollout."""

    preset = "a2c"

    rollout_length: int = 5
    entropy_coef: float = declarations.entropy_coef()
    value_coef: float = declarations.value_coef()

    def loss(self, outputs: Outputs, batch: Minibatch) -> tuple[Array, Metrics]:
        policy_loss = -outputs.policy.log_prob(batch.action) * batch.advantage
        value_loss = batch.value_loss(outputs)
        entropy = outputs.policy.entropy()
        loss = policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
