"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents.epochs import SEVERAL_STEPS, Epochs
from jaxrl.agents.normalizer import Normalizer
from jaxrl.agents.optimizer import Optimizer, OptimizerState
from jaxrl.agents.params import Params
from jaxrl.errors import UsageError
from jaxrl.networks.actor_critic import Features, Outputs
from jaxrl.networks.network import Network
from jaxrl.networks.settings import NetworkSettings
from jaxrl.ops import losses, returns, schedules
from jaxrl.ops.distributions import Distribution
from jaxrl.settings import pytree, setting
from jaxrl.types import Job, Metrics, PyTree, Rollout, TimeStep

_LOG_RATIO_LIMIT = 20.0  # a narrow Gaussian's ratio would overflow


class State(NamedTuple):
    params: Params
    optimizer: OptimizerState
    running_return: Array  # [N], for the reward normaliser


class Extras(NamedTuple):
    log_prob: Array
    value: Array | None  # in scaled rewards; None where `learn` works it out
    carry: PyTree  # after the action
    features: Features | None  # those of a frozen encoder


class Samples(NamedTuple):
    seen: PyTree  # observations, or a frozen encoder's features
    first: Array
    action: PyTree
    log_prob: Array
    value: Array  # this and `target` are in the units of the critic's output
    target: Array
    advantage: Array


