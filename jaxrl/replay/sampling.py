"""A buffer of transitions: n-step, drawn uniformly or by priority, and with goals in hindsight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import PyTree, Scalar
from jaxrl.ops import returns
from jaxrl.ops.returns import Transitions
from jaxrl.replay.circular import Indices
from jaxrl.replay.hindsight import Hindsight
from jaxrl.replay.priorities import Priorities
from jaxrl.replay.replay_state import ReplayState
from jaxrl.replay.storage import Contents, Storage
from jaxrl.spaces.env_spec import DESIRED


class Batch(NamedTuple):
    """`reward + discount * V(later)` estimates the value of `action` in `obs`."""

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    later: PyTree
    weight: Array  # of each in a mean; 0 for a draw that found no transition
    indices: Indices

    def mean(self, x: Array) -> Array:
        """Over the transitions that were found, without importance weights."""
        found = self.weight > 0
        return jnp.where(found, x, 0.0).sum() / jnp.maximum(found.sum(dtype=jnp.float32), 1)


@pytree
@dataclass(frozen=True)
class Buffer:
    """Pure functions of `Contents`."""

    title = "Replayed transitions"
    storage: Storage
    priorities: Priorities
    hindsight: Hindsight
    batch_size: int = setting(64, "transitions per gradient step", ge=1, le=2**20)
    n_step: int = setting(1, "rewards that a target adds up before it bootstraps", ge=1, le=64)

    def init(self, context: AlgorithmContext) -> ReplayState:
        priority_state = (
            self.priorities.init(self.storage.ring(context))
            if self.priorities.prioritized
            else None
        )
        return self.storage.init(context, priority_state=priority_state)

    def add(self, context: AlgorithmContext, contents: Contents, rollout: Rollout) -> Contents:
        ring, priority_state = self.storage.ring(context), contents.priority_state
        stored = ring.add(contents.buffer, rollout)
        if priority_state:
            priority_state = self.priorities.add(
                ring, stored, priority_state, len(rollout.steps.reward) - 1
            )
        return contents._replace(buffer=stored, priority_state=priority_state)

    def sample(
        self,
        context: AlgorithmContext,
        contents: Contents,
        key: Array,
        gamma: Scalar,
        scaled: Callable[[Transitions], Transitions] = lambda transitions: transitions,
    ) -> Batch:
        """`scaled` changes each step's reward, before those of n steps are added up."""
        ring, stored = self.storage.ring(context), contents.buffer
        key, goal_key = jax.random.split(key)
        if contents.priority_state:
            indices, weight = self.priorities.draw(
                ring, contents.priority_state, key, self.batch_size
            )
        else:
            indices, weight = ring.draw_usable(stored, key, self.batch_size)
        steps, goals = ring.signals(stored, indices.spans(jnp.arange(self.n_step + 1))), None
        if self.hindsight.hindsight:
            goals, steps = self.hindsight.relabel(context, ring, stored, indices, steps, goal_key)
        reward, discount, rows = returns.n_step(scaled(returns.transitions(steps, gamma)))
        obs, later = (ring.observations(stored, at) for at in (indices, indices.later(rows)))
        if goals is not None:
            obs, later = obs | {DESIRED: goals}, later | {DESIRED: goals}
            # A host env that has failed for good has no rewards to give, and ends the run.
            weight, reward = (
                weight * ~jnp.isposinf(reward),
                jnp.where(jnp.isposinf(reward), 0, reward),
            )
        weight = weight / jnp.maximum((weight > 0).sum(dtype=jnp.float32), 1)
        return Batch(obs, ring.actions(stored, indices), reward, discount, later, weight, indices)

    def set_priorities(
        self, context: AlgorithmContext, priority_state: PyTree, batch: Batch, errors: Array
    ) -> PyTree:
        ring = self.storage.ring(context)
        return priority_state and self.priorities.update(
            ring, priority_state, batch.indices, errors
        )
