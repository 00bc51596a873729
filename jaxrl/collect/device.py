"""Rollouts from envs that run inside `lax.scan`."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import keys
from jaxrl.types import Act, DeviceEnv, PyTree, Rollout, TimeStep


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
            env, step = self.env.step(now.env, now.step, self.env.spec.action.to_env(action))
            return State(env, step, carry), (step, action, extras)

        step_keys = keys.per_step(key, self.length, self.num_envs)
        end, (steps, action, extras) = jax.lax.scan(jax.vmap(one), state, step_keys)
        steps = jax.tree.map(lambda first, x: jnp.concatenate([first[None], x]), state.step, steps)
        return end, Rollout(steps, action, extras, state.carry)
