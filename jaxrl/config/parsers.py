"""Reads the value of a setting from text, from a file or from Python.

A parser raises a `ValueError` whose text completes the sentence "it must be ...".
"""

import ast
import functools
import json
import math
import numbers
import os
import re
import typing
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any, Literal

import numpy as np

from jaxrl.config import literals
from jaxrl.config.tables import merged, nested

_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9", "g": "e9"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def is_none(raw: Any) -> bool:
    """Returns whether `raw` is None, or one of the words for it."""
    return raw is None or (isinstance(raw, str) and raw.strip().lower() in ("none", "null"))


def count(raw: Any) -> int:
    """Reads a whole number, such as 1000000, 1e6, 1_000_000 or 1M."""
    text = str(raw).strip().lower()
    if text[-1:] in _SUFFIXES:
        text = text[:-1] + _SUFFIXES[text[-1]]
    try:
        number = Decimal(text)
        if number.copy_abs() < 2**63 and number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("a whole number, such as 64, 1e6 or 1M")


def number(raw: Any) -> float:
    """Reads a finite float."""
    if callable(raw):
        raise ValueError("a number. Give a schedule to the setting whose name ends in _schedule")
    try:
        if not isinstance(raw, bool) and math.isfinite(float(raw)):
            return float(raw)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a finite number, such as 0.5 or 3e-4")


def choice(raw: Any, choices: tuple[str, ...]) -> str:
    """Reads one of `choices`, in upper or lower case."""
    by_lower_case = {option.lower(): option for option in choices}
    text = str(raw).strip().lower()
    if text not in by_lower_case:
        raise ValueError(f"one of {', '.join(choices)}")
    return by_lower_case[text]


def sizes(raw: Any) -> tuple[int, ...]:
    """Reads layer widths, such as 64, "64,64", "64x64", "[64,64]", ["64", "64"] or (64, 64)."""
    parts = raw if isinstance(raw, list | tuple) else [raw]
    words = [word for part in parts for word in re.findall(r"[^][,x\s]+", str(part))]
    try:
        found = tuple(count(word) for word in words)
        if all(size > 0 for size in found):
            return found
    except ValueError:
        pass
    raise ValueError("a list of layer widths above 0, such as 64,64")


def path(raw: Any) -> str:
    """Reads the path of a file or a folder, and expands a leading `~`."""
    if not isinstance(raw, str | os.PathLike) or not os.fspath(raw) or "\0" in os.fspath(raw):
        raise ValueError("a path, as text")
    return os.path.expanduser(raw)


def names(raw: Any) -> tuple[str, ...]:
    """Reads a list of names, such as "a,b", "a b", ["a", "b"] or "none"."""
    if raw is None:
        return ()
    parts = raw if isinstance(raw, list | tuple) else [raw]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("a list of names")
    words = [word for part in parts for word in part.replace(",", " ").split()]
    return tuple(word for word in dict.fromkeys(words) if not is_none(word))


def plain(value: Any) -> Any:
    """Returns a NumPy scalar as a Python one, which files can hold, and all else unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def literal(text: str) -> Any:
    """Reads a Python or JSON literal. Other text stays text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        try:
            return json.loads(text) if text.startswith(("{", "[")) else text
        except ValueError:
            return text
    return value if isinstance(value, numbers.Real | str | list | tuple | dict) else text


def can_read(kind: Any) -> bool:
    """Returns whether a setting of this type needs no parser of its own."""
    if typing.get_origin(kind) is Literal:
        return all(isinstance(option, str) for option in typing.get_args(kind))
    return kind in list(BY_TYPE)


def _text(raw: Any) -> str:
    if not isinstance(raw, str):
        raise ValueError("text")
    return raw


def switch(raw: Any) -> bool:
    """Reads true or false."""
    value = _WORDS.get(raw.strip().lower()) if isinstance(raw, str) else raw
    if not isinstance(value, bool | np.bool_):
        raise ValueError("true or false")
    return bool(value)


def _keywords(raw: Any) -> dict[str, Any]:
    """Reads a mapping, or the `name=value` and `table.name=value` words of a flag."""
    if raw is None:  # This is how YAML gives a table with nothing in it.
        return {}
    if isinstance(raw, Mapping):
        return {str(name): literals.restored(plain(value)) for name, value in raw.items()}
    words = raw if isinstance(raw, list | tuple) else [raw]
    pairs = [str(word).partition("=") for word in words]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("name=value pairs, such as max_episode_steps=200")
    return functools.reduce(merged, (nested(name, literal(text)) for name, _, text in pairs), {})


BY_TYPE: dict[Any, Callable[[Any], Any]] = {
    int: count,
    float: number,
    str: _text,
    bool: switch,
    tuple[str, ...]: names,
    tuple[int, ...]: sizes,
    dict[str, Any]: _keywords,
}
