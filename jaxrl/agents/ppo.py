"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import dataclasses
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jaxrl.agents import declarations
from jaxrl.agents.behavior import NetworkBehavior
from jaxrl.agents.epochs import SEVERAL_STEPS, Epochs
from jaxrl.agents.normalizer import Normalizer
from jaxrl.agents.on_policy import Advantages, Samples, State, total_loss
from jaxrl.agents.optimizer import Optimizer
from jaxrl.agents.params import Params
from jaxrl.errors import UsageError
from jaxrl.networks.settings import NetworkSettings
from jaxrl.ops import losses, schedules
from jaxrl.settings import pytree, setting
from jaxrl.types import Job, Metrics, PyTree, Rollout


@pytree
@dataclass(frozen=True)
class PPO:
    """Several epochs of clipped policy steps on each rollout."""

    title = "PPO"
    takes = declarations.ANYTHING
    job: Job
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    advantages: Advantages
    epochs: Epochs
    rollout_length: int = declarations.rollout_length(128)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    clip: float = setting(
        0.2, "how far the probability ratio may move from 1", above=0, needs=SEVERAL_STEPS
    )
    clip_schedule: str = schedules.of("clip", SEVERAL_STEPS)
    entropy_coef: float = declarations.entropy_coef()
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    value_coef: float = declarations.value_coef()
    value_coef_schedule: str = schedules.of("value_coef")
    value_clip: float | None = setting(
        None, "how far a value may move per update", above=0, needs=SEVERAL_STEPS
    )
    value_clip_schedule: str = schedules.of("value_clip", SEVERAL_STEPS)

    @property
    def behavior(self) -> NetworkBehavior:
        return NetworkBehavior.of(self.network, self.job)

    def checked(self) -> "PPO":
        shape = self.job.num_envs, self.rollout_length
        steps = self.epochs.epochs * self.epochs.sizes.count(*shape)
        if steps == 1 and self.optimizer.lr_schedule == "adaptive":
            raise UsageError(
                f"lr_schedule = 'adaptive' needs {SEVERAL_STEPS.description} to measure a KL "
                "divergence. Raise epochs or minibatches, or use lr_schedule = 'constant'."
            )
        agent = dataclasses.replace(self, network=self.network.checked(self.job))
        agent.behavior.network.check()
        sizes = self.epochs.sizes.checked(*shape, agent.behavior.network.remembers)
        return dataclasses.replace(agent, epochs=dataclasses.replace(self.epochs, sizes=sizes))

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
        (weights, optimizer, _), metrics = self.epochs.minimize(
            lambda weights, *batch: self._loss(state.params.with_weights(weights), *batch),
            estimate.rows,
            self.behavior.network.trained(state.params.weights),
            self.optimizer,
            state.optimizer,
            key,
        )
        metrics["explained_variance"] = estimate.explained_variance
        metrics["lr"] = self.optimizer.rate(optimizer)
        return estimate.state(state.params.with_weights(weights), optimizer), metrics

    def _loss(self, params: Params, carry: PyTree, batch: Samples) -> tuple[Array, Metrics]:
        outputs = batch.outputs(self.behavior.network.for_loss(), params, carry)
        log_ratio = batch.log_ratio(outputs)
        policy_loss = losses.clipped_surrogate(log_ratio, batch.advantage, self.clip)
        value_loss = losses.value_loss(outputs.value, batch.value, batch.target, self.value_clip)
        loss, terms = total_loss(self, outputs, policy_loss, value_loss)
        return loss, terms | {
            "approx_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": (jnp.abs(jnp.expm1(log_ratio)) > self.clip).astype(jnp.float32),
        }
