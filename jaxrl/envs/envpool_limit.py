"""A time limit for those of envpool's families that ignore its option `max_episode_steps`."""

from typing import Any

import jax
import numpy as np

# These obey it. Their pools need no help, and can step inside a compiled program.
OBEYING = (
    *("atari", "box2d", "classic", "dm_control", "metaworld", "mujoco"),
    *("playground", "robotics", "vizdoom"),
)


class LimitedPool:
    """A pool of envs with one player. It resets those that it has cut short, on the next step."""

    def __init__(self, pool: Any, limit: int) -> None:
        self._pool, self._limit = pool, limit
        self._running_on = np.zeros(0, np.int32)
        self.reset, self.send = pool.reset, pool.send
        self.render, self.close = pool.render, pool.close

    def recv(self) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._pool.recv()
        if (envs := self._running_on).size:

            def put(column: np.ndarray, fresh: np.ndarray) -> np.ndarray:
                column[envs] = fresh
                return column

            obs, info = jax.tree.map(put, (obs, info), self._pool.reset(envs))
            terminated[envs] = truncated[envs] = False
        cut = (info["elapsed_step"] >= self._limit) & ~terminated & ~truncated
        self._running_on = np.flatnonzero(cut).astype(np.int32)
        return obs, reward, terminated, truncated | cut, info
