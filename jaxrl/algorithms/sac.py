"""Soft actor-critic with a learnt temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor, refuse_whole_network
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
from jaxrl.networks.features import Features
from jaxrl.networks.heads import output_sizes
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.replay.sampling import Batch


class Learner(NamedTuple):
    target: PyTree  # the weights of the critics and of their encoder
    log_temperature: Array
    optimizer: OptimizerState  # of the weights and the temperature


@pytree
@dataclass(frozen=True)
class SAC:
    """Fits two critics to replayed transitions, and a policy to their values plus its entropy."""

    title = "SAC"
    takes = declarations.BOUNDED
    context: AlgorithmContext
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    replay: Replay
    rollout_length: int = declarations.rollout_length(8)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    tau: float = setting(
        0.005, "how far each gradient step moves the targets to the critics", gt=0, le=1
    )
    tau_schedule: str = schedules.of("tau")
    temperature: float = setting(1.0, "the first weight of the entropy, which is learnt", gt=0)
    target_entropy: float | None = setting(
        None,
        "what the temperature aims at, for actions scaled to [-1, 1]. Default: minus their number",
    )

    @property
    def actor(self) -> Actor:
        return Actor.of(self.network, self.context, Kind.SOFT)

    def validate(self) -> "SAC":
        self.optimizer.refuse_adaptive()
        refuse_whole_network(self.network, "sac's critics take the action")
        if not all(box.squashed for box in spaces.boxes(self.context.spec.action)):
            raise UsageError("sac needs action_bound = 'tanh'. Leave that setting out.")
        algorithm = dataclasses.replace(self, network=self.network.validate(self.context))
        self.replay.check(
            self.context, self.rollout_length, algorithm.actor.network, self.normalizer
        )
        return algorithm

    def init(self, key: Array) -> State:
        params = self.actor.init(key, self.normalizer)
        log_temperature = jnp.log(jnp.float32(self.temperature))
        learnt = self.actor.network.trained(params.weights), log_temperature
        optimizer = self.optimizer.init(learnt, small_batches=True)
        learner = Learner(self._of_critics(params), log_temperature, optimizer)
        return self.replay.init(self.context, params, learner)

    def policy_params(self, state: State) -> Params:
        return state.params

    def load_params(self, state: State, params: Params) -> State:
        learner = state.learner._replace(target=self._of_critics(params))
        return state._replace(params=params, learner=learner)

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        state, metrics = self.replay.update(
            self.context, state, key, rollout, self.gamma, self._update
        )
        metrics["temperature"] = jnp.exp(state.learner.log_temperature)
        return state, {**metrics, "lr": self.optimizer.rate(state.learner.optimizer)}

    def _update(
        self, params: Params, learner: Learner, key: Array, batch: Batch
    ) -> tuple[Params, Learner, Array, Metrics]:
        """One step for the critics (eq. 5), the policy (eq. 7) and the temperature (eq. 18)."""
        network, keys = self.actor.network.for_loss(), jax.random.split(key)
        temperature, slow = jnp.exp(learner.log_temperature), params.with_weights(learner.target)
        action, surprise = self._draw(params, params.encode(network, batch.later), keys[0])
        later = outputs(network, slow, slow.encode(network, batch.later), action).value
        target = batch.reward + batch.discount * (later + temperature * surprise)

        def loss(learnt: tuple[PyTree, Array]) -> tuple[Array, tuple[Array, Metrics]]:
            now = params.with_weights(learnt[0])
            features = now.encode(network, batch.obs)
            errors = outputs(network, now, features, batch.action).q - target[None]
            action, surprise = self._draw(now, features, keys[1])
            value = outputs(network, params, stop_gradient(features), action).value
            per_row = {
                "value_loss": 0.5 * jnp.square(errors).sum(0),
                "policy_loss": -value - temperature * surprise,
                "entropy": surprise,
                "value": value,
            }
            size = sum(output_sizes(self.context.spec.action))
            aim = -size if self.target_entropy is None else self.target_entropy
            excess = stop_gradient(surprise) - aim
            # Importance weights correct the critics alone.
            metrics = {name: batch.mean(x) for name, x in per_row.items()}
            metrics["value_loss"] = (batch.weight * per_row["value_loss"]).sum()
            total = metrics["value_loss"] + metrics["policy_loss"] + learnt[1] * batch.mean(excess)
            return total, (jnp.abs(errors).mean(0), metrics)

        learnt = network.trained(params.weights), learner.log_temperature
        grads, (errors, metrics) = jax.grad(loss, has_aux=True)(learnt)
        learnt, optimizer = self.optimizer.step(
            learnt, learner.optimizer, grads, small_batches=True
        )
        params = params.with_weights(learnt[0])
        moved = optax.incremental_update(self._of_critics(params), learner.target, self.tau)
        return params, Learner(moved, learnt[1], optimizer), errors, metrics

    def _draw(self, params: Params, features: Features, key: Array) -> tuple[PyTree, Array]:
        """Actions, and minus their log-densities in [-1, 1], so that the env's units drop out."""
        policy = outputs(self.actor.network.for_loss(), params, features).policy
        action = policy.sample(key)
        return action, -policy.log_prob(action)

    def _of_critics(self, params: Params) -> PyTree:
        weights = self.actor.network.trained(params.weights)
        return {name: x for name, x in weights.items() if name.startswith(("critic", "shared"))}
