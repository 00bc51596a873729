"""Values that TOML and JSON cannot hold, in the tables of options that users give their envs.

A Python literal, such as None or a tuple, is stored as `{"$python": "(84, 84)"}`. Of any other
object only a note is kept, `{"$not_stored": "DataFrame"}`, which is read back as `Missing`.
"""

import ast
import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_LITERAL, _ABSENT = "$python", "$not_stored"
_UNREADABLE = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)


@dataclass(frozen=True)
class Missing:
    """Stands for an object that was given in Python."""

    kind: str


def stored(value: Any) -> Any:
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
    """The inverse of `stored`. It changes no table or list that holds no note."""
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
    """Where a table holds something that was not stored, and what that was."""
    if isinstance(value, Missing):
        yield f"{path} (a {value.kind})"
    elif type(value) in (dict, list):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from missing(part, f"{path}.{key}")


def filled(value: Any, source: Any) -> Any:
    """With what `source` holds at each place where something is `Missing`."""
    if type(value) is dict and type(source) is dict:
        return {key: filled(part, source.get(key, part)) for key, part in value.items()}
    return source if any(missing(value, "")) else value


def identity(value: Any) -> str:
    """Text that is equal for equal literals, and for one and the same object."""
    if type(value) is dict:
        return repr({key: identity(part) for key, part in value.items()})
    if type(value) in (list, tuple):
        return repr(list(map(identity, value)))
    return repr(value) if is_literal(value) or type(value) is float else f"<{id(value)}>"


def is_literal(value: Any) -> bool:
    """Whether `ast.literal_eval` reads its `repr`."""
    if type(value) is dict:
        return all(map(is_literal, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(is_literal, value))
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (str, bytes, bool, int)


def name_of(value: Any) -> str:
    """That of a class or function, or else of the value's class."""
    with contextlib.suppress(Exception):
        if isinstance(name := getattr(value, "func", value).__name__, str):
            return name
    return type(value).__name__
