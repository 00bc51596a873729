"""What an env's observations and actions look like.

A value of a `Dict` space is a dict and one of a `Tuple` space a tuple, so both are pytrees. Env
workers import this module, so it must not import JAX.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.spaces.scaling import ENDLESS, STAND_IN, Scale


@dataclass(frozen=True)
class Discrete:
    """The integers from `start` to `start + n - 1`."""

    n: int
    start: int = 0
    env_dtype: str | None = field(default=None, compare=False)  # see `Box`
    dtype = "int32"

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def counts(self) -> tuple[int, ...]:
        """How many values each entry can take."""
        return (self.n,)

    @property
    def lowest(self) -> Any:
        return self.start

    @property
    def highest(self) -> Any:
        return self.start + self.n - 1

    def to_env(self, action: Any) -> Any:
        """The env's action for a policy's, which counts from 0."""
        return action + self.start


@dataclass(frozen=True)
class MultiDiscrete:
    """An array of `Discrete`s, whose `counts` and `starts` are flat."""

    shape: tuple[int, ...]
    counts: tuple[int, ...]
    starts: tuple[int, ...]
    ordered: bool = field(default=False, compare=False)  # whether the env declares a Box
    env_dtype: str | None = field(default=None, compare=False)  # see `Box`
    dtype = "int32"

    @classmethod
    def of(cls, counts: Any, starts: Any = 0) -> "MultiDiscrete":
        shape = np.shape(counts)
        return cls(shape, _flat(counts, shape), _flat(starts, shape))

    @property
    def lowest(self) -> Any:
        return np.array(self.starts, self.dtype).reshape(self.shape)

    @property
    def highest(self) -> Any:
        return self.lowest + np.reshape(self.counts, self.shape) - 1

    def to_env(self, action: Any) -> Any:
        return action + np.broadcast_to(self.lowest, action.shape)


@dataclass(frozen=True)
class MultiBinary:
    """An array of zeros and ones."""

    shape: tuple[int, ...]
    dtype = "int8"
    lowest, highest = 0, 1

    @property
    def counts(self) -> tuple[int, ...]:
        return (2,) * math.prod(self.shape)

    def to_env(self, action: Any) -> Any:
        return action.astype(self.dtype)


@dataclass(frozen=True)
class Box:
    """Arrays of one shape. Actions have flat bounds, and images have a `layout`."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    layout: str | None = None  # one of LAYOUTS
    white: float = 1.0  # the brightest pixel of a float image, or of a uint8 one that is `scaled`
    squashed: bool = False  # whether tanh, and not a clip, keeps actions inside the bounds
    scaled: bool = False  # whether the policy works in units that the bounds give
    integer: bool = False  # whether scaled actions are rounded
    # What the env's space takes as an action, if that is narrower than 32 bits.
    env_dtype: str | None = field(default=None, compare=False)

    @classmethod
    def bounded(cls, shape: tuple[int, ...], low: Any, high: Any) -> "Box":
        """A space of actions, from bounds that broadcast to `shape`."""
        return cls(tuple(shape), low=_flat(low, shape), high=_flat(high, shape))

    @property
    def is_bounded(self) -> bool:
        return all(abs(bound) < ENDLESS for bound in self.low + self.high)

    def bounds(self, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Those of actions that are batched to `shape`."""
        low, high = (np.array(b, self.dtype).reshape(self.shape) for b in (self.low, self.high))
        return np.broadcast_to(low, shape), np.broadcast_to(high, shape)

    @property
    def scale(self) -> Scale | None:
        """How a policy's actions become the env's, unless they are the same."""
        if not self.scaled and not self.squashed:
            return None
        low, high = (np.reshape(bound, self.shape) for bound in (self.low, self.high))
        return Scale(low, high, self.squashed, STAND_IN if self.scaled else ENDLESS)

    def to_env(self, action: Any) -> Any:
        """The env's action for a policy's, which is unbounded."""
        if scale := self.scale:
            action = scale.to_env(action)
        action = action.clip(*self.bounds(action.shape))
        return action.round().astype("int32") if self.integer else action

    def as_unit(self, action: Any) -> Any:
        """The env's action, with finite bounds scaled to -1 and 1."""
        if not self.scaled and not self.is_bounded:
            return action
        scale = dataclasses.replace(self, scaled=True, squashed=False).scale
        assert scale
        return scale.from_env(action.astype(self.dtype), margin=1e-3)

    def side(self, axis: str) -> int:
        """An image's size along one of S, C, H and W. It is 1 along an axis that it lacks."""
        return self.shape[self.layout.index(axis)] if self.layout and axis in self.layout else 1


@dataclass(frozen=True)
class Dict:
    """Spaces by name, sorted as JAX sorts a dict."""

    items: tuple[tuple[str, "Space"], ...]

    @classmethod
    def of(cls, parts: Mapping[str, "Space"]) -> "Dict":
        return cls(tuple(sorted(parts.items())))


@dataclass(frozen=True)
class StructuredAction(Dict):
    """An action that is a choice of `function`, and arguments of which each function uses some."""

    uses: tuple[tuple[str, ...], ...]  # by function
    points: tuple[tuple[str, str], ...]  # the arguments that are a row and a column, and of what

    @property
    def order(self) -> tuple[str, ...]:
        """That in which its parts are drawn."""
        return (FUNCTION, *dict.fromkeys(name for own in self.uses for name in own))

    @property
    def table(self) -> np.ndarray:
        """Whether each function uses each of the parts, in their `order`."""
        return np.array([[name in (FUNCTION, *own) for name in self.order] for own in self.uses])


@dataclass(frozen=True)
class Tuple:
    parts: tuple["Space", ...]


Choice = Discrete | MultiDiscrete | MultiBinary
Leaf = Choice | Box
Space = Leaf | Dict | Tuple
LAYOUTS = ("HW", "CHW", "HWC", "SCHW", "SHWC")  # S counts stacked frames
FUNCTION = "function"
_STRUCTURED = "Command"  # The stored name of a `StructuredAction`.
_LEAVES = {kind.__name__: kind for kind in (Discrete, MultiDiscrete, MultiBinary, Box)}


def children(space: Space) -> dict[Any, Space]:
    """By key or index. A leaf has none."""
    if isinstance(space, Dict):
        return dict(space.items)
    return dict(enumerate(space.parts)) if isinstance(space, Tuple) else {}


def leaves(space: Space, path: str = "") -> dict[str, Leaf]:
    """By their paths, such as `arm.camera` or `1.goal`. A lone leaf has the path ""."""
    if isinstance(space, Leaf):
        return {path: space}
    below = (leaves(part, joined(path, key)) for key, part in children(space).items())
    return {name: leaf for found in below for name, leaf in found.items()}


def joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def values(space: Space, value: Any) -> Iterator[Any]:
    """The parts of a value, in the order of `leaves`. Keys that the space lacks are skipped."""
    if isinstance(space, Leaf):
        yield value
    for key, part in children(space).items():
        yield from values(part, value[key])


def assemble(space: Space, parts: Iterable[Any]) -> Any:
    """The inverse of `values`."""
    if isinstance(space, Leaf):
        return next(iter(parts))
    parts = iter(parts)
    made = {key: assemble(part, parts) for key, part in children(space).items()}
    return made if isinstance(space, Dict) else tuple(made.values())


def apply(function: Callable[..., Any], space: Space, *trees: Any) -> Any:
    """The value whose parts are `function(leaf, *parts of the trees)`."""
    if isinstance(space, Leaf):
        return function(space, *trees)
    parts = zip(leaves(space).values(), *(values(space, tree) for tree in trees), strict=True)
    return assemble(space, (function(*own) for own in parts))


def changed(function: Callable[[str, Leaf], Space], space: Space, path: str = "") -> Space:
    """The space with `function(path, leaf)` in place of each leaf."""
    if isinstance(space, Leaf):
        return function(path, space)
    made = {key: changed(function, x, joined(path, key)) for key, x in children(space).items()}
    if isinstance(space, Dict):
        return dataclasses.replace(space, items=tuple(made.items()))
    return Tuple(tuple(made.values()))


def to_env(space: Space, action: Any) -> Any:
    """The env's action for a policy's, in NumPy or JAX arrays."""
    return apply(lambda leaf, part: leaf.to_env(part), space, action)


def from_env(space: Space, action: Any, margin: float = 2**-23) -> Any:
    """The inverse of `to_env`. It stays `margin` away from a bound that is never reached."""

    def one(leaf: Leaf, x: Any) -> Any:
        if not isinstance(leaf, Box):
            return (x - np.broadcast_to(leaf.lowest, x.shape)).astype("int32")
        return scale.from_env(x.astype(leaf.dtype), margin) if (scale := leaf.scale) else x

    return apply(one, space, action)


def zeros(space: Space, xp: Any, *lead: int) -> Any:
    """Values of the right shapes and dtypes, in arrays of the module `xp`."""
    return apply(lambda leaf: xp.zeros((*lead, *leaf.shape), leaf.dtype), space)


def boxes(space: Space) -> list[Box]:
    return [leaf for leaf in leaves(space).values() if isinstance(leaf, Box)]


def images(space: Space) -> list[Box]:
    return [box for box in boxes(space) if box.layout]


def choices(space: Space) -> int:
    """The size of an action mask: an entry for each value of each discrete part, or function."""
    if isinstance(space, StructuredAction):
        return len(space.uses)
    return sum(sum(leaf.counts) for leaf in leaves(space).values() if isinstance(leaf, Choice))


def size_in_bytes(space: Space) -> int:
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in leaves(space).values())


