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

_PROBES = 16  # the search for an episode's end narrows its range by this factor in each round


class Hindsight(Settings):
    """Replays a transition as if its goal had been one that its episode achieved."""

    title = "Hindsight replay"
    hindsight: Literal["future", "final", "episode"] | None = setting(
        None,
        "hindsight replay: replace a sample's goal by one that its episode achieved afterwards "
        "(future), at its end (final), or at any time (episode). Default: none",
        # The rewards of the real goals say little about the replayed ones.
        adjusts_preset=lambda _: {
            "normalize_reward": False,
            "center_rewards": False,
            "value_bins": None,
        },
    )
    hindsight_share: float = setting(
        0.8,
        "the share of samples whose goal hindsight replay replaces",
        gt=0,
        le=1,
        condition=Condition("hindsight", lambda s: s["hindsight"] is not None),
    )

    def validate(self, context: AlgorithmContext, rescales_rewards: bool) -> None:
        """Refuses an env without goals, and settings that change the rewards of the real goals."""
        if not self.hindsight:
            return
        preprocessor = context.spec.preprocessor
        prefix = f"hindsight = {self.hindsight!r} needs"
        if not context.spec.has_goals:
            raise UsageError(
                f"{prefix} observations that are a Dict with an {ACHIEVED} and a {DESIRED} of one "
                f"shape. These have: {', '.join(spaces.leaves(preprocessor.raw)) or 'no parts'}."
            )
        if not context.goal_reward:
            raise UsageError(
                f"{prefix} an env with the method compute_reward({ACHIEVED}, {DESIRED}, info). Of "
                "envpool's, it knows the Fetch tasks; for others, use backend = 'gymnasium'."
            )
        goal_space = spaces.children(preprocessor.space)[ACHIEVED]
        raw_goal_space = spaces.children(preprocessor.raw)[ACHIEVED]
        if goal_space != raw_goal_space or preprocessor.action_repeat > 1:
            raise UsageError(
                f"{prefix} the env's own goals and steps. Leave out frame_stack and action_repeat, "
                "and for goals that are images, resize and greyscale."
            )
        if rescales_rewards:
            raise UsageError(
                "value_bins, normalize_reward and center_rewards know only the rewards of real "
                "goals, which may never vary. With hindsight, leave them off."
            )
        if context.reward_transforms:
            raise UsageError(
                "hindsight computes rewards anew, without the reward_transforms. "
                "Use one of the two."
            )

    def other_observations(self, rollout: Rollout) -> list[PyTree]:
        """Returns relabelled observations for the statistics, since real goals may never vary."""
        obs = rollout.steps.obs
        return [obs | {DESIRED: obs[ACHIEVED]}] if self.hindsight else []

    def batch(
        self,
        context: AlgorithmContext,
        buffer: CircularBuffer,
        state: BufferState,
        indices: Indices,
        steps: TimeStep,
        key: Array,
        as_batch: Callable[[TimeStep], Any],
    ) -> Any:
        """Returns `as_batch(steps)`, a `ReplayBatch`, with a share of its goals replaced."""
        if not self.hindsight:
            return as_batch(steps)
        goals, steps = self.relabel(context, buffer, state, indices, steps, key)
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
        state: BufferState,
        indices: Indices,
        steps: TimeStep,
        key: Array,
    ) -> tuple[PyTree, TimeStep]:
        """Replaces the goals of a share of B samples.

        Args:
            context: The algorithm's context, whose `goal_reward` computes the new rewards.
            buffer: The buffer that the samples come from.
            state: The buffer's contents.
            indices: The position at which each sample starts, `[B]`.
            steps: The n + 1 timesteps of each sample, `[n + 1, B]`.
            key: A random key.

        Returns:
            The samples' goals, `[B, ...]`, and `steps` with the rewards and ends under those goals.
        """
        assert context.goal_reward
        (size,) = indices.time.shape
        observe = functools.partial(buffer.observations, state)
        choice_noise, noise = jax.random.uniform(key, (2, size))
        changed = choice_noise < self.hindsight_share
        offset = self._goal_offset(buffer, state, indices, noise)
        goals = jax.tree.map(
            lambda new, old: jnp.where(jnp.expand_dims(changed, range(1, old.ndim)), new, old),
            observe(indices.shifted(offset))[ACHIEVED],
            observe(indices)[DESIRED],
        )

        after = indices.sequences(jnp.arange(1, len(steps.reward)))
        achieved = observe(after)[ACHIEVED]
        desired = jax.tree.map(lambda goal, x: jnp.broadcast_to(goal, x.shape), goals, achieved)
        pairs = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (achieved, desired))
        reward, ended = jax.tree.map(lambda x: x.reshape(-1, size), context.goal_reward(*pairs))
        if context.clip_rewards:
            reward = jnp.where(jnp.isfinite(reward), jnp.clip(reward, -1, 1), reward)
        if ended is None:
            # Reaching the old goal may have ended the episode. That end holds only if the new
            # goal pays as much.
            ended = steps.terminated[1:] & (reward >= steps.reward[1:])

        def under_goals(old: Array, new: Array) -> Array:
            return old.at[1:].set(jnp.where(changed[None], new, old[1:]))

        return goals, steps._replace(
            reward=under_goals(steps.reward, reward),
            terminated=under_goals(steps.terminated, ended),
            truncated=steps.last,
        )

    def _goal_offset(
        self, buffer: CircularBuffer, state: BufferState, indices: Indices, noise: Array
    ) -> Array:
        """Returns the offset in time from each sample to its new goal, for `noise` in [0, 1)."""
        last = _steps_to_episode_end(buffer, state, indices)
        if self.hindsight == "final":
            return last
        first = jnp.ones_like(last)
        if self.hindsight == "episode":
            kept = state.size - buffer.age(state, indices)
            first = -jnp.minimum(buffer.take(state.steps.length, indices) - 1, kept)
        return jnp.minimum(first + (noise * (last - first + 1)).astype(jnp.int32), last)


def _steps_to_episode_end(buffer: CircularBuffer, state: BufferState, indices: Indices) -> Array:
    """Returns the steps from each position to its episode's end, or to the head if that is sooner.

    Within one episode, and only there, `length` grows by one with each timestep. That allows a
    search from coarse strides to fine ones.
    """
    start = buffer.take(state.steps.length, indices)
    newer = buffer.age(state, indices)
    distance = jnp.zeros_like(start)
    stride = 1
    while stride * _PROBES < buffer.capacity:
        stride *= _PROBES
    while stride:
        probes = indices.shifted(distance).sequences(stride * jnp.arange(1, _PROBES))
        ahead = probes.time - indices.time[None]
        lengths = buffer.take(state.steps.length, probes)
        same = (lengths == start[None] + ahead) & (ahead <= newer[None])
        distance = distance + stride * same.sum(0)
        stride = stride // _PROBES
    return distance
