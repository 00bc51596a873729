"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495)."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config.fields import Condition, setting
from jaxrl.config.settings import Settings
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.replay.circular import BufferState, CircularBuffer, Indices
from jaxrl.spaces.env_spec import ACHIEVED, DESIRED

_PROBES = 16  # rows that each round of the search for an episode's end looks at


class Hindsight(Settings):
    """Replays a transition as if its goal had been one that its episode achieved."""

    title = "Hindsight replay"
    hindsight: Literal["future", "final", "episode"] | None = setting(
        None,
        "replay with a goal that the episode achieved: later on, at its end, or at any time. "
        "Default: none",
        # The rewards of the real goals say little about the replayed ones.
        adjusts_preset=lambda _: {"normalize_reward": False, "center_rewards": False},
    )
    hindsight_share: float = setting(
        0.8,
        "the share of samples that get such a goal",
        gt=0,
        le=1,
        needs=Condition("hindsight", lambda s: s["hindsight"] is not None),
    )

    def validate(self, context: AlgorithmContext, rescales_rewards: bool) -> None:
        """Refuses an env without goals, and settings that change the rewards of the real goals."""
        if not self.hindsight:
            return
        steps, asked = context.spec.preprocessor, f"hindsight = {self.hindsight!r} needs"
        if not context.spec.has_goals:
            raise UsageError(
                f"{asked} observations that are a Dict with an {ACHIEVED} and a {DESIRED} of one "
                f"shape. These have: {', '.join(spaces.leaves(steps.raw)) or 'no parts'}."
            )
        if not context.goal_reward:
            raise UsageError(
                f"{asked} an env with the method compute_reward({ACHIEVED}, {DESIRED}, info). Of "
                "envpool's, it knows the Fetch tasks; for others, use backend = 'gymnasium'."
            )
        ours, its = (spaces.children(space)[ACHIEVED] for space in (steps.space, steps.raw))
        if ours != its or steps.action_repeat > 1:
            raise UsageError(
                f"{asked} the env's own goals and steps. Leave out frame_stack and action_repeat, "
                "and for goals that are images, resize and greyscale."
            )
        if rescales_rewards:
            raise UsageError(
                "normalize_reward and center_rewards know only the rewards of real goals, "
                "which may never vary. With hindsight, leave them off."
            )
        if context.reward_transforms:
            raise UsageError(
                "hindsight computes rewards anew, without the reward_transforms. Use one of the two."
            )

    def other_observations(self, rollout: Rollout) -> list[PyTree]:
        """Returns the observations with achieved goals as desired ones, which may never vary."""
        obs = rollout.steps.obs
        return [obs | {DESIRED: obs[ACHIEVED]}] if self.hindsight else []

    def batch(
        self,
        context: AlgorithmContext,
        buffer: CircularBuffer,
        stored: BufferState,
        indices: Indices,
        steps: TimeStep,
        key: Array,
        as_batch: Callable[[TimeStep], Any],
    ) -> Any:
        """Returns `as_batch(steps)`, a `ReplayBatch`, with a share of its goals replaced."""
        if not self.hindsight:
            return as_batch(steps)
        goals, steps = self.relabel(context, buffer, stored, indices, steps, key)
        batch = as_batch(steps)
        # A host env that has failed for good has no rewards to give, and ends the run.
        has_failed = jnp.isposinf(batch.reward)
        return batch._replace(
            obs=batch.obs | {DESIRED: goals},
            next_obs=batch.next_obs | {DESIRED: goals},
            reward=jnp.where(has_failed, 0, batch.reward),
            weight=batch.weight * ~has_failed,
        )

    def relabel(
        self,
        context: AlgorithmContext,
        buffer: CircularBuffer,
        stored: BufferState,
        indices: Indices,
        steps: TimeStep,
        key: Array,
    ) -> tuple[PyTree, TimeStep]:
        """The goals of B samples, and `steps`, their `[n + 1, B]` rows, as under those goals."""
        assert context.goal_reward
        (size,), observe = indices.row.shape, functools.partial(buffer.observations, stored)
        coin, number = jax.random.uniform(key, (2, size))
        changed, source = coin < self.hindsight_share, self._source(buffer, stored, indices, number)
        goals = jax.tree.map(
            lambda new, old: jnp.where(jnp.expand_dims(changed, range(1, old.ndim)), new, old),
            observe(indices.later(source))[ACHIEVED],
            observe(indices)[DESIRED],
        )

        after = indices.spans(jnp.arange(1, len(steps.reward)))
        achieved = observe(after)[ACHIEVED]
        desired = jax.tree.map(lambda goal, x: jnp.broadcast_to(goal, x.shape), goals, achieved)
        pairs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (achieved, desired))
        reward, ended = jax.tree.map(lambda x: x.reshape(-1, size), context.goal_reward(*pairs))
        if context.clip_rewards:
            reward = jnp.where(jnp.isfinite(reward), jnp.clip(reward, -1, 1), reward)
        if ended is None:  # an end that was the old goal's doing is none under a goal not reached
            ended = steps.terminated[1:] & (reward >= steps.reward[1:])

        def under_goals(old: Array, new: Array) -> Array:
            return old.at[1:].set(jnp.where(changed[None], new, old[1:]))

        return goals, steps._replace(
            reward=under_goals(steps.reward, reward),
            terminated=under_goals(steps.terminated, ended),
            truncated=steps.last,
        )

    def _source(
        self, buffer: CircularBuffer, stored: BufferState, indices: Indices, number: Array
    ) -> Array:
        """How many rows later the new goal was achieved. `number` is uniform in [0, 1)."""
        last = _rows_left(buffer, stored, indices)
        if self.hindsight == "final":
            return last
        first = jnp.ones_like(last)
        if self.hindsight == "episode":
            kept = stored.size - buffer.age(stored, indices)
            first = -jnp.minimum(buffer.take(stored.steps.length, indices) - 1, kept)
        return jnp.minimum(first + (number * (last - first + 1)).astype(jnp.int32), last)


def _rows_left(buffer: CircularBuffer, stored: BufferState, indices: Indices) -> Array:
    """From each place to the last row of its episode, or to the newest if that goes on.

    Along an episode, and only there, `length` grows with the rows, so a search can narrow it down.
    """
    start, newer = buffer.take(stored.steps.length, indices), buffer.age(stored, indices)
    found, stride = jnp.zeros_like(start), 1
    while stride * _PROBES < buffer.rows:
        stride *= _PROBES
    while stride:
        probes = indices.later(found).spans(stride * jnp.arange(1, _PROBES))
        ahead = probes.row - indices.row[None]
        same = (buffer.take(stored.steps.length, probes) == start[None] + ahead) & (
            ahead <= newer[None]
        )
        found, stride = found + stride * same.sum(0), stride // _PROBES
    return found
