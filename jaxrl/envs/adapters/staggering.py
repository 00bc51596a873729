"""Cuts each env's first episode at a random step, so that the envs do not all end together.

Otherwise a rollout that is much shorter than an episode shows the same phase of it in every env.
A cut is a truncation that is not an `episode_last`, so it is learnt from, and is not a result.
"""

from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jaxrl.core.env import NO_PARAMS, JaxEnv
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters.autoreset import AutoResetEnv
from jaxrl.envs.env_settings import EnvSettings

NEVER = -1  # The length at which an env is cut that has had its first episode.


def first_lengths(keys: Array, time_limit: int) -> Array:
    """Draws the length at which each env's first episode is cut, from the envs' `[N]` keys."""
    keys = jax.vmap(lambda key: jax.random.fold_in(key, time_limit + 1))(keys)
    return jax.vmap(lambda key: jax.random.randint(key, (), 1, time_limit + 1))(keys)


def cut(timestep: TimeStep, lengths: Any) -> tuple[TimeStep, Any]:
    """Truncates the episodes that have reached their lengths, and returns the lengths to come."""
    is_cut = (timestep.length == lengths) & ~timestep.last
    timestep = timestep._replace(truncated=timestep.truncated | is_cut)
    return timestep, timestep.length.__array_namespace__().where(timestep.last, NEVER, lengths)


def as_ended(timestep: TimeStep) -> TimeStep:
    """Returns a timestep after which a cut episode's return and length start again from zero."""
    return timestep._replace(episode_last=timestep.last)


class StaggeredEnv(AutoResetEnv):
    """Adds the length of each env's first episode to its state, as a third entry."""

    def __init__(self, env: JaxEnv, settings: EnvSettings, time_limit: int) -> None:
        self._time_limit = time_limit
        super().__init__(env, settings)

    def reset(
        self, keys: Array, env_params: Mapping[str, Any] = NO_PARAMS
    ) -> tuple[PyTree, TimeStep]:
        state, timestep = super().reset(keys, env_params)
        return (*state, first_lengths(keys, self._time_limit)), timestep

    def step(
        self,
        state: PyTree,
        previous: TimeStep,
        action: PyTree,
        env_params: Mapping[str, Any] = NO_PARAMS,
    ) -> tuple[PyTree, TimeStep]:
        stepped, timestep = super().step(state[:2], as_ended(previous), action, env_params)
        timestep, lengths = cut(timestep, state[2])
        return (*stepped, lengths), timestep
