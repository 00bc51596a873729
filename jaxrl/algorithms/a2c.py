"""Advantage actor-critic: the synchronous form of Mnih et al. 2016, arXiv:1602.01783."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.on_policy import Advantages, Minibatch, State, total_loss
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.config import schedules
from jaxrl.config.fields import pytree
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks.network_settings import NetworkSettings


@pytree
@dataclass(frozen=True)
class A2C:
    """One policy-gradient step on each short rollout."""

    title = "A2C"
    takes = declarations.ANYTHING
    context: AlgorithmContext
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    advantages: Advantages
    rollout_length: int = declarations.rollout_length(5)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    entropy_coef: float = declarations.entropy_coef()
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    value_coef: float = declarations.value_coef()
    value_coef_schedule: str = schedules.of("value_coef")

    @property
    def actor(self) -> Actor:
        return Actor.of(self.network, self.context)

    def validate(self) -> "A2C":
        self.optimizer.refuse_adaptive()
        algorithm = dataclasses.replace(self, network=self.network.validate(self.context))
        algorithm.actor.network.check()
        return algorithm

    def init(self, key: Array) -> State:
        params = self.actor.init(key, self.normalizer, self.advantages.normalize_value)
        optimizer = self.optimizer.init(self.actor.network.trained(params.weights))
        return State.first(self.context, params, optimizer)

    def policy_params(self, state: State) -> Params:
        return state.params

    def load_params(self, state: State, params: Params) -> State:
        return state._replace(params=params)

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        estimate = self.advantages.estimate(self.actor, state, rollout, self.gamma)
        weights = self.actor.network.trained(state.params.weights)
        grads, metrics = estimate.rows.gradient(
            lambda weights, *batch: self._loss(state.params.with_weights(weights), *batch), weights
        )
        weights, optimizer = self.optimizer.step(weights, state.optimizer, grads)
        metrics["explained_variance"] = estimate.explained_variance
        metrics["lr"] = self.optimizer.rate(optimizer)
        return estimate.state(state.params.with_weights(weights), optimizer), metrics

    def _loss(self, params: Params, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
        outputs = batch.outputs(self.actor.network.for_loss(), params, carry)
        policy_loss = -outputs.policy.log_prob(batch.action) * batch.advantage
        return total_loss(self, outputs, policy_loss, jnp.square(outputs.value - batch.target))
