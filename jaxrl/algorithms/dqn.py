"""Deep Q-networks (Mnih et al. 2015), with double Q-learning and a dueling network as switches.

Those are van Hasselt et al. 2016, arXiv:1509.06461, and Wang et al. 2016, arXiv:1511.06581.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.off_policy import Replay, State, outputs
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.config import schedules
from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks.blueprint import Kind
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops import losses
from jaxrl.replay.sampling import Batch
from jaxrl.replay.storage import MAX_STEPS


def _rounded(s: Mapping[str, Any]) -> str | None:
    period, each = s["target_period"], s["train_freq"] / s["gradient_steps"]
    if period * s["gradient_steps"] % s["train_freq"] == 0:
        return None
    low = period // each * each
    gaps = f"{low:g} or {low + each:g} steps, and {period:,} on average" if low else "one of those"
    return (
        f"target_period = {period:,} is no multiple of the {each:g} steps between gradient steps, "
        f"so the target changes after every {gaps}."
    )


class Learner(NamedTuple):
    target: PyTree  # weights
    optimizer: OptimizerState
    clock: Array  # steps since the target was due, times `gradient_steps`


@pytree
@dataclass(frozen=True)
class DQN:
    """Fits action values to replayed transitions, and acts on them ε-greedily."""

    title = "DQN"
    takes = declarations.ONE_CHOICE
    context: AlgorithmContext
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    replay: Replay
    rollout_length: int = declarations.rollout_length(4)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    epsilon: float = setting(1.0, "the first chance of a random action", ge=0, le=1)
    epsilon_schedule: str = schedules.of("epsilon", default="linear:0.05@10%")
    target_period: int = setting(
        1000,
        "steps, of all envs together, between copies to the target network",
        ge=1,
        caveat=_rounded,
    )
    double: bool = setting(True, "the network picks the next action, and the target values it")
    dueling: bool = setting(
        False, "learn a state's value and the actions' advantages apart", shapes_policy=True
    )

    @property
    def actor(self) -> Actor:
        kind = Kind.DUELING if self.dueling else Kind.GREEDY
        return Actor.of(self.network, self.context, kind)

    def validate(self) -> "DQN":
        self.optimizer.refuse_adaptive()
        of_value = {
            "critic_hidden": self.network.critic_hidden,
            "critic_keys": self.context.spec.critic_keys,
            "shared_trunk = false": self.network.shared_trunk is False,
        }
        if not self.dueling and (idle := [name for name, x in of_value.items() if x]):
            raise UsageError(f"{idle[0]} would have no effect: in dqn it needs dueling.")
        if self.target_period > (most := MAX_STEPS // self.replay.gradient_steps):
            raise UsageError(f"target_period = {self.target_period}: it must be at most {most}.")
        shared = not self.context.spec.critic_keys
        algorithm = dataclasses.replace(self, network=self.network.validate(self.context, shared))
        self.replay.check(
            self.context, self.rollout_length, algorithm.actor.network, self.normalizer
        )
        return algorithm

    def init(self, key: Array) -> State:
        params = self.actor.init(key, self.normalizer)
        weights = self.actor.network.trained(params.weights)
        optimizer = self.optimizer.init(weights, small_batches=True)
        learner = Learner(weights, optimizer, jnp.zeros((), jnp.int32))
        return self.replay.init(self.context, params, learner)

    def policy_params(self, state: State) -> Params:
        return state.params.with_constants(exploration={"epsilon": jnp.float32(self.epsilon)})

    def load_params(self, state: State, params: Params) -> State:
        target = self.actor.network.trained(params.weights)
        return state._replace(params=params, learner=state.learner._replace(target=target))

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        state, metrics = self.replay.update(
            self.context, state, key, rollout, self.gamma, self._update
        )
        rate = self.optimizer.rate(state.learner.optimizer)
        return state, {**metrics, "epsilon": jnp.float32(self.epsilon), "lr": rate}

    def _update(
        self, params: Params, learner: Learner, key: Array, batch: Batch
    ) -> tuple[Params, Learner, Array, Metrics]:
        later = self._q(params.with_weights(learner.target), batch.later)
        judge = self._q(params, batch.later) if self.double else later
        target = batch.reward + batch.discount * losses.chosen(later, judge.argmax(-1))

        def loss(weights: PyTree) -> tuple[Array, Array]:
            q = losses.chosen(self._q(params.with_weights(weights), batch.obs), batch.action)
            return (batch.weight * optax.huber_loss(q, target)).sum(), q

        weights = self.actor.network.trained(params.weights)
        (value_loss, q), grads = jax.value_and_grad(loss, has_aux=True)(weights)
        weights, optimizer = self.optimizer.step(
            weights, learner.optimizer, grads, small_batches=True
        )

        clock = learner.clock + self.replay.train_freq
        period = self.target_period * self.replay.gradient_steps
        copied = jax.lax.cond(clock >= period, lambda: weights, lambda: learner.target)
        metrics = {"value_loss": value_loss, "value": batch.mean(q)}
        learner = Learner(copied, optimizer, clock % period)
        return params.with_weights(weights), learner, target - q, metrics

    def _q(self, params: Params, obs: PyTree) -> Array:
        network = self.actor.network.for_loss()
        return outputs(network, params, params.encode(network, obs)).q
