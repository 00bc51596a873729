"""Behaviour cloning (Pomerleau 1991): the policy under which the expert's actions are likeliest."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.network_algorithm import NetworkAlgorithm
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.imitation import likelihood
from jaxrl.config.fields import RECURRENT, setting
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Mean, Metrics, PyTree
from jaxrl.data.demonstrations import Expert, require_episodes
from jaxrl.errors import UsageError
from jaxrl.networks import Outputs, kernels
from jaxrl.ops import minibatches
from jaxrl.spaces import ceil_div

_VALIDATION_SAMPLES = 4096


class BCState(NamedTuple):
    """The training state. `split` is the data of the key that picks the validation episodes."""

    params: Params
    optimizer: OptimizerState
    split: Array


class BC(NetworkAlgorithm):
    """Takes gradient steps on the expert's timesteps. Its rollouts only measure the policy.

    The demonstrations are cut into sequences, which have one step unless the network is recurrent.
    """

    title = "Behaviour cloning"
    preset = "bc"
    has_critic = False
    uses_rewards = False

    optimizer: Optimizer
    expert: Expert
    rollout_length: int = declarations.rollout_length(128)
    normalize_obs: bool = declarations.normalize_obs()
    entropy_coef: float = declarations.entropy_coef(0.0)
    gradient_steps: int = setting(100, "gradient steps per iteration", ge=1, le=2**16)
    batch_size: int = setting(
        256, "the expert's steps per gradient step", ge=1, le=2**20, affects_memory=True
    )
    sequence_length: int = setting(
        32,
        "steps through which a recurrent network's gradient flows",
        ge=1,
        condition=RECURRENT,
    )
    validation_share: float = setting(
        0.1,
        "the share of episodes that are held out: above 0, at least one, and never all",
        ge=0,
        le=1,
    )
    least_std: float = likelihood.least_std()

    def validate(self) -> Self:
        algorithm = super().validate()
        if algorithm.net.is_recurrent:
            require_episodes(self.context.data, "a recurrent network")
        if self.batch_size % algorithm._length:
            raise UsageError(
                f"batch_size = {self.batch_size} must be a multiple of sequence_length = "
                f"{self.sequence_length}."
            )
        return algorithm

    def init(self, key: Array) -> BCState:
        key, split_key = jax.random.split(key)
        params = self.init_params(key, Normalizer(normalize_obs=self.normalize_obs))
        if self.context.data is not None:
            training, _ = self._split(split_key)
            obs, valid = jax.tree.map(lambda x: x[:, None], (self.context.data.obs, training))
            space = self.context.spec.observation
            params = params._replace(
                statistics=params.statistics.update_obs_stats(space, obs, valid)
            )
        optimizer_state = self.optimizer.init(self.net.policy_weights(params.weights))
        return BCState(params, optimizer_state, jax.random.key_data(split_key))

    def update(self, state: BCState, key: Array, rollout: Rollout) -> tuple[BCState, Metrics]:
        split_key = jax.random.wrap_key_data(state.split)
        training, held_out = self._split(split_key)
        carries = self._carries(state.params)

        noisy = state.params.with_noise(self.net, key)

        def loss(weights: PyTree, number: Array, sequences: Array) -> tuple[Array, Metrics]:
            current = noisy.with_weights(weights).with_new_noise(number)
            return self._loss(current, carries, training, sequences)

        def step(carry: tuple[PyTree, OptimizerState], batch: PyTree) -> tuple[PyTree, Metrics]:
            (weights, optimizer_state), (number, sequences) = carry, batch
            gradient = functools.partial(jax.grad(loss, has_aux=True), weights, number)
            grads, metrics = self._mean(gradient, training, sequences)
            weights, optimizer_state = self.optimizer.step(weights, optimizer_state, grads)
            return (likelihood.with_least_std(weights, self.least_std), optimizer_state), metrics

        start = (self.net.policy_weights(state.params.weights), state.optimizer)
        batches = self._sample(key, training, self.gradient_steps, self.batch_size)
        numbers = jnp.arange(self.gradient_steps)
        (weights, optimizer_state), metrics = jax.lax.scan(step, start, (numbers, batches))
        params = state.params.with_weights(weights)

        (sequences,) = self._sample(split_key, held_out, 1, _VALIDATION_SAMPLES)
        validation_loss = functools.partial(self._loss, params, carries, held_out)
        _, validation = self._mean(validation_loss, held_out, sequences)
        return BCState(params, optimizer_state, state.split), {
            **jax.tree.map(jnp.mean, metrics),
            **self.optimizer.metrics(optimizer_state),
            "validation_loss": Mean(validation["policy_loss"], held_out.any().astype("float32")),
        }

    def _loss(
        self, params: Params, carries: PyTree, included: Array, sequences: Array
    ) -> tuple[Array, Metrics]:
        """Sums the loss and the metrics over the `included` timesteps of some sequences."""
        indices, counts = self._timesteps(sequences, included)
        carry = jax.tree.map(lambda x: x[sequences], carries)
        _, outputs = self._apply(params, carry, indices)
        action = jax.tree.map(lambda x: x[indices.ravel()], self.context.data.action)
        action = spaces.from_env(self.context.spec.action, action, likelihood.MARGIN)
        policy_loss = jnp.where(counts.ravel(), -outputs.policy.log_prob(action), 0).sum()
        entropy = jnp.where(counts.ravel(), outputs.policy.entropy(), 0).sum()
        loss = policy_loss - self.entropy_coef * entropy
        return loss, {"policy_loss": policy_loss, "entropy": entropy}

    def _mean(
        self, function: Callable[[Array], PyTree], included: Array, sequences: Array
    ) -> PyTree:
        """Returns the mean of a `function` that sums over the `included` timesteps of sequences."""
        _, counts = self._timesteps(sequences, included)
        total = counts.sum()
        limit = self.net.batch_limit
        max_sequences = limit and max(1, limit // self._length)
        sums = minibatches.sum_in_microbatches(
            lambda microbatch: function(microbatch[0]), sequences[None], max_sequences
        )
        return jax.tree.map(lambda x: x / jnp.maximum(total, 1), sums)

    def _split(self, key: Array) -> tuple[Array, Array]:
        """Returns which timesteps are trained on, and which are held out."""
        expert = self.context.data
        episode = jnp.cumsum(expert.first) - 1
        episodes = expert.first.sum()
        count = jnp.clip(jnp.round(self.validation_share * episodes), self.validation_share > 0)
        # The episodes that are held out are neighbours, from a random one on.
        place = (episode + jax.random.randint(key, (), 0, episodes)) % episodes
        held_out = place < jnp.minimum(count, episodes - 1)
        return ~expert.last & ~held_out, ~expert.last & held_out

    def _sample(self, key: Array, included: Array, batches: int, batch_size: int) -> Array:
        """Returns the sequences of each batch, drawn from those with an `included` timestep."""
        _, counts = self._timesteps(self._all_sequences, included)
        return minibatches.sample_indices(
            key, counts.any(1), (batches, ceil_div(batch_size, self._length))
        )

    def _timesteps(self, sequences: Array, included: Array) -> tuple[Array, Array]:
        """Returns the indices of sequences' timesteps, `[B, L]`, and which of them are included.

        The last sequence is filled up with the stream's last timestep, which is never included.
        """
        indices = sequences[:, None] * self._length + jnp.arange(self._length)[None]
        indices = jnp.minimum(indices, len(included) - 1)
        return indices, included[indices]

    def _carries(self, params: Params) -> PyTree:
        """Returns the carry before each sequence, from one pass over all the demonstrations."""
        if not self.net.is_recurrent:
            return ()

        def through(carry: PyTree, indices: Array) -> tuple[PyTree, PyTree]:
            with kernels.plain():
                after, _ = self._apply(params, carry, indices[None])
            return after, jax.tree.map(lambda x: x[0], carry)

        start = jax.tree.map(lambda x: x[None], self.actor.initial_carry())
        indices, _ = self._timesteps(self._all_sequences, self.context.data.first)
        return jax.lax.scan(through, start, indices)[1]

    def _apply(self, params: Params, carry: PyTree, indices: Array) -> tuple[PyTree, Outputs]:
        expert = self.context.data
        features = params.encode(self.net, jax.tree.map(lambda x: x[indices.ravel()], expert.obs))
        return self.net.apply(params.variables, carry, features, expert.first[indices])

    @property
    def _length(self) -> int:
        return self.sequence_length if self.net.is_recurrent else 1

    @property
    def _all_sequences(self) -> Array:
        return jnp.arange(ceil_div(len(self.context.data.first), self._length))
