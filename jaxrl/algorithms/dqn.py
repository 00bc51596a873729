"""Deep Q-networks (Mnih et al. 2015), with double Q-learning and a dueling network as switches.

Those two are van Hasselt et al. 2016, arXiv:1509.06461, and Wang et al. 2016, arXiv:1511.06581.
"""

from typing import Self

import optax
from jax import Array
from jax.lax import stop_gradient

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.off_policy import OffPolicyAlgorithm
from jaxrl.algorithms.common.params import Params
from jaxrl.config.fields import setting
from jaxrl.core.types import Metrics, Scalar
from jaxrl.networks import NetworkConfig, QNetwork
from jaxrl.ops import losses, value_bins
from jaxrl.replay.sampling import ReplayBatch


class DQN(OffPolicyAlgorithm):
    """Fits action values to replayed transitions, and acts on them ε-greedily."""

    preset = "dqn"

    epsilon: float = declarations.epsilon()
    dueling: bool = declarations.dueling()
    double: bool = setting(True, "the network picks the next action, and the target values it")

    def loss(
        self, params: Params, target_params: Params, batch: ReplayBatch, key: Array
    ) -> tuple[Array, Metrics]:
        following = self.apply(target_params, batch.next_obs)
        selector = stop_gradient(params).with_new_noise(2)
        q_select = self.apply(selector, batch.next_obs).q if self.double else following.q
        best = q_select.argmax(-1)
        target = batch.reward + batch.discount * losses.chosen(following.q, best)
        outputs = self.apply(params, batch.obs)
        q = losses.chosen(outputs.q, batch.action)
        if outputs.value_logits is None:
            loss = optax.huber_loss(q, target)
        else:
            next_logits = losses.chosen(following.value_logits, best, axis=-2)
            returns = value_bins.backup(next_logits, batch.reward, batch.discount)
            logits = losses.chosen(outputs.value_logits, batch.action, axis=-2)
            loss = value_bins.cross_entropy(logits, returns)
        return loss, {"value": q, "td_error": target - q}

    def make_model(self, config: NetworkConfig) -> QNetwork:
        return QNetwork(config, self.dueling)

    def exploration(self) -> dict[str, Scalar]:
        return {"epsilon": self.epsilon}

    def validate(self) -> Self:
        QNetwork(self.net.config, self.dueling).check_settings()
        return super().validate()


class Rainbow(DQN):
    """DQN whose preset turns on all of its extensions (Hessel et al. 2018, arXiv:1710.02298)."""

    preset = "rainbow"
