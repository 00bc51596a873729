"""The base class of off-policy algorithms, which learn from a replay buffer of transitions."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations, loss_terms, observed_range
from jaxrl.algorithms.common.held_noise import HeldNoise
from jaxrl.algorithms.common.network_algorithm import NetworkAlgorithm
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import PeriodicTarget, TargetUpdate
from jaxrl.algorithms.common.updates import repeat, updates_due
from jaxrl.core import contract
from jaxrl.core.algorithm import DISCRETE_ACTIONS, Explorer
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree, Scalar
from jaxrl.errors import UsageError
from jaxrl.networks import Outputs, QNetwork, kernels
from jaxrl.networks.features import Features, batch_size
from jaxrl.replay.replay_state import ReplayState
from jaxrl.replay.sampling import Replay, ReplayBatch
from jaxrl.spaces.env_spec import EnvSpec


class OffPolicyState(NamedTuple):
    """The state of an `OffPolicyAlgorithm`, which its `update` takes and returns.

    Attributes:
        params: The network's parameters.
        learner: What else the algorithm learns, such as a `LearnerState`.
        running_return: Each env's discounted return so far, `[N]`, for the reward normaliser.
        replay_state: The replay buffer.
        observed_range: The range of the observations so far, if they are normalised.
    """

    params: Params
    learner: PyTree
    running_return: Array
    replay_state: ReplayState
    observed_range: PyTree = None

    def update_statistics(
        self, spec: EnvSpec, rollout: Rollout, gamma: Scalar, buffer_size: int = 0
    ) -> "OffPolicyState":
        """Returns this state with normaliser statistics that count the rollout."""
        statistics, running = self.params.statistics.update_reward_stats(
            spec, rollout.steps, gamma, self.running_return, buffer_size
        )
        statistics = statistics.update_obs_stats(spec.observation, rollout.steps.obs, rollout.valid)
        params = self.params._replace(statistics=statistics)
        return self._replace(params=params, running_return=running)

    def with_contents(self, **changes: PyTree) -> "OffPolicyState":
        """Returns this state with some fields of `replay_state.contents` replaced."""
        contents = self.replay_state.contents._replace(**changes)
        return self._replace(replay_state=dataclasses.replace(self.replay_state, contents=contents))


class LearnerState(NamedTuple):
    """What `OffPolicyAlgorithm.init_learner` returns by default.

    Attributes:
        target: The target network's weights.
        optimizer: What `Optimizer.init` and `Optimizer.step` return.
        clock: Any counter of the rule by which the target follows.
    """

    target: PyTree
    optimizer: OptimizerState
    clock: Array | None


class OffPolicyAlgorithm(NetworkAlgorithm):
    """An algorithm that stores each rollout in a replay buffer, and learns from samples of that.

    A subclass implements `loss`, and gets a target network, n-step returns, prioritised replay and
    hindsight replay. Declare `target: SoftTarget` for a target that follows by averaging. For more
    than one loss or optimiser, override `init_learner` and `gradient_step`, as SAC does. Its
    `update` is `store_rollout` and then `take_gradient_steps`, on an `OffPolicyState`.

    Attributes:
        optimizer: The `Optimizer`, with `lr` and the other settings of a gradient step.
        normalizer: The `Normalizer`, which `init_params` takes. Its statistics are in the `Params`.
        replay: The buffer's settings, such as `replay.batch_size` and `replay.train_freq`.
        target: The rule by which the target network follows.
    """

    supported_actions = DISCRETE_ACTIONS
    model: ClassVar[Any] = QNetwork
    uses_loss_terms = True

    optimizer: Optimizer
    normalizer: Normalizer
    replay: Replay
    held_noise: HeldNoise
    target: TargetUpdate = dataclasses.field(default_factory=PeriodicTarget)
    rollout_length: int = declarations.rollout_length(4)
    gamma: float = declarations.gamma()

    @property
    def explorer(self) -> Explorer:
        return self.held_noise.explorer(self.actor)

    def loss(
        self, params: Params, target_params: Params, batch: ReplayBatch, key: Array
    ) -> tuple[Array, Metrics]:
        """Computes the loss of each of the B transitions of a batch.

        Args:
            params: The parameters that are trained, in training mode. Pass them to `apply`.
            target_params: The target network's parameters, which get no gradient. They draw noise
                of their own.
            batch: The transitions. `batch.reward + batch.discount * V(batch.next_obs)` estimates
                the value of `batch.action` in `batch.obs`.
            key: A PRNG key.

        Returns:
            The loss, `[B]`, and a dict of metrics, each `[B]`. jaxrl applies the importance
            weights, and logs the mean loss as "value_loss". Prioritised replay uses the metric
            "td_error", which is not logged, or else the loss.
        """
        raise UsageError(
            f"{type(self).__name__} must implement loss(self, params, target_params, batch, key)."
        )

    def apply(self, params: Params, obs: PyTree, action: PyTree = None) -> Outputs:
        """Runs the network on raw observations, `[B, ...]`, and on any actions that it values."""
        return self.apply_to_features(params, params.encode(self.net, obs), action)

    def apply_to_features(
        self, params: Params, features: Features, action: PyTree = None
    ) -> Outputs:
        """Runs the model on the result of `params.encode(self.net, obs)`."""
        first = jnp.ones((batch_size(features), 1), bool)
        return self.net.apply(params.variables, (), features, first, action)[1]

    def init_learner(self, params: Params) -> PyTree:
        """Returns the first state of what is learnt beside `params`, with a field `target`."""
        weights = self.net.trained(params.weights)
        optimizer_state = self.optimizer.init(weights, small_batches=True)
        return LearnerState(
            self.target_weights(params), optimizer_state, self.target.initial_clock()
        )

    def target_weights(self, params: Params) -> PyTree:
        """Returns the weights of which the target network has its own copy."""
        return self.net.trained(params.weights)

    def gradient_step(
        self, params: Params, learner: PyTree, key: Array, batch: ReplayBatch
    ) -> tuple[Params, PyTree, Array, Metrics]:
        """Takes one gradient step, and updates the target network.

        Returns:
            The new parameters, the new `learner`, each transition's error for prioritised replay,
            `[B]`, and a dict of scalar metrics.
        """
        target_params = params.with_weights(learner.target).with_new_noise(1)

        def total_loss(weights: PyTree) -> tuple[Array, tuple[Array, Metrics]]:
            current = params.with_weights(weights)
            result = self.loss(current, target_params, batch, key)
            loss, per_sample = contract.per_sample(self, "loss", result, len(batch.reward))
            errors = per_sample.pop("td_error", loss)
            metrics = {name: batch.mean(x) for name, x in per_sample.items()}
            value_loss = (batch.weight * loss).sum()
            total, metrics = self.add_loss_terms(current, batch, value_loss, metrics)
            return total, (errors, {"value_loss": value_loss} | metrics)

        weights = self.net.trained(params.weights)
        grads, (errors, metrics) = jax.grad(total_loss, has_aux=True)(weights)
        weights, optimizer_state = self.optimizer.step(weights, learner.optimizer, grads)
        params = params.with_weights(weights)
        target, clock = self.target(
            learner.target, self.target_weights(params), learner.clock, self.replay
        )
        return params, LearnerState(target, optimizer_state, clock), errors, metrics

    def add_loss_terms(
        self, params: Params, batch: ReplayBatch, loss: Array, metrics: Metrics
    ) -> tuple[Array, Metrics]:
        """Returns a batch's scalar loss and metrics, with the means of the `loss_terms` added."""

        def apply(obs: PyTree, action: PyTree = batch.action) -> Outputs:
            return self.apply(params, obs, action)

        for term in self.loss_terms:
            outputs = apply(batch.obs)
            losses, logged = loss_terms.added(
                [term], params, outputs, batch, apply, jnp.zeros(()), {}
            )
            loss = loss + batch.mean(losses)
            metrics = contract.merged_metrics(term, metrics, jax.tree.map(batch.mean, logged))
        return loss, metrics

    def default_shared_trunk(self) -> bool | None:
        return not self.context.spec.critic_keys

    def validate(self) -> Self:
        self.target.validate(self.replay)
        algorithm = super().validate()
        if algorithm.net.is_recurrent:
            raise UsageError(
                "a recurrent network needs sequences, and this algorithm replays single "
                "transitions. Use frame_stack in place of core, or one of: ppo, a2c, trpo, acer, "
                "pqn."
            )
        rescales = self.normalizer.normalize_reward or self.normalizer.center_rewards
        rescales |= bool(self.network_settings.value_bins)
        self.replay.validate(self.context, self.rollout_length, rescales)
        return algorithm

    def init(self, key: Array) -> OffPolicyState:
        params = self.init_params(key, self.normalizer)
        running_return = jnp.zeros(self.context.num_envs, jnp.float32)
        replay_state = self.replay.init(self.context)
        state = OffPolicyState(params, self.init_learner(params), running_return, replay_state)
        spec = self.context.spec
        # Hindsight computes rewards from the last observations, so it needs them as they are.
        is_confined = self.normalizer.normalize_obs and not self.replay.hindsight.hindsight
        if is_confined and spec.scaling_version > 1:
            state = state._replace(observed_range=observed_range.init(spec.observation))
        return state

    def load_params(self, state: OffPolicyState, params: Params) -> OffPolicyState:
        state = super().load_params(state, params)
        learner = state.learner._replace(target=self.target_weights(state.params))
        return state._replace(learner=learner)

    def update(
        self, state: OffPolicyState, key: Array, rollout: Rollout
    ) -> tuple[OffPolicyState, Metrics]:
        return self.take_gradient_steps(self.store_rollout(state, rollout), key)

    def store_rollout(self, state: OffPolicyState, rollout: Rollout) -> OffPolicyState:
        """Adds a rollout to the buffer, the normaliser's statistics and the loss terms' states."""
        spec = self.context.spec
        state = state._replace(params=self.with_exploration_phase(state.params))
        state = state.update_statistics(spec, rollout, self.gamma, self.replay.storage.buffer_size)
        statistics = state.params.statistics
        for obs in self.replay.hindsight.other_observations(rollout):
            statistics = statistics.update_obs_stats(spec.observation, obs, rollout.valid)
        params = state.params._replace(statistics=statistics)
        params = loss_terms.update_states(self.loss_terms, params, rollout)
        if state.observed_range:
            ranges, rollout = observed_range.confine(
                state.observed_range, spec.observation, rollout
            )
            state = state._replace(observed_range=ranges)
        contents = self.replay.add(self.context, state.replay_state.contents, rollout)
        return state._replace(params=params).with_contents(**contents._asdict())

    def sample_batch(self, state: OffPolicyState, key: Array) -> ReplayBatch:
        """Samples `batch_size` transitions, whose rewards are scaled as the normaliser says."""
        contents = state.replay_state.contents
        scaled = state.params.statistics.scaled
        batch = self.replay.sample(self.context, contents, key, self.gamma, scaled)
        return loss_terms.with_keys(self.loss_terms, key, batch, batch.reward.shape)

    def take_gradient_steps(
        self, state: OffPolicyState, key: Array
    ) -> tuple[OffPolicyState, Metrics]:
        """Calls `gradient_step` as often as `train_freq` and `learning_starts` make it due."""
        replay = self.replay
        contents = state.replay_state.contents

        def step(number: Array, carry: PyTree) -> tuple[PyTree, Metrics]:
            params, learner, priorities = carry
            sample_key, step_key = jax.random.split(jax.random.fold_in(key, number))
            batch = self.sample_batch(state.with_contents(priority_state=priorities), sample_key)
            params = params.with_noise(self.net, step_key)
            params, learner, errors, metrics = self.gradient_step(params, learner, step_key, batch)
            priorities = replay.set_priorities(self.context, priorities, batch, errors)
            return (params.without_noise(), learner, priorities), metrics

        rounds, pending_steps = updates_due(contents.pending_steps, 0, replay.train_freq)
        usual_rounds = max(1, self.context.num_envs * self.rollout_length // replay.train_freq)
        with kernels.rounding_results():
            (params, learner, priorities), metrics = repeat(
                rounds * replay.gradient_steps,
                usual_rounds * replay.gradient_steps,
                step,
                (state.params, state.learner, contents.priority_state),
            )
        state = state.with_contents(priority_state=priorities, pending_steps=pending_steps)
        metrics |= self.exploration() | self.learner_metrics(learner)
        return state._replace(params=params, learner=learner), metrics

    def learner_metrics(self, learner: PyTree) -> Metrics:
        """Returns what is logged of the learner after each update. By default that is the rate."""
        return self.optimizer.metrics(learner.optimizer)
