"""Rollouts from envs that run inside `lax.scan`."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.core import keys
from jaxrl.core.context import Act
from jaxrl.core.env import DeviceEnv
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree


class State(NamedTuple):
    env: PyTree
    step: TimeStep
    carry: PyTree


@dataclass(frozen=True)
class DeviceCollector:
    """Pure functions, for the caller to compile."""

    env: DeviceEnv
    act: Act
    initial_carry: PyTree
    num_envs: int
    length: int

    def init(self, key: Array) -> State:
        def one(key: Array) -> State:
            return State(*self.env.reset(key), self.initial_carry)

        return jax.vmap(one)(keys.per_env(key, self.num_envs))

    def collect(self, state: State, params: PyTree, key: Array) -> tuple[State, Rollout]:
        def one(now: State, key: Array) -> tuple[State, PyTree]:
            action, carry, extras = self.act(params, key, now.carry, now.step)
            env, step = self.env.step(
                now.env, now.step, spaces.to_env(self.env.spec.action, action)
            )
            return State(env, step, carry), (action, extras)

        def row(so_far: tuple[State, TimeStep], now: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
            (before, steps), (t, own_keys) = so_far, now
            after, acted = jax.vmap(one)(before, own_keys)
            steps = jax.tree.map(
                lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, t, 0), steps, after.step
            )
            return (after, steps), acted

        step_keys = keys.per_step(key, self.length, self.num_envs)
        # Rows are written in place: joining the first to the others would copy them all.
        steps = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.length + 1, *x.shape)), state.step)
        times = jnp.arange(1, self.length + 1, dtype=jnp.uint32)
        (end, steps), (action, extras) = jax.lax.scan(row, (state, steps), (times, step_keys))
        return end, Rollout(steps, action, extras, state.carry)
