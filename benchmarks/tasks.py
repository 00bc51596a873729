"""Small envs whose best and random returns are known, for `learning.py`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

Step = tuple[np.ndarray, float, bool, bool, dict]


class Recall(gymnasium.Env[np.ndarray, int]):
    """The agent sees one of four cues, and earns 1 if it can repeat it `delay` steps later."""

    observation_space = spaces.Box(0.0, 1.0, (5,))
    action_space = spaces.Discrete(4)

    def __init__(self, delay: int = 12) -> None:
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue = self.np_random.integers(4)
        self._time = 0
        return np.eye(5, dtype=np.float32)[self._cue], {}

    def step(self, action: int) -> Step:
        asked = self._time == self._delay
        self._time += 1
        obs = np.array([0, 0, 0, 0, self._time == self._delay], np.float32)
        return obs, float(asked and action == self._cue), asked, False, {}


class Reach(gymnasium.Env[np.ndarray, np.ndarray]):
    """The agent sees pixels, and earns 1 for steering a red square onto a green one in 16 steps."""

    observation_space = spaces.Box(0, 255, (36, 36, 3), np.uint8)
    action_space = spaces.Box(-1.0, 1.0, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._places = np.zeros((2, 2))
        self._time = 0
        while self._distance() < 8:
            self._places = self.np_random.uniform(0, 30, (2, 2))
        return self._picture(), {}

    def step(self, action: np.ndarray) -> Step:
        self._places[0] = np.clip(self._places[0] + 4 * action, 0, 30)
        self._time += 1
        reached = bool(self._distance() < 4)
        return self._picture(), float(reached), reached, self._time == 16, {}

    def _distance(self) -> float:
        return float(np.abs(self._places[0] - self._places[1]).max())

    def _picture(self) -> np.ndarray:
        image = np.zeros((36, 36, 3), np.uint8)
        for channel, (y, x) in enumerate(self._places.round().astype(int)):
            image[y : y + 6, x : x + 6, channel] = 255
        return image


class BitFlipping(gymnasium.Env[dict[str, np.ndarray], int]):
    """The agent flips one bit a step to reach a random goal (Andrychowicz et al. 2017, sec. 3.1).

    An episode ends at the goal, or after as many steps as there are bits.
    """

    def __init__(self, bits: int = 15) -> None:
        names = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in names})
        self.action_space = spaces.Discrete(bits)
        self._size = bits

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._bits = self._goal = np.zeros(self._size, np.int8)
        while (self._bits == self._goal).all():
            self._bits, self._goal = self.np_random.integers(2, size=(2, self._size), dtype=np.int8)
        self._time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self._bits[action] ^= 1
        self._time += 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        reached = reward == 0
        return self._observe(), reward, reached, self._time == self._size, {"is_success": reached}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -(achieved != desired).any(-1).astype(float)

    def _observe(self) -> dict[str, np.ndarray]:
        bits = self._bits.copy()
        return {"observation": bits, "achieved_goal": bits, "desired_goal": self._goal}
