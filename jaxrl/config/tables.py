"""Functions on nested tables of values, such as `env_kwargs`."""

from collections.abc import Mapping
from typing import Any

Values = dict[str, Any]


def merged(under: Values, over: Values) -> Values:
    """Merges two tables recursively. Where they differ, `over` wins."""
    both = [n for n, x in over.items() if type(x) is dict and type(under.get(n)) is dict]
    return under | over | {name: merged(under[name], over[name]) for name in both}


def nested(path: str, value: Any) -> Values:
    """Returns `{"a": {"b": value}}` for the path "a.b"."""
    head, dot, rest = path.partition(".")
    return {head: nested(rest, value) if dot else value}


def by_path(table: Mapping[Any, Any], prefix: str = "") -> Values:
    """Flattens nested tables into one, whose keys are paths such as "a.b"."""
    found: Values = {}
    for name, x in table.items():
        if isinstance(x, Mapping):
            found |= by_path(x, f"{prefix}{name}.")
        else:
            found[f"{prefix}{name}"] = x
    return found


def without(table: Values, path: str) -> Values:
    """Returns a copy of the table without the entry at a path such as "a.b"."""
    head, dot, rest = path.partition(".")
    if dot and type(table.get(head)) is dict:
        return table | {head: without(table[head], rest)}
    return {name: x for name, x in table.items() if name != path}
