"""A buffer of transitions: n-step, drawn uniformly or by priority, and with goals in hindsight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.ops import returns
from jaxrl.ops.returns import Transitions
from jaxrl.replay.experience import Experience
from jaxrl.replay.hindsight import Hindsight
from jaxrl.replay.priorities import Priorities
from jaxrl.replay.ring import Places
from jaxrl.replay.storage import Contents, Storage
from jaxrl.settings import pytree, setting
from jaxrl.spec import DESIRED
from jaxrl.types import Job, PyTree, Rollout, Scalar


class Batch(NamedTuple):
    """`reward + discount * V(later)` estimates the value of `action` in `obs`."""

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    later: PyTree
    weight: Array  # of each in a mean; 0 for a draw that found no transition
    places: Places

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
    batch_size: int = setting(64, "transitions per gradient step", least=1, most=2**20)
    n_step: int = setting(1, "rewards that a target adds up before it bootstraps", least=1, most=64)

    def init(self, job: Job) -> Experience:
        ranked = (
            self.priorities.init(self.storage.ring(job)) if self.priorities.prioritized else None
        )
        return self.storage.init(job, ranked=ranked)

    def add(self, job: Job, contents: Contents, rollout: Rollout) -> Contents:
        ring, ranked = self.storage.ring(job), contents.ranked
        stored = ring.add(contents.stored, rollout)
        if ranked:
            ranked = self.priorities.add(ring, stored, ranked, len(rollout.steps.reward) - 1)
        return contents._replace(stored=stored, ranked=ranked)

    def sample(
        self,
        job: Job,
        contents: Contents,
        key: Array,
        gamma: Scalar,
        scaled: Callable[[Transitions], Transitions] = lambda moves: moves,
    ) -> Batch:
        """`scaled` changes each step's reward, before those of n steps are added up."""
        ring, stored = self.storage.ring(job), contents.stored
        key, goal_key = jax.random.split(key)
        if contents.ranked:
            places, weight = self.priorities.draw(ring, contents.ranked, key, self.batch_size)
        else:
            places, weight = ring.draw_usable(stored, key, self.batch_size)
        steps, goals = ring.signals(stored, places.spans(jnp.arange(self.n_step + 1))), None
        if self.hindsight.hindsight:
            goals, steps = self.hindsight.relabel(job, ring, stored, places, steps, goal_key)
        reward, discount, rows = returns.n_step(scaled(returns.transitions(steps, gamma)))
        obs, later = (ring.observations(stored, at) for at in (places, places.later(rows)))
        if goals is not None:
            obs, later = obs | {DESIRED: goals}, later | {DESIRED: goals}
            # A host env that has failed for good has no rewards to give, and ends the run.
            weight, reward = (
                weight * ~jnp.isposinf(reward),
                jnp.where(jnp.isposinf(reward), 0, reward),
            )
        weight = weight / jnp.maximum((weight > 0).sum(dtype=jnp.float32), 1)
        return Batch(obs, ring.actions(stored, places), reward, discount, later, weight, places)

    def set_priorities(self, job: Job, ranked: PyTree, batch: Batch, errors: Array) -> PyTree:
        ring = self.storage.ring(job)
        return ranked and self.priorities.update(ring, ranked, batch.places, errors)
