"""Envs of the old `gym` package, of any version, and others that only behave like them."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium import spaces

from jaxrl import commands, foreign


def constructor(spec: Any) -> Callable[..., Any]:
    """That of a registered env. `gym.make` would add wrappers that need its own version's API."""
    entry = spec.entry_point
    if isinstance(entry, str):
        module, _, name = entry.partition(":")
        entry = getattr(importlib.import_module(module), name)
    options = getattr(spec, "kwargs", None) or getattr(spec, "_kwargs", None) or {}
    return functools.partial(entry, **options)


class OldEnv(gymnasium.Env[Any, Any]):
    """Takes `seed()` or `reset(seed=...)`, and four or five values from `step`."""

    def __init__(self, env: Any) -> None:
        self.old = env
        self.observation_space = _converted(env.observation_space)
        self.action_space = _converted(env.action_space)
        self.render_mode = getattr(env, "render_mode", None)
        self._inner = getattr(env, "unwrapped", env)
        commands.pass_on(env, self)
        if hasattr(env, "action_masks"):
            self.action_masks = env.action_masks

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None and _takes(self._inner.reset, "seed"):
            result = self.old.reset(seed=seed)
        else:
            if seed is not None and hasattr(self.old, "seed"):
                self.old.seed(seed)
            result = self.old.reset()
        pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        return result if pair and not self._is_observation(result[1]) else (result, {})

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.old.step(action)
        if len(result) == 5:
            return result
        obs, reward, done, info = result
        cut = bool(done and (info or {}).get("TimeLimit.truncated"))
        return obs, reward, bool(done) and not cut, cut, info or {}

    def render(self) -> Any:
        if _takes(self._inner.render, "mode"):
            return self.old.render(mode="rgb_array")
        return self.old.render()

    def close(self) -> None:
        if hasattr(self.old, "close"):
            self.old.close()

    def _is_observation(self, last: dict[str, Any]) -> bool:
        """Whether a dict at the end of a pair belongs to the observation, and is no info."""
        space = self.observation_space
        inner = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
        return isinstance(inner, spaces.Dict) and last.keys() == inner.keys()


def _takes(function: Any, name: str) -> bool:
    return name in inspect.signature(function).parameters


def _converted(space: Any) -> Any:
    """Gymnasium's wrappers need Gymnasium's spaces."""
    match "" if isinstance(space, gymnasium.Space) else foreign.kind(space):
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec, space.dtype)
        case "MultiBinary":
            return spaces.MultiBinary(space.shape)
        case "Dict":
            return spaces.Dict({key: _converted(part) for key, part in space.spaces.items()})
        case "Tuple":
            return spaces.Tuple(map(_converted, space.spaces))
        case "Text":
            return spaces.Text(space.max_length)
    return space
