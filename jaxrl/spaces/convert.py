"""Reads the spaces of Gymnasium, gym and gymnax, which it tells apart by their classes' names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.errors import UsageError
from jaxrl.spaces import LAYOUTS, Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple")
_TEXT = ("Text", "MissionSpace")
_USUAL_CHANNELS = 4  # at most
_SMALLEST_SIDE = 16  # of a table of numbers that passes for a grey image
_LARGEST_INTEGER = 2**31 - 128  # the last float32 that is an int32


def kind(space: Any) -> str:
    names = [cls.__name__ for cls in type(space).__mro__]
    return next((name for name in names if name in _KINDS + _TEXT), names[0])


def observations(space: Any, layout: str | None = None, path: str = "") -> Space:
    """`layout` is the setting `image_layout`. A dict's text and empty arrays are left out."""
    name = kind(space)
    if name == "Box":
        return numbers_or_image(space, layout, path)
    if name == "Dict":
        kept = {key: part for key, part in space.spaces.items() if not _says_nothing(part)}
        return _dict({k: observations(x, layout, spaces.joined(path, k)) for k, x in kept.items()})
    if name == "Tuple" and len(space.spaces):
        parts = enumerate(space.spaces)
        return Tuple(tuple(observations(x, layout, spaces.joined(path, i)) for i, x in parts))
    return _choice(space, where("observation", path))


def left_out(space: Any, path: str = "") -> list[str]:
    """The paths of what `observations` leaves out."""
    if kind(space) not in ("Dict", "Tuple"):
        return [path] if _says_nothing(space) else []
    parts = space.spaces.items() if kind(space) == "Dict" else enumerate(space.spaces)
    return [found for key, x in parts for found in left_out(x, spaces.joined(path, key))]


def actions(space: Any, path: str = "") -> Space:
    name = kind(space)
    if name == "Dict":
        return _dict({k: actions(x, spaces.joined(path, k)) for k, x in space.spaces.items()})
    if name == "Tuple" and len(space.spaces):
        return Tuple(tuple(actions(x, spaces.joined(path, i)) for i, x in enumerate(space.spaces)))
    leaf = _box_of_actions(space) if name == "Box" else _choice(space, where("action", path))
    dtype = np.dtype(getattr(space, "dtype", None) or leaf.dtype)
    if isinstance(leaf, MultiBinary) or np.can_cast(leaf.dtype, dtype):
        return leaf
    return dataclasses.replace(leaf, env_dtype=dtype.name)


def _box_of_actions(space: Any) -> Box | MultiDiscrete:
    low, high = (np.broadcast_to(b, space.shape).astype(float) for b in (space.low, space.high))
    if np.dtype(space.dtype).kind == "f":
        return Box.bounded(space.shape, low, high)
    low, high = (x.clip(-_LARGEST_INTEGER, _LARGEST_INTEGER).astype(int) for x in (low, high))
    return dataclasses.replace(MultiDiscrete.of(high - low + 1, low), ordered=True)


def inside_float32(space: Space) -> Space:
    """With bounds that are rounded inwards, since the nearest float32 may lie outside."""

    def one(path: str, leaf: spaces.Leaf) -> spaces.Leaf:
        if not isinstance(leaf, Box):
            return leaf
        with np.errstate(over="ignore"):
            low, high = np.array(leaf.low, np.float32), np.array(leaf.high, np.float32)
        low = np.where(low < np.array(leaf.low), np.nextafter(low, high), low)
        high = np.where(high > np.array(leaf.high), np.nextafter(high, low), high)
        return dataclasses.replace(leaf, low=tuple(low.tolist()), high=tuple(high.tolist()))

    return spaces.changed(one, space)


def where(what: str, path: str) -> str:
    return f"the {what}'s {path!r}" if path else f"the {what}"


def _says_nothing(space: Any) -> bool:
    return kind(space) in _TEXT or (kind(space) == "Box" and 0 in space.shape)


def _dict(parts: Mapping[Any, Space]) -> Dict:
    if not parts or not all(isinstance(key, str) for key in parts):
        raise UsageError(
            f"a Dict space needs arrays under keys that are text, but it has {list(parts)}."
        )
    made = Dict.of(parts)
    if len(spaces.leaves(made)) < sum(len(spaces.leaves(part)) for part in parts.values()):
        raise UsageError(f"two parts of a Dict space have one path. Rename one of {list(parts)}.")
    return made


def _choice(space: Any, what: str) -> spaces.Choice:
    name, start = kind(space), getattr(space, "start", 0)
    if name == "Discrete":
        return Discrete(int(space.n), int(start))
    if name == "MultiDiscrete":
        return MultiDiscrete.of(np.asarray(space.nvec), start)
    if name == "MultiBinary":
        return MultiBinary(tuple(map(int, space.shape)))
    raise UsageError(
        f"the space of {what} is {space!r:.200}, and jaxrl takes {', '.join(_KINDS)}. Add a "
        "wrapper that turns it into one of those."
    )


def numbers_or_image(space: Any, asked: str | None, path: str) -> Box:
    shape, dtype = tuple(map(int, space.shape)), np.dtype(space.dtype)
    stored = "uint8" if dtype == np.uint8 else "float32"
    if len(shape) < 2 or asked == "flat":
        return Box(shape, stored)
    low, high = float(np.min(space.low)), float(np.max(space.high))
    bytes_ = (low, high) == (0, 255)
    layout = asked.upper() if asked and len(asked) == len(shape) else None
    if not layout and (
        dtype == np.uint8 or bytes_ or (dtype.kind == "f" and (low, high) == (0, 1))
    ):
        layout = _layout(shape, path)
    if not layout:
        return Box(shape, stored)
    if dtype == np.uint8 and 0 < high < 255:
        return Box(shape, "uint8", layout=layout, white=high, scaled=True)
    if dtype == np.uint8 or (bytes_ and dtype.kind != "f"):
        return Box(shape, "uint8", layout=layout)
    return Box(shape, layout=layout, white=255.0 if bytes_ else 1.0)


def _layout(shape: tuple[int, ...], path: str) -> str | None:
    """The channels are at the end that is shorter than the other two sides."""
    if len(shape) == 2:
        return "HW" if min(shape) >= _SMALLEST_SIDE else None
    if len(shape) > max(map(len, LAYOUTS)):
        return None
    stack, (first, middle, last) = "S" * (len(shape) - 3), shape[-3:]
    if first < min(middle, last) and (last > _USUAL_CHANNELS or last == middle):
        return f"{stack}CHW"
    if last < min(first, middle) and (first > _USUAL_CHANNELS or first == middle):
        return f"{stack}HWC"
    raise UsageError(
        f"{where('observation', path)} has shape {shape}, which does not show where its channels "
        f"are. Set image_layout to {stack.lower()}hwc or {stack.lower()}chw, or to flat if it is "
        "no image."
    )
