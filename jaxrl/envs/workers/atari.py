"""The Atari protocol of envpool, for the games that ale-py registers with Gymnasium."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from jaxrl.errors import UsageError
from jaxrl.spaces import Box
from jaxrl.spaces.preprocessing import Preprocessing

GAME_OVER = "game_over"  # a key of the info, which is false when only a life was lost
Step = tuple[Any, Any, bool, bool, dict[str, Any]]


@dataclass(frozen=True)
class Protocol:
    """The fields after the first two are envpool's options, with its defaults."""

    frames: int
    episodic_life: bool
    frame_skip: int = 4
    noop_max: int = 30
    max_episode_steps: int = 27_000
    img_height: int = 84
    img_width: int = 84
    gray_scale: bool = True
    use_fire_reset: bool = True

    @property
    def game_options(self) -> dict[str, Any]:
        """Those with which ale-py leaves skipping frames and the time limit to the protocol."""
        obs_type = "grayscale" if self.gray_scale else "rgb"
        return {"frameskip": 1, "obs_type": obs_type, "max_num_frames_per_episode": None}


class Frames(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Starts with no-ops and FIRE, skips frames, and shrinks the maximum of the last two."""

    def __init__(self, env: Any, protocol: Protocol) -> None:
        super().__init__(env)
        self._protocol, self._ale = protocol, env.unwrapped.ale
        self._fires = protocol.use_fire_reset and env.unwrapped.get_action_meanings()[1] == "FIRE"
        screen, size = env.observation_space.shape, (protocol.img_height, protocol.img_width)
        self._resizing = Preprocessing(Box(screen, layout="HWC"[: len(screen)]), resize=size)
        self.observation_space = gymnasium.spaces.Box(0, 255, (*screen[2:], *size), np.uint8)
        self._goes_on, self._steps = False, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """After a lost life, the same game goes on."""
        new_game = seed is not None or not self._goes_on
        if new_game:
            self.env.reset(seed=seed, options=options)
            self._steps = 0
        noops = int(self.np_random.integers(self._protocol.noop_max))
        for action in [0] * noops + [int(self._fires)]:
            screen, _, over, _, info = self.env.step(action)
            if over:
                screen, info = self.env.reset()
                new_game = True
        self._goes_on, self._lives = False, self._ale.lives()
        return self._shrunk(screen), info | {GAME_OVER: new_game}

    def step(self, action: Any) -> Step:
        screens: deque[np.ndarray] = deque(maxlen=2)
        total = 0.0
        for _ in range(self._protocol.frame_skip):
            screen, reward, over, _, info = self.env.step(action)
            screens.append(screen)
            total += float(reward)
            if over:
                break
        self._steps += 1
        cut = self._steps >= self._protocol.max_episode_steps
        before, self._lives = self._lives, self._ale.lives()
        lost = self._protocol.episodic_life and 0 < self._lives < before
        self._goes_on = lost and not over and not cut
        frame = self._shrunk(np.maximum(screens[0], screens[-1]))
        return frame, total, over or lost, cut, info | {GAME_OVER: not self._goes_on}

    def _shrunk(self, screen: np.ndarray) -> np.ndarray:
        frame = np.rint(self._resizing.frame(screen.astype(np.float32))).astype(np.uint8)
        return frame if frame.ndim == 2 else frame.transpose(2, 0, 1)


class Stack(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The latest frames, newest last. A new game starts with copies of its first."""

    def __init__(self, env: Any, protocol: Protocol) -> None:
        super().__init__(env)
        if not isinstance(frame := env.observation_space, gymnasium.spaces.Box):
            raise UsageError(
                f"the Atari protocol stacks arrays, and the wrappers give {frame!r:.200}. To "
                "preprocess the game yourself, set atari_protocol = false."
            )
        self._frames: deque[np.ndarray] = deque(maxlen=protocol.frames)
        self._count = protocol.frames
        self._join: Any = np.stack if protocol.gray_scale else np.concatenate
        low, high = (self._join([bound] * self._count) for bound in (frame.low, frame.high))
        self.observation_space = gymnasium.spaces.Box(low, high, dtype=low.dtype.type)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        self._frames.extend([frame] * (self._count if info.get(GAME_OVER, True) else 1))
        return self._join(self._frames), info

    def step(self, action: Any) -> Step:
        frame, reward, terminated, truncated, info = self.env.step(action)
        self._frames.append(frame)
        return self._join(self._frames), reward, terminated, truncated, info
