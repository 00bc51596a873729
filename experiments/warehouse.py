"""An env of your own in one file: a robot that carries parcels from the shelves to a dock.

python experiments/warehouse.py --env-kwargs size=9 parcels=4 --workers 2
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
HANDLE = len(MOVES)  # picks a parcel up, or puts it down at the dock
Observation = dict[str, Any]


class Warehouse(gymnasium.Env[Observation, int]):
    """A delivery earns 1, and a pick-up 0.25. The shift ends when all parcels are in."""

    def __init__(self, size: int = 7, parcels: int = 3, shift: int = 100) -> None:
        if size < 3 or parcels < 1 or shift < 1:
            raise ValueError("size must be at least 3, and parcels and shift at least 1")
        self.size = size
        self.parcels = parcels
        self.shift = shift
        place = spaces.Box(-1.0, 1.0, (2,))
        self.observation_space = spaces.Dict(
            robot=place, to_parcel=place, loaded=spaces.Discrete(2)
        )
        self.action_space = spaces.Discrete(len(MOVES) + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        self.robot = np.zeros(2, int)  # at the dock
        self.loaded = False
        self.delivered = 0
        self.time = 0
        self.parcel = self.np_random.integers(1, self.size, 2)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict]:
        reward = -0.01
        self.time = self.time + 1
        allowed = self.action_masks()[action]
        if allowed and action != HANDLE:
            self.robot = self.robot + MOVES[action]
        elif allowed and not self.loaded:
            reward = 0.25
            self.loaded = True
        elif allowed:
            reward = 1.0
            self.loaded = False
            self.delivered = self.delivered + 1
            self.parcel = self.np_random.integers(1, self.size, 2)
        terminated = self.delivered == self.parcels
        truncated = self.time == self.shift
        return self._observe(), reward, terminated, truncated, {"delivered": self.delivered}

    def action_masks(self) -> np.ndarray:
        """Returns the allowed actions, so that the robot never hits a wall or grasps at nothing."""
        after = self.robot + MOVES
        to_target = self.robot if self.loaded else self.robot - self.parcel
        at_target = not to_target.any()
        return np.append(((after >= 0) & (after < self.size)).all(1), at_target)

    def _observe(self) -> Observation:
        return {
            "robot": np.float32(self.robot / self.size),
            "to_parcel": np.float32((self.parcel - self.robot) / self.size * (not self.loaded)),
            "loaded": int(self.loaded),
        }


if __name__ == "__main__":
    from jaxrl.cli import experiment

    experiment("ppo", f"{__file__}:Warehouse", steps="200k", eval_every="20k")
