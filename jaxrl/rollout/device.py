"""Collects rollouts from envs that are written in JAX, inside `lax.scan`."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.core import keys
from jaxrl.core.algorithm import Act
from jaxrl.core.env import DeviceEnv
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree


class DeviceCollectorState(NamedTuple):
    """One member's envs between rollouts, `[N]`. A checkpoint stores these fields by name."""

    env: PyTree
    step: TimeStep  # The latest timestep, on which the policy acts next.
    carry: PyTree


@dataclass(frozen=True)
class DeviceCollector:
    """Collects rollouts of T = `length` steps from N = `num_envs` envs for one member.

    Its methods are pure functions, which the caller compiles. With `keep_states`, a rollout's
    `extras` are the states of the envs in which the actions were taken.
    """

    env: DeviceEnv
    act: Act
    initial_carry: PyTree
    num_envs: int
    length: int
    keep_states: bool = False

    def init(self, key: Array) -> DeviceCollectorState:
        """Resets every env."""
        env_state, step = self.env.reset(keys.per_env(key, self.num_envs))
        carry = jax.vmap(lambda: self.initial_carry, axis_size=self.num_envs)()
        return DeviceCollectorState(env_state, step, carry)

    def collect(
        self, state: DeviceCollectorState, params: PyTree, key: Array
    ) -> tuple[DeviceCollectorState, Rollout]:
        """Runs the policy for one rollout.

        Args:
            state: The envs, as `init` or the previous call left them.
            params: The policy's parameters.
            key: The key from which the policy's keys are derived.

        Returns:
            The new state, and a rollout with `[T + 1, N]` timesteps and `[T, N]` actions.
        """

        def act(key: Array, carry: PyTree, step: TimeStep) -> tuple[PyTree, ...]:
            action, carry, extras = self.act(params, key, carry, step)
            return action, spaces.to_env(self.env.spec.action, action), carry, extras

        def step_all(loop_state: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, PyTree]:
            before, steps = loop_state
            t, env_keys = inputs
            action, env_action, carry, extras = jax.vmap(act)(env_keys, before.carry, before.step)
            env_state, step = self.env.step(before.env, before.step, env_action)
            steps = jax.tree.map(
                lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, t, 0), steps, step
            )
            after = DeviceCollectorState(env_state, step, carry)
            return (after, steps), (action, before.env if self.keep_states else extras)

        step_keys = keys.per_step(key, self.length, self.num_envs)
        # Timesteps are written in place, since joining the first to the others would copy them all.
        steps = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.length + 1, *x.shape)), state.step)
        times = jnp.arange(1, self.length + 1, dtype=jnp.uint32)
        (end, steps), (action, extras) = jax.lax.scan(step_all, (state, steps), (times, step_keys))
        return end, Rollout(steps, action, extras, state.carry)