def to_json(space: Space) -> dict[str, Any]:
    kind: dict[str, Any] = {"kind": type(space).__name__}
    if isinstance(space, StructuredAction):
        kind |= {"kind": _STRUCTURED, "uses": space.uses, "points": space.points}
    if isinstance(space, Dict):
        return kind | {"items": {key: to_json(part) for key, part in space.items}}
    if isinstance(space, Tuple):
        return kind | {"parts": [to_json(part) for part in space.parts]}
    return kind | dataclasses.asdict(space)


def from_json(stored: Mapping[str, Any]) -> Space:
    if stored["kind"] == _STRUCTURED:
        uses, points = (tuple(map(tuple, stored[name])) for name in ("uses", "points"))
        return StructuredAction(
            Dict.of(children(from_json({**stored, "kind": "Dict"}))).items, uses, points
        )
    if stored["kind"] == "Dict":
        return Dict.of({key: from_json(part) for key, part in stored["items"].items()})
    if stored["kind"] == "Tuple":
        return Tuple(tuple(map(from_json, stored["parts"])))
    fields: dict[str, Any] = {
        k: tuple(x) if isinstance(x, list) else x for k, x in stored.items() if k != "kind"
    }
    return _LEAVES[stored["kind"]](**fields)


def _flat(x: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(np.broadcast_to(x, shape).ravel().tolist())
