"""Behaviour cloning (Pomerleau 1991): the policy under which the expert's actions are likeliest."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.imitation.expert import Expert, draw, require_episodes
from jaxrl.config import conditions, schedules
from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Mean, Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks.network import Network
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops import minibatches

_VALIDATED_ROWS = 4096
_MARGIN = 1e-2  # an expert's action at a bound would be infinitely far out before tanh


class State(NamedTuple):
    params: Params
    optimizer: OptimizerState
    split: Array  # the data of the key that picks the validation episodes


@pytree
@dataclass(frozen=True)
class BC:
    """Gradient steps on the expert's rows. The rollouts between them only score the policy."""

    title = "Behaviour cloning"
    takes = declarations.PLAIN_ACTIONS
    has_critic = False
    context: AlgorithmContext
    network: NetworkSettings
    optimizer: Optimizer
    expert: Expert
    rollout_length: int = declarations.rollout_length(128)
    normalize_obs: bool = declarations.normalize_obs()
    entropy_coef: float = declarations.entropy_coef(0.0)
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    gradient_steps: int = setting(100, "gradient steps per iteration", ge=1, le=2**16)
    batch_size: int = setting(256, "the expert's steps per gradient step", ge=1, le=2**20)
    sequence_length: int = setting(
        32, "steps through which a memory's gradient flows", ge=1, needs=conditions.MEMORY
    )
    validation_share: float = setting(
        0.1,
        "the share of episodes that are only scored: above 0, at least one, and never all",
        ge=0,
        le=1,
    )
    least_std: float = setting(
        0.1,
        "the floor of the deviation of continuous actions, so that the policy can still explore",
        gt=0,
        needs=conditions.CONTINUOUS,
    )

    @property
    def actor(self) -> Actor:
        return Actor.of(self.network, self.context)

    def validate(self) -> "BC":
        self.optimizer.refuse_adaptive()
        agent = dataclasses.replace(self, network=self.network.validate(self.context))
        agent.actor.network.check()
        if agent.actor.network.is_recurrent:
            require_episodes(self.context.expert, "a network with a memory")
        if self.batch_size % agent._span:
            raise UsageError(
                f"batch_size = {self.batch_size} must be a multiple of sequence_length = "
                f"{self.sequence_length}."
            )
        return agent

    def init(self, key: Array) -> State:
        key, split = jax.random.split(key)
        params, expert = self.actor.init(key, Normalizer(self.normalize_obs)), self.context.expert
        if expert.obs is not None:
            rows = jax.tree.map(lambda x: x[:, None], (expert.obs, self._split(split)[0]))
            seen = params.statistics.update_obs_stats(self.context.spec.observation, *rows)
            params = params._replace(statistics=seen)
        optimizer = self.optimizer.init(self.actor.network.by_owner(params.weights)[0])
        return State(params, optimizer, jax.random.key_data(split))

    def policy_params(self, state: State) -> Params:
        return state.params

    def load_params(self, state: State, params: Params) -> State:
        return state._replace(params=params)

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        split, network = jax.random.wrap_key_data(state.split), self.actor.network
        training, held_out = self._split(split)
        carries = self._carries(state.params)

        def descend(now: tuple[PyTree, OptimizerState], chosen: Array) -> tuple[PyTree, Metrics]:
            def loss(weights: PyTree, *piece: Array) -> tuple[Array, Metrics]:
                return self._loss(state.params.with_weights(weights), carries, training, *piece)

            grads, metrics = self._mean(
                functools.partial(jax.grad(loss, has_aux=True), now[0]), training, chosen
            )
            weights, optimizer = self.optimizer.step(*now, grads)
            return (self._floored(weights), optimizer), metrics

        start = network.by_owner(state.params.weights)[0], state.optimizer
        batches = self._draw(key, training, self.gradient_steps, self.batch_size)
        (weights, optimizer), metrics = jax.lax.scan(descend, start, batches)
        params = state.params.with_weights(weights)

        scored = functools.partial(self._loss, params, carries, held_out)
        validation = self._mean(
            scored, held_out, self._draw(split, held_out, 1, _VALIDATED_ROWS)[0]
        )
        return State(params, optimizer, state.split), {
            **jax.tree.map(jnp.mean, metrics),
            "validation_loss": Mean(validation[1]["policy_loss"], held_out.any().astype("float32")),
            "lr": self.optimizer.rate(optimizer),
        }

    def _loss(
        self, params: Params, carries: PyTree, counted: Array, chosen: Array
    ) -> tuple[Array, Metrics]:
        """Sums over the `counted` rows of the `chosen` sequences."""
        rows, counts = self._rows(chosen, counted)
        carry = jax.tree.map(lambda x: x[chosen], carries)
        policy = self._apply(self.actor.network.for_loss(), params, carry, rows)[1].policy
        action = jax.tree.map(lambda x: x[rows.ravel()], self.context.expert.action)
        surprise = -policy.log_prob(spaces.from_env(self.context.spec.action, action, _MARGIN))
        surprise, entropy = (
            jnp.where(counts.ravel(), x, 0).sum() for x in (surprise, policy.entropy())
        )
        return surprise - self.entropy_coef * entropy, {"policy_loss": surprise, "entropy": entropy}

    def _mean(self, function: PyTree, counted: Array, chosen: Array) -> PyTree:
        """That of a `function` that sums over the `counted` rows of sequences."""
        limit, total = self.actor.network.batch_limit, self._rows(chosen, counted)[1].sum()
        most = limit and max(1, limit // self._span)
        sums = minibatches.sum_in_microbatches(lambda piece: function(piece[0]), chosen[None], most)
        return jax.tree.map(lambda x: x / jnp.maximum(total, 1), sums)

    def _split(self, key: Array) -> tuple[Array, Array]:
        """Which rows are trained on, and which are held out."""
        first, valid = self.context.expert.first, ~self.context.expert.last
        episode, episodes = jnp.cumsum(first) - 1, first.sum()
        held = jnp.clip(jnp.round(self.validation_share * episodes), self.validation_share > 0)
        # They are neighbours, from a random one on.
        place = (episode + jax.random.randint(key, (), 0, episodes)) % episodes
        held_out = place < jnp.minimum(held, episodes - 1)
        return valid & ~held_out, valid & held_out

    def _draw(self, key: Array, counted: Array, batches: int, rows: int) -> Array:
        allowed = self._rows(self._sequences, counted)[1].any(1)
        return draw(key, allowed, (batches, -(-rows // self._span)))

    def _rows(self, chosen: Array, counted: Array) -> tuple[Array, Array]:
        """The rows of sequences, `[B, L]`, and which count. The stream's last row never does."""
        rows = chosen[:, None] * self._span + jnp.arange(self._span)[None]
        rows = jnp.minimum(rows, len(counted) - 1)
        return rows, counted[rows]

    def _carries(self, params: Params) -> PyTree:
        """The one before each sequence, after a pass over all the expert's rows."""

        def through(carry: PyTree, rows: Array) -> tuple[PyTree, PyTree]:
            after = self._apply(self.actor.network, params, carry, rows[None])[0]
            return after, jax.tree.map(lambda x: x[0], carry)

        start = jax.tree.map(lambda x: x[None], self.actor.initial_carry())
        rows = self._rows(self._sequences, self.context.expert.first)[0]
        return jax.lax.scan(through, start, rows)[1] if self.actor.network.is_recurrent else ()

    def _apply(self, network: Network, params: Params, carry: PyTree, rows: Array) -> PyTree:
        obs = jax.tree.map(lambda x: x[rows.ravel()], self.context.expert.obs)
        first = self.context.expert.first[rows]
        return network.apply(params.variables, carry, params.encode(network, obs), first)

    def _floored(self, weights: PyTree) -> PyTree:
        if "policy" not in weights:
            return weights
        own = {n: x for n, x in weights["policy"].items() if n.startswith("log_std")}
        own = jax.tree.map(lambda x: jnp.maximum(x, jnp.log(self.least_std)), own)
        return weights | {"policy": weights["policy"] | own}

    @property
    def _span(self) -> int:
        return self.sequence_length if self.actor.network.is_recurrent else 1

    @property
    def _sequences(self) -> Array:
        return jnp.arange(-(-len(self.context.expert.first) // self._span))