@pytree
@dataclass(frozen=True)
class PPO:
    """Several epochs of clipped policy steps on each rollout."""

    title = "PPO"
    job: Job
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    epochs: Epochs
    rollout_length: int = setting(128, "steps of each env per iteration", least=1)
    gamma: float = setting(0.99, "discount", least=0, most=1)
    gamma_schedule: str = schedules.of("gamma")
    gae_lambda: float = setting(0.95, "GAE's lambda: 0 is one-step, 1 Monte Carlo", least=0, most=1)
    gae_lambda_schedule: str = schedules.of("gae_lambda")
    clip: float = setting(
        0.2, "how far the probability ratio may move from 1", above=0, needs=SEVERAL_STEPS
    )
    clip_schedule: str = schedules.of("clip", SEVERAL_STEPS)
    entropy_coef: float = setting(0.01, "weight of the entropy bonus", least=0)
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    value_coef: float = setting(0.5, "weight of the squared value error", least=0)
    value_coef_schedule: str = schedules.of("value_coef")
    value_clip: float | None = setting(
        None, "how far a value may move per update", above=0, needs=SEVERAL_STEPS
    )
    value_clip_schedule: str = schedules.of("value_clip", SEVERAL_STEPS)

    def checked(self) -> "PPO":
        steps = self.epochs.epochs * self.epochs.count(self.job.num_envs, self.rollout_length)
        if steps == 1 and self.optimizer.lr_schedule == "adaptive":
            raise UsageError(
                f"lr_schedule = 'adaptive' needs {SEVERAL_STEPS.description} to measure a KL "
                "divergence. Raise epochs or minibatches, or use lr_schedule = 'constant'."
            )
        agent = dataclasses.replace(self, network=self.network.checked(self.job))
        agent._network.check()
        epochs = dataclasses.replace(self.epochs, sequence_length=None)
        if agent._network.remembers:
            epochs = self.epochs.in_sequences(self.job.num_envs, self.rollout_length)
        return dataclasses.replace(agent, epochs=epochs)

    def init(self, key: Array) -> State:
        network = self._network
        params = Params.of(
            network.init(key), self.normalizer.init(self.job.spec, network.takes_raw)
        )
        optimizer = self.optimizer.init(network.trained(params.weights))
        return State(params, optimizer, jnp.zeros(self.job.num_envs, "float32"))

    def acting(self, state: State, iteration: Array) -> Params:
        return state.params

    def adopt(self, state: State, params: Params) -> State:
        return state._replace(params=params)

    def pretrained(self, params: Params) -> Params:
        return Params.of(self._network.with_pretrained(params.variables), params.statistics)

    def initial_carry(self) -> PyTree:
        return self._network.initial_carry()

    def act(
        self, params: Params, key: Array, carry: PyTree, step: TimeStep, *, greedy: bool = False
    ) -> tuple[PyTree, PyTree, Extras]:
        network = self._network
        carry, features, (policy, value) = self._one(params, carry, step)
        action = policy.mode() if greedy else policy.sample(key)
        extras = Extras(
            policy.log_prob(action),
            None if network.values_later else params.statistics.from_output(value),
            carry,
            features if network.frozen else None,
        )
        action, extras = jax.tree.map(lambda x: x[0], (action, extras))
        return action, extras.carry, extras

    def value(self, params: Params, carry: PyTree, step: TimeStep) -> Array:
        output = self._one(params, carry, step)[2].value[0]
        return params.statistics.from_output(output) * params.statistics.reward_scale()

    def distribution(self, params: Params, carry: PyTree, step: TimeStep) -> Distribution:
        return self._one(params, carry, step)[2].policy

    def learn(
        self, state: State, key: Array, rollout: Rollout, iteration: Array
    ) -> tuple[State, Metrics]:
        obs, old = rollout.steps.obs, state.params.statistics
        moves = returns.transitions(rollout.steps, self.gamma)
        running = jnp.where(rollout.steps.first[0], 0.0, state.running_return)
        statistics, running = old.see_rewards(moves, running)
        moves = moves._replace(reward=moves.reward / statistics.reward_scale())

        values = self._values(state.params, rollout)
        advantage = returns.gae(moves, values, self.gae_lambda)
        target = values[:-1] + advantage
        statistics = statistics.see_targets(target, moves.valid)

        rows = (
            rollout.action,
            rollout.extras.log_prob,
            old.to_output(values[:-1]),
            statistics.to_output(target),
            self.normalizer.advantages(advantage, moves.valid),
        )
        seen = rollout.extras.features or obs
        (weights, optimizer, _), metrics = self.epochs.minimize(
            lambda weights, *batch: self._loss(state.params.with_weights(weights), *batch),
            jax.tree.map(lambda a, b: jnp.r_[a[None], b[:-1]], rollout.carry, rollout.extras.carry),
            Samples(seen, rollout.steps.first, *returns.blank_fillers(rows, moves.valid)),
            moves.valid,
            weights=self._network.trained(state.params.weights),
            optimizer=self.optimizer,
            optimizer_state=state.optimizer,
            key=key,
            batch_limit=self._network.batch_limit,
        )

        # Only now, so that the epochs saw observations as acting did and the first ratio was 1.
        statistics = statistics.see_observations(self.job.spec.observation, obs, moves.valid)
        metrics["explained_variance"] = losses.explained_variance(target, advantage, moves.valid)
        metrics["lr"] = self.optimizer.rate(optimizer)
        params = state.params.with_weights(weights)._replace(statistics=statistics)
        return State(params, optimizer, running), metrics

    def _values(self, params: Params, rollout: Rollout) -> Array:
        """Those of all T + 1 rows, in scaled rewards."""

        def of(carry: PyTree, step: TimeStep) -> Array:
            return params.statistics.from_output(self._step(params, carry, step)[2].value)

        if rollout.extras.value is None:
            return jax.vmap(of)((), rollout.steps)
        last = jax.tree.map(lambda x: x[-1], (rollout.extras.carry, rollout.steps))
        return jnp.concatenate([rollout.extras.value, of(*last)[None]])

    def _loss(self, params: Params, carry: PyTree, batch: Samples) -> tuple[Array, Metrics]:
        network = self._network.for_loss()
        features = batch.seen if network.frozen else params.encode(network, batch.seen)
        first = batch.first.reshape(-1, self.epochs.sequence_length or 1)
        _, (policy, value) = network.apply(params.variables, carry, features, first)
        log_ratio = jnp.minimum(policy.log_prob(batch.action) - batch.log_prob, _LOG_RATIO_LIMIT)
        policy_loss = losses.clipped_surrogate(log_ratio, batch.advantage, self.clip)
        value_loss = losses.value_loss(value, batch.value, batch.target, self.value_clip)
        entropy = policy.entropy()
        return policy_loss + self.value_coef * value_loss - self.entropy_coef * entropy, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": losses.approximate_kl(log_ratio),
            "clip_fraction": (jnp.abs(jnp.expm1(log_ratio)) > self.clip).astype(jnp.float32),
        }

    def _step(self, params: Params, carry: PyTree, step: TimeStep) -> tuple[Any, Features, Outputs]:
        """The network on one row of each of a batch of envs."""
        features = params.encode(self._network, step.obs)
        carry, outputs = self._network.apply(params.variables, carry, features, step.first[:, None])
        return carry, features, outputs

    def _one(self, params: Params, carry: PyTree, step: TimeStep) -> tuple[Any, Features, Outputs]:
        return self._step(params, *jax.tree.map(lambda x: jnp.asarray(x)[None], (carry, step)))

    @property
    def _network(self) -> Network:
        return Network(self.network, self.job.spec, self.job.platform)
