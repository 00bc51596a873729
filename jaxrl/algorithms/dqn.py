"""Deep Q-networks (Mnih et al. 2015), with double Q-learning and a dueling network as switches.

Those two are van Hasselt et al. 2016, arXiv:1509.06461, and Wang et al. 2016, arXiv:1511.06581.
"""

from typing import Self

import optax
from jax import Array
from jax.lax import stop_gradient

from jaxrl.algorithms.common.off_policy import OffPolicyAlgorithm
from jaxrl.algorithms.common.params import Params
from jaxrl.config.fields import setting
from jaxrl.core.types import Metrics, Scalar
from jaxrl.errors import UsageError
from jaxrl.networks import NetworkConfig, QNetwork
from jaxrl.ops import losses
from jaxrl.replay.sampling import ReplayBatch


class DQN(OffPolicyAlgorithm):
    """Fits action values to replayed transitions, and acts on them ε-greedily."""

    preset = "dqn"

    epsilon: float = setting(
        1.0, "the first probability of a random action", ge=0, le=1, schedule="linear:0.05@10%"
    )
    double: bool = setting(True, "the network picks the next action, and the target values it")
    dueling: bool = setting(
        False, "learn a state's value and the actions' advantages apart", shapes_policy=True
    )

    def make_model(self, config: NetworkConfig) -> QNetwork:
        return QNetwork(config, self.dueling)

    def exploration(self) -> dict[str, Scalar]:
        return {"epsilon": self.epsilon}

    def loss(
        self, params: Params, target_params: Params, batch: ReplayBatch, key: Array
    ) -> tuple[Array, Metrics]:
        next_q = self.apply(target_params, batch.next_obs).q
        q_select = self.apply(stop_gradient(params), batch.next_obs).q if self.double else next_q
        target = batch.reward + batch.discount * losses.chosen(next_q, q_select.argmax(-1))
        q = losses.chosen(self.apply(params, batch.obs).q, batch.action)
        return optax.huber_loss(q, target), {"value": q, "td_error": target - q}

    def validate(self) -> Self:
        of_state_value = {
            "critic_hidden": self.network.critic_hidden,
            "critic_keys": self.context.spec.critic_keys,
            "shared_trunk = false": self.network.shared_trunk is False,
        }
        for name, is_set in of_state_value.items():
            if is_set and not self.dueling:
                raise UsageError(f"{name} would have no effect: in dqn it needs dueling.")
        return super().validate()
