"""Advantage actor-critic: the synchronous form of Mnih et al. 2016, arXiv:1602.01783."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrl.agents import declarations
from jaxrl.agents.behavior import NetworkBehavior
from jaxrl.agents.normalizer import Normalizer
from jaxrl.agents.on_policy import Advantages, Samples, State, total_loss
from jaxrl.agents.optimizer import Optimizer
from jaxrl.agents.params import Params
from jaxrl.networks.settings import NetworkSettings
from jaxrl.ops import schedules
from jaxrl.settings import pytree
from jaxrl.types import Job, Metrics, PyTree, Rollout


@pytree
@dataclass(frozen=True)
class A2C:
    """One policy-gradient step on each short rollout."""

    title = "A2C"
    takes = declarations.ANYTHING
    job: Job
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
    def behavior(self) -> NetworkBehavior:
        return NetworkBehavior.of(self.network, self.job)

    def checked(self) -> "A2C":
        self.optimizer.refuse_adaptive()
        agent = dataclasses.replace(self, network=self.network.checked(self.job))
        agent.behavior.network.check()
        return agent

    def init(self, key: Array) -> State:
        params = self.behavior.init(key, self.normalizer, self.advantages.normalize_value)
        optimizer = self.optimizer.init(self.behavior.network.trained(params.weights))
        return State.first(self.job, params, optimizer)

    def acting(self, state: State) -> Params:
        return state.params

    def adopt(self, state: State, params: Params) -> State:
        return state._replace(params=params)

    def learn(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        estimate = self.advantages.estimate(self.behavior, state, rollout, self.gamma)
        weights = self.behavior.network.trained(state.params.weights)
        grads, metrics = estimate.rows.gradient(
            lambda weights, *batch: self._loss(state.params.with_weights(weights), *batch), weights
        )
        weights, optimizer = self.optimizer.step(weights, state.optimizer, grads)
        metrics["explained_variance"] = estimate.explained_variance
        metrics["lr"] = self.optimizer.rate(optimizer)
        return estimate.state(state.params.with_weights(weights), optimizer), metrics

    def _loss(self, params: Params, carry: PyTree, batch: Samples) -> tuple[Array, Metrics]:
        outputs = batch.outputs(self.behavior.network.for_loss(), params, carry)
        policy_loss = -outputs.policy.log_prob(batch.action) * batch.advantage
        return total_loss(self, outputs, policy_loss, jnp.square(outputs.value - batch.target))
