"""Calls a goal env's methods on batches, whether they are written for one goal or for many."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.spaces import Space

METHODS = ("compute_reward", "compute_terminated")


def methods_of(env: Any) -> dict[str, Callable[..., Any]]:
    """Returns the `METHODS` that an env has. A vector env lends its first env's, if it can."""
    if hasattr(env, "num_envs"):
        env = next(iter(getattr(env.unwrapped, "envs", ())), env)
    if hasattr(env, "has_wrapper_attr"):
        return {name: env.get_wrapper_attr(name) for name in METHODS if env.has_wrapper_attr(name)}
    return {name: getattr(env.unwrapped, name) for name in METHODS if hasattr(env.unwrapped, name)}


class BatchedMethod:
    """Maps one of the `METHODS` over `[B]` pairs of goals, and returns `[B]` floats.

    Gymnasium-Robotics writes these methods for batches, many other envs write them for one goal,
    and no env says which. So the first call tries both forms. Later calls pass whole batches,
    which is much faster, unless that raised or disagreed with the results for single goals. If
    both forms raise, the error of the single form is reported.
    """

    def __init__(self, method: Callable[..., Any], space: Space) -> None:
        self._method = method
        self._space = space
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Any, desired: Any) -> np.ndarray:
        if self._takes_batches is not None:
            call = self._call_batched if self._takes_batches else self._call_singly
            return call(achieved, desired)
        try:
            batched = self._call_batched(achieved, desired)
        except Exception:
            self._takes_batches = False
            return self._call_singly(achieved, desired)
        try:
            single = self._call_singly(achieved, desired)
        except Exception:
            single = batched
        self._takes_batches = bool(np.allclose(batched, single, rtol=1e-4, atol=1e-6))
        return batched if self._takes_batches else single

    def _call_batched(self, achieved: Any, desired: Any) -> np.ndarray:
        size = self._size(achieved)
        result = self._method(achieved, desired, np.array([{} for _ in range(size)]))
        return np.asarray(result, np.float32).reshape(size)

    def _call_singly(self, achieved: Any, desired: Any) -> np.ndarray:
        def pick(goals: Any, index: int) -> Any:
            return spaces.apply(lambda _, x: x[index], self._space, goals)

        size = self._size(achieved)
        results = [self._method(pick(achieved, i), pick(desired, i), {}) for i in range(size)]
        return np.asarray(results, np.float32).reshape(size)

    def _size(self, goals: Any) -> int:
        return len(next(spaces.values(self._space, goals)))
