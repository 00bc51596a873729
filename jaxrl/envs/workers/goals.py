"""Asking a goal env's methods about batches, whether they are written for one goal or for many."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.spaces import Space

METHODS = ("compute_reward", "compute_terminated")


def methods_of(env: Any) -> dict[str, Callable[..., Any]]:
    """Those that the env has. Of a vector env, those of its first env, if that is in reach."""
    env = next(iter(getattr(env.unwrapped, "envs", ())), env) if hasattr(env, "num_envs") else env
    if hasattr(env, "has_wrapper_attr"):
        return {name: env.get_wrapper_attr(name) for name in METHODS if env.has_wrapper_attr(name)}
    return {name: getattr(env.unwrapped, name) for name in METHODS if hasattr(env.unwrapped, name)}


class Question:
    """One such method. It gets whole batches if, on the first, that agrees with single goals."""

    def __init__(self, method: Callable[..., Any], space: Space) -> None:
        self._method, self._space = method, space
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Any, desired: Any) -> np.ndarray:
        if self._takes_batches is not None:
            return (self._at_once if self._takes_batches else self._one_by_one)(achieved, desired)
        try:
            together = self._at_once(achieved, desired)
        except Exception:
            self._takes_batches = False
            return self._one_by_one(achieved, desired)
        try:
            apart = self._one_by_one(achieved, desired)
        except Exception:
            apart = together
        self._takes_batches = bool(np.allclose(together, apart, rtol=1e-4, atol=1e-6))
        return together if self._takes_batches else apart

    def _at_once(self, achieved: Any, desired: Any) -> np.ndarray:
        size = self._size(achieved)
        result = self._method(achieved, desired, np.array([{} for _ in range(size)]))
        return np.asarray(result, np.float32).reshape(size)

    def _one_by_one(self, achieved: Any, desired: Any) -> np.ndarray:
        def row(goals: Any, index: int) -> Any:
            return spaces.apply(lambda _, x: x[index], self._space, goals)

        size = self._size(achieved)
        results = [self._method(row(achieved, i), row(desired, i), {}) for i in range(size)]
        return np.asarray(results, np.float32).reshape(size)

    def _size(self, goals: Any) -> int:
        return len(next(spaces.values(self._space, goals)))
