"""Checks the values that Python envs return, a batch at a time."""

from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.envs.workers.pool import WorkerPool
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.spaces import Box, Leaf, Space, convert

_FINITE = float(np.finfo(np.float32).max)
_SLACK = 1e-6  # of a bound, for rounding to float32


class Inspector:
    """A discrete value outside its space is final. Many good envs leave a Box, so that only warns.

    A NaN goes on to the agent, whose divergence ends that member alone.
    """

    def __init__(
        self, space: Space, bounds: list[tuple[Any, Any] | None], env_resources: EnvResources
    ) -> None:
        self._env_resources, self._leaves = env_resources, list(spaces.leaves(space).items())
        self._limits = [_limits(x, own) for (_, x), own in zip(self._leaves, bounds, strict=True)]

    def inspect(self, parts: list[np.ndarray], crew: WorkerPool) -> None:
        for index, (x, limits) in enumerate(zip(parts, self._limits, strict=True)):
            if limits and not (inside := (x >= limits[0]) & (x <= limits[1])).all():
                self._report(index, x, inside, crew)
        if not (finite := np.isfinite(crew.table["reward"])).all():
            env = int(np.argwhere(~finite)[0, 0])
            self._not_finite(f"{crew.where(env)}: the reward is NaN or infinite")

    def _report(self, index: int, x: np.ndarray, inside: np.ndarray, crew: WorkerPool) -> None:
        path, leaf = self._leaves[index]
        finite = np.isfinite(x)
        place = tuple(np.argwhere(~inside if finite.all() else ~finite)[0].tolist())
        entry = f" at index {list(place[1:])}" if x.ndim > 1 else ""
        text = (
            f"{crew.where(place[0])}: {convert.where('observation', path)} holds {x[place]}{entry}"
        )
        limits = self._limits[index]
        assert limits
        low, high = (np.broadcast_to(bound, x.shape)[place] for bound in limits)
        outside = f"{text}, and its space goes from {low:.5g} to {high:.5g}."
        if not finite.all():
            self._not_finite(text)
        elif isinstance(leaf, Box):
            self._env_resources.tell(f"{outside} It is used as it is.", topic=f"bounds of {path}")
            self._limits[index] = _limits(leaf, None)
        else:
            crew.give_up(outside)

    def _not_finite(self, text: str) -> None:
        self._env_resources.first_nan = self._env_resources.first_nan or text
        self._env_resources.tell(f"{text}.", topic="not finite")


def _limits(leaf: Leaf, bounds: tuple[Any, Any] | None) -> tuple[Any, Any] | None:
    if not isinstance(leaf, Box):
        return leaf.lowest, leaf.highest
    if bounds is None:
        return None if leaf.dtype == "uint8" else (-_FINITE, _FINITE)
    low, high = (np.clip(np.asarray(bound, float), -_FINITE, _FINITE) for bound in bounds)
    return low - _SLACK * abs(low), high + _SLACK * abs(high)
