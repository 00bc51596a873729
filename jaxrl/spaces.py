"""What an env's observations and actions look like."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Discrete:
    """The integers from `start` to `start + n - 1`."""

    n: int
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> str:
        return "int32"

    def to_env(self, action: Any) -> Any:
        """The env's action for a policy's, which counts from 0."""
        return action + self.start


@dataclass(frozen=True)
class Box:
    """Arrays of one shape. Actions have flat bounds, and images have a `layout`."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    layout: Literal["CHW", "HWC"] | None = None

    @classmethod
    def bounded(cls, shape: tuple[int, ...], low: Any, high: Any) -> "Box":
        """A space of actions, from bounds that broadcast to `shape`."""
        low, high = (tuple(np.broadcast_to(b, shape).ravel().tolist()) for b in (low, high))
        return cls(tuple(shape), low=low, high=high)

    def to_env(self, action: Any) -> Any:
        """The env's action for a policy's, which may lie outside the bounds."""
        low, high = (np.array(b, self.dtype).reshape(self.shape) for b in (self.low, self.high))
        return action.clip(low, high)


Space = Discrete | Box
_KINDS = {"Discrete": Discrete, "Box": Box}


@dataclass(frozen=True)
class EnvSpec:
    """All that an agent knows about an env."""

    observation: Space
    action: Space

    def to_json(self) -> dict[str, Any]:
        return {
            name: {"kind": type(space).__name__, **dataclasses.asdict(space)}
            for name, space in vars(self).items()
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "EnvSpec":
        def space(kind: str, **fields: Any) -> Any:
            hashable = {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}
            return _KINDS[kind](**hashable)

        return cls(**{name: space(**fields) for name, fields in stored.items()})
