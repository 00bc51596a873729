"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor
from jaxrl.algorithms.common.epochs import SEVERAL_STEPS, Epochs
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.on_policy import Advantages, Minibatch, State, total_loss
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.config import schedules
from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops import losses


@pytree
@dataclass(frozen=True)
class PPO:
    """Several epochs of clipped policy steps on each rollout."""

    title = "PPO"
    takes = declarations.ANYTHING
    context: AlgorithmContext
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    advantages: Advantages
    epochs: Epochs
    rollout_length: int = declarations.rollout_length(128)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    clip: float = setting(
        0.2, "how far the probability ratio may move from 1", gt=0, needs=SEVERAL_STEPS
    )
    clip_schedule: str = schedules.of("clip", SEVERAL_STEPS)
    entropy_coef: float = declarations.entropy_coef()
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    value_coef: float = declarations.value_coef()
    value_coef_schedule: str = schedules.of("value_coef")
    value_clip: float | None = setting(
        None, "how far a value may move per update", gt=0, needs=SEVERAL_STEPS
    )
    value_clip_schedule: str = schedules.of("value_clip", SEVERAL_STEPS)

    @property
    def actor(self) -> Actor:
        return Actor.of(self.network, self.context)

    def validate(self) -> "PPO":
        shape = self.context.num_envs, self.rollout_length
        steps = self.epochs.epochs * self.epochs.sizes.count(*shape)
        if steps == 1 and self.optimizer.lr_schedule == "adaptive":
            raise UsageError(
                f"lr_schedule = 'adaptive' needs {SEVERAL_STEPS.description} to measure a KL "
                "divergence. Raise epochs or minibatches, or use lr_schedule = 'constant'."
            )
        algorithm = dataclasses.replace(self, network=self.network.validate(self.context))
        algorithm.actor.network.check()
        sizes = self.epochs.sizes.validate(*shape, algorithm.actor.network.is_recurrent)
        return dataclasses.replace(algorithm, epochs=dataclasses.replace(self.epochs, sizes=sizes))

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
        (weights, optimizer, _), metrics = self.epochs.run_sgd_epochs(
            lambda weights, *batch: self._loss(state.params.with_weights(weights), *batch),
            estimate.rows,
            self.actor.network.trained(state.params.weights),
            self.optimizer,
            state.optimizer,
            key,
        )
        metrics["explained_variance"] = estimate.explained_variance
        metrics["lr"] = self.optimizer.rate(optimizer)
        return estimate.state(state.params.with_weights(weights), optimizer), metrics

    def _loss(self, params: Params, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
        outputs = batch.outputs(self.actor.network.for_loss(), params, carry)
        log_ratio = batch.log_ratio(outputs)
        policy_loss = losses.clipped_surrogate(log_ratio, batch.advantage, self.clip)
        value_loss = losses.value_loss(outputs.value, batch.value, batch.target, self.value_clip)
        loss, terms = total_loss(self, outputs, policy_loss, value_loss)
        return loss, terms | {
            "approx_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": (jnp.abs(jnp.expm1(log_ratio)) > self.clip).astype(jnp.float32),
        }
