"""Nested tables of values, such as `env_kwargs`."""

from collections.abc import Mapping
from typing import Any

Values = dict[str, Any]


def merged(under: Values, over: Values) -> Values:
    """`over` laid on `under`, in nested tables too."""
    both = [n for n, x in over.items() if type(x) is dict and type(under.get(n)) is dict]
    return under | over | {name: merged(under[name], over[name]) for name in both}


def nested(path: str, value: Any) -> Values:
    """`{"a": {"b": value}}` for the path "a.b"."""
    head, dot, rest = path.partition(".")
    return {head: nested(rest, value) if dot else value}


def by_path(table: Mapping[Any, Any], prefix: str = "") -> Values:
    """The values of nested tables, under paths such as "a.b"."""
    found: Values = {}
    for name, x in table.items():
        found |= (
            by_path(x, f"{prefix}{name}.") if isinstance(x, Mapping) else {f"{prefix}{name}": x}
        )
    return found


def without(table: Values, path: str) -> Values:
    """The table less what stands at a path such as "a.b"."""
    head, dot, rest = path.partition(".")
    if dot and type(table.get(head)) is dict:
        return table | {head: without(table[head], rest)}
    return {name: x for name, x in table.items() if name != path}
