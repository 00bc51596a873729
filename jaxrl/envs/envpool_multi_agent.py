"""envpool's envs with several players, as pools whose rows are in order and have a player axis."""

from typing import Any

import numpy as np

from jaxrl.spaces.env_spec import is_over

Result = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
LEGAL = "legal_action_mask"


class TeamPool:
    """In a board game all players act at each step, and those who wait have one action to take."""

    def __init__(
        self, pool: Any, size: int, players: int, episode_end: str, time_limit: int | None = None
    ) -> None:
        self._limit = time_limit or np.inf
        self._pool, self._players, self._episode_end = pool, players, episode_end
        self._envs = np.arange(size, dtype=np.int32)
        self._out = np.zeros((size, players), bool)
        self._over = self._left_running = np.zeros(size, bool)
        self.render, self.close = pool.render, pool.close

    def reset(self) -> tuple[Any, dict[str, Any]]:
        obs, self._info = self._sorted(*self._pool.reset())
        return obs, self._info

    def send(self, action: np.ndarray) -> None:
        # Such a pool answers only for all its envs at once, so its `reset` of a few would hang.
        anew, envs = self._envs[self._left_running], self._envs[~self._left_running]
        if anew.size:
            self._pool._reset(anew)
        if envs.size and LEGAL in self._info:
            self._pool.send(action[envs, self._info["current_player"][envs]], envs)
        elif envs.size:  # the pool reads these arrays while it steps, and makes no copy of them
            chosen = action[envs].astype(np.int32).ravel()
            each = {"env_id": envs.repeat(self._players), "action": chosen}
            self._sent = {"env_id": envs, "players": each}
            self._pool.send(self._sent)

    def recv(self) -> Result:
        obs, reward, terminated, truncated, info = self._pool.recv()
        ends = {"terminated": terminated, "truncated": truncated}
        obs, info = self._sorted(
            obs, info | ends | {"players": info["players"] | {"reward": reward}}
        )
        done = info.get("players.done", info.get("players.crashed", self._out & False))
        terminated = done.astype(bool) | info["terminated"][:, None]
        cut = info["truncated"] | (info["elapsed_step"] >= self._limit)
        truncated = cut[:, None] & ~terminated
        acted, self._out = ~self._out & ~self._over[:, None], terminated | truncated
        self._over, self._info = is_over(acted, self._out, self._episode_end), info
        # Episodes that have ended for jaxrl alone.
        self._left_running = self._over & ~(info["terminated"] | info["truncated"])
        return obs, info["players.reward"], terminated, truncated, info

    def _sorted(self, obs: np.ndarray, info: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """Envs arrive in the order in which they finished, even from a synchronous pool."""
        envs, rows = (np.argsort(x["env_id"], kind="stable") for x in (info, info["players"]))
        rows = rows.reshape(len(envs), self._players)
        made = {name: x[envs] for name, x in info.items() if name != "players"}
        made |= {f"players.{name}": x[rows] for name, x in info["players"].items()}
        if LEGAL in made:
            waits = np.arange(self._players) != made["current_player"][:, None]
            one = np.arange(made[LEGAL].shape[-1]) == 0
            made[LEGAL] = np.where(waits[..., None], one, made[LEGAL][:, None])
        return obs[rows], made
