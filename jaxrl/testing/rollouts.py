"""Random rollouts that follow the episode convention, for testing an algorithm without an env."""

from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.convention import first_timestep, next_timestep
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.spaces import Box, Leaf, Space


def random_steps(
    rng: np.random.Generator,
    length: int,
    num_envs: int,
    space: Space,
    ends: float = 0.2,
    agent_shape: tuple[int, ...] = (),
) -> TimeStep:
    """Returns `[length + 1, num_envs]` timesteps in NumPy. A share `ends` end an episode."""
    lead = (num_envs, *agent_shape)

    def part(leaf: Leaf) -> np.ndarray:
        shape = (*lead, *leaf.shape)
        if not isinstance(leaf, Box):
            counts = np.reshape(leaf.counts, leaf.shape)
            return (leaf.lowest + rng.integers(0, counts, shape)).astype(leaf.dtype)
        if leaf.dtype == "uint8":
            return rng.integers(0, 256, shape, dtype=np.uint8)
        return rng.normal(size=shape).astype(np.float32)

    absent = np.zeros(lead, bool) if agent_shape else None
    zero = np.zeros(num_envs, np.float32)
    steps = [first_timestep(spaces.apply(part, space), zero, absent=absent)]
    for _ in range(length):
        previous = steps[-1]
        reward = rng.normal(size=lead).astype(np.float32)
        flags = rng.random((2, *lead)) < ends / 2
        if previous.players:  # A player who is out stays out until the reset.
            flags = (flags | previous.players.last) & ~previous.last[:, None]
        obs = spaces.apply(part, space)
        steps.append(
            next_timestep(previous, obs, reward, *flags, episode_over=True, clip_rewards=False)
        )
    return jax.tree.map(lambda *x: np.stack(x), *steps)


def random_rollout(
    algorithm: Algorithm, state: PyTree, seed: int = 0, ends: float = 0.2
) -> Rollout:
    """Returns what the algorithm's actor does on random timesteps."""
    spec = algorithm.context.spec
    num_envs = algorithm.context.num_envs
    shape = (algorithm.rollout_length, num_envs)
    rng = np.random.default_rng(seed)
    steps = random_steps(rng, *shape, spec.observation, ends, spec.agent_shape)
    params = algorithm.policy_params(state)
    act = jax.vmap(algorithm.explorer.act, (None, 0, 0, 0))

    def one(carry: PyTree, inputs: tuple[jax.Array, TimeStep]) -> tuple[PyTree, Any]:
        keys, step = inputs
        action, carry, extras = act(params, keys, carry, step)
        return carry, (action, extras)

    carry = jax.vmap(algorithm.explorer.initial_carry, axis_size=num_envs)()
    keys = jax.random.split(jax.random.key(seed), shape)
    _, (action, extras) = jax.lax.scan(one, carry, (keys, jax.tree.map(lambda x: x[:-1], steps)))
    return Rollout(jax.device_put(steps), action, extras, carry)
