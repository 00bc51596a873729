"""Stores the values in `env_kwargs` and similar tables that TOML and JSON cannot hold.

A Python literal, such as None or a tuple, is stored as `{"$python": "(84, 84)"}`. For any other
object only a note is stored, `{"$not_stored": "DataFrame"}`, which is read back as `Missing`.
"""

import ast
import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_LITERAL = "$python"
_ABSENT = "$not_stored"
_UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


@dataclass(frozen=True)
class Missing:
    """A placeholder for an object that was given in Python and could not be stored."""

    kind: str


def stored(value: Any) -> Any:
    """Returns `value` in a form that TOML and JSON can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    kind = type(value)
    if kind in (str, bool, float) or (kind is int and abs(value) < 2**63):
        return value
    if kind is list:
        return [stored(part) for part in value]
    is_table = kind is dict and all(type(key) is str for key in value)
    if is_table and value.keys() not in ({_LITERAL}, {_ABSENT}):
        return {key: stored(part) for key, part in value.items()}
    if is_literal(value):
        return {_LITERAL: repr(value)}
    return {_ABSENT: value.kind if kind is Missing else name_of(value)}


def restored(value: Any) -> Any:
    """Undoes `stored`. A table or list that needs no change is returned as the same object."""
    if type(value) is list:
        parts = [restored(part) for part in value]
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if type(value) is not dict:
        return value
    if value.keys() == {_ABSENT}:
        return Missing(str(value[_ABSENT]))
    if value.keys() == {_LITERAL}:
        try:
            return ast.literal_eval(value[_LITERAL])
        except _UNREADABLE:
            raise ValueError(f"a table whose {_LITERAL} is a Python literal") from None
    table = {key: restored(part) for key, part in value.items()}
    return value if all(table[key] is part for key, part in value.items()) else table


def missing(value: Any, path: str) -> Iterator[str]:
    """Yields the path and the type of each `Missing` in `value`, which itself lies at `path`."""
    if isinstance(value, Missing):
        yield f"{path} (a {value.kind})"
    elif type(value) in (dict, list):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, part in items:
            yield from missing(part, f"{path}.{key}")


def filled(value: Any, source: Any) -> Any:
    """Returns `value` with each `Missing` replaced by what `source` holds at the same place."""
    if type(value) is dict and type(source) is dict:
        return {key: filled(part, source.get(key, part)) for key, part in value.items()}
    return source if any(missing(value, "")) else value


def identity(value: Any) -> str:
    """Returns a text by which to compare values: literals by value, other objects by identity."""
    if type(value) is dict:
        return repr({key: identity(part) for key, part in value.items()})
    if type(value) in (list, tuple):
        return repr(list(map(identity, value)))
    return repr(value) if is_literal(value) or type(value) is float else f"<{id(value)}>"


def is_literal(value: Any) -> bool:
    """Returns whether `ast.literal_eval` can read the value's `repr`."""
    if type(value) is dict:
        return all(map(is_literal, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (str, bytes, bool, int)


def name_of(value: Any) -> str:
    """Returns the name of a class or function, and for any other value the name of its class."""
    with contextlib.suppress(Exception):
        name = getattr(value, "func", value).__name__  # a `functools.partial` has `func`
        if isinstance(name, str):
            return name
    return type(value).__name__
