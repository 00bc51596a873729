"""Settings: how one is declared, and how flags, files and Python give it a value.

Settings are the fields of frozen dataclasses, which may nest. Each has one flat name.
"""

import ast
import dataclasses
import functools
import json
import math
import numbers
import os
import re
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, TypeVar

import jax
import numpy as np

from jaxrl import objects
from jaxrl.errors import Mistakes, UsageError, suggest

T = TypeVar("T")
Values = dict[str, Any]

_MOST_HINTS = 100  # finding the nearest name is slow
_SUFFIXES = {"k": "e3", "m": "e6", "b": "e9", "g": "e9"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class Needs:
    """When a run uses a setting. `test` sees every setting and the facts about the env."""

    description: str
    test: Callable[[Mapping[str, Any]], bool]


@dataclass(frozen=True)
class Setting:
    """One declared setting."""

    name: str
    kind: Any
    optional: bool
    default: Any
    help: str
    least: float | None = None
    above: float | None = None
    most: float | None = None
    needs: Needs | None = None
    replaces: str | None = None
    parser: Callable[[Any], Any] | None = None  # in place of the one for `kind`
    metavar: str | None = None
    shapes_policy: bool = False  # whether a run that starts from a policy must share it
    borrows: str | None = None  # it names a policy, whose tensors with this prefix a run takes
    caveat: Callable[[Mapping[str, Any]], str | None] | None = None  # from the settings in use

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.kind) if typing.get_origin(self.kind) is Literal else ()

    def parse(self, given: Any) -> Any:
        """The checked value of `given`, which may be text, as a flag's value is."""
        if self.optional and (given is None or (isinstance(given, str) and _is_none(given))):
            return None
        if self.kind is float and isinstance(given, jax.core.Tracer):
            return given
        try:
            read = self.parser or _PARSERS.get(self.kind)
            value = read(given) if read else _choice(given, self.choices)
            self._check_range(value)
        except UsageError:
            raise
        except ValueError as error:
            shown = text if len(text := repr(given)) < 200 else f"{text[:200]}..."
            raise UsageError(f"{self.name} = {shown}: it must be {error}.") from None
        return value

    def _check_range(self, value: Any) -> None:
        if self.least is not None and value < self.least:
            raise ValueError(f"at least {self.least}")
        if self.above is not None and value <= self.above:
            raise ValueError(f"above {self.above}")
        if self.most is not None and value > self.most:
            raise ValueError(f"at most {self.most}")


def setting(default: Any, help: str, **rules: Any) -> Any:
    """Declares a dataclass field as a setting. `rules` are the later fields of `Setting`."""
    metadata = {"setting": {"default": default, "help": help, **rules}}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


def one_of(chooser: str, options: Mapping[str, Any]) -> Any:
    """Declares a field that holds the one of these dataclasses which the setting `chooser` names.

    The settings of them all are declared, and each is used only with an option that has it.
    """
    return dataclasses.field(metadata={"one_of": (chooser, options)})


def chosen_options(cls: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The name and class of what each `one_of` field of `cls` would hold."""
    fields = (x.metadata["one_of"] for x in dataclasses.fields(cls) if "one_of" in x.metadata)
    names = ((values.get(chooser, declared(cls)[chooser].default), x) for chooser, x in fields)
    return {name: options[name] for name, options in names}


def parse(known: Mapping[str, Setting], given: Mapping[str, Any]) -> Values:
    """The checked values, or a `UsageError` with a line for each mistake."""
    mistakes = Mistakes()
    values = parse_sound(known, given, mistakes)
    mistakes.report()
    return values


def parse_sound(
    known: Mapping[str, Setting], given: Mapping[str, Any], mistakes: Mistakes, where: str = ""
) -> Values:
    """The checked values that hold no mistake."""
    values = {}
    for name, value in given.items():
        with mistakes.noted(where):
            if name not in known:
                hint = suggest(name, known) if len(mistakes.lines) < _MOST_HINTS else ""
                raise UsageError(f"unknown setting {name!r}.{hint}")
            values[name] = known[name].parse(value)
    return values


def override(known: Mapping[str, Setting], under: Values, over: Values) -> Values:
    """`over` laid on `under`. Tables are merged, and a setting drops the one that it replaces."""
    replaced = {known[name].replaces for name, value in over.items() if value is not None}
    return merged({name: x for name, x in under.items() if name not in replaced}, over)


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


def leaf() -> Any:
    """Declares a field of a `pytree` that holds arrays, or by default None."""
    return dataclasses.field(default=None, metadata={"leaf": True})


def pytree(cls: type[T]) -> type[T]:
    """Registers a dataclass as a pytree whose floats are leaves and whose sizes are static."""
    kinds = typing.get_type_hints(cls)
    leaves = [
        name
        for name, kind in kinds.items()
        if kind in (float, float | None) or any(map(is_pytree, (kind, *typing.get_args(kind))))
    ]
    leaves += [x.name for x in dataclasses.fields(cls) if "leaf" in x.metadata]  # type: ignore[arg-type]
    cls._has_leaves = True  # type: ignore[attr-defined]
    static = [name for name in kinds if name not in leaves]
    return jax.tree_util.register_dataclass(cls, data_fields=leaves, meta_fields=static)


def is_pytree(thing: Any) -> bool:
    """Whether `pytree` has registered it, or its class."""
    return hasattr(thing, "_has_leaves")


def declared(*classes: Any) -> dict[str, Setting]:
    """The settings of some dataclasses and of those nested in them, by flat name."""
    found = {}
    for field in (field for cls in classes for field in dataclasses.fields(cls)):
        if "setting" in field.metadata:
            kind, *rest = _alternatives(field.type)
            found[field.name] = Setting(field.name, kind, bool(rest), **field.metadata["setting"])
        elif dataclasses.is_dataclass(field.type):
            found.update(declared(field.type))
        elif "one_of" in field.metadata:
            found.update(_of_options(*field.metadata["one_of"]))
    return found


def _of_options(chooser: str, options: Mapping[str, Any]) -> dict[str, Setting]:
    def joined(owners: dict[str, Setting]) -> Setting:
        def test(s: Mapping[str, Any]) -> bool:
            own = owners.get(s[chooser])
            return bool(own and (not own.needs or own.needs.test(s)))

        first = next(iter(owners.values()))
        said = [f"{chooser} = {' or '.join(owners)}"] * (len(owners) < len(options))
        said += [first.needs.description] if first.needs else []
        return dataclasses.replace(first, needs=Needs(", and ".join(said), test) if said else None)

    each = {option: declared(cls) for option, cls in options.items()}
    return {
        name: joined({option: own[name] for option, own in each.items() if name in own})
        for name in declared(*options.values())
    }


def build(cls: Any, values: Mapping[str, Any], **fixed: Any) -> Any:
    """An instance of `cls` from flat, parsed values. `fixed` gives fields that are no settings."""
    given = dict(fixed)
    for field in dataclasses.fields(cls):
        if "setting" in field.metadata:
            if field.name in values:
                fixed[field.name] = values[field.name]
        elif "one_of" in field.metadata:
            (option,) = chosen_options(cls, values).values()
            fixed[field.name] = build(option, values, **given)
        elif field.name not in fixed:
            fixed[field.name] = build(field.type, values)
    return cls(**fixed)


def flatten(instance: Any) -> Values:
    """The inverse of `build`."""
    values = {}
    for field in dataclasses.fields(instance):
        if "setting" in field.metadata:
            values[field.name] = getattr(instance, field.name)
        elif dataclasses.is_dataclass(field.type) or "one_of" in field.metadata:
            values.update(flatten(getattr(instance, field.name)))
    return values


def _alternatives(kind: Any) -> tuple[Any, ...]:
    """`(X, None)` for `X | None`, else `(kind,)`."""
    return typing.get_args(kind) if type(None) in typing.get_args(kind) else (kind,)


def _is_none(text: str) -> bool:
    return text.strip().lower() in ("none", "null")


def count(given: Any) -> int:
    """Reads 1000000, 1e6, 1_000_000 and 1M alike."""
    text = str(given).strip().lower()
    if text[-1:] in _SUFFIXES:
        text = text[:-1] + _SUFFIXES[text[-1]]
    try:
        number = Decimal(text)
        if number.copy_abs() < 2**63 and number == number.to_integral_value():
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError("a whole number, such as 64, 1e6 or 1M")


def number(given: Any) -> float:
    try:
        if not isinstance(given, bool) and math.isfinite(float(given)):
            return float(given)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError("a finite number, such as 0.5 or 3e-4")


def _switch(given: Any) -> bool:
    value = _WORDS.get(given.strip().lower()) if isinstance(given, str) else given
    if not isinstance(value, bool | np.bool_):
        raise ValueError("true or false")
    return bool(value)


def _choice(given: Any, choices: tuple[str, ...]) -> str:
    if (text := str(given).strip().lower()) not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return text


def sizes(given: Any) -> tuple[int, ...]:
    """Reads 64, "64,64", "64x64", "[64,64]", ["64", "64"] and (64, 64)."""
    parts = given if isinstance(given, list | tuple) else [given]
    words = [word for part in parts for word in re.findall(r"[^][,x\s]+", str(part))]
    try:
        found = tuple(count(word) for word in words)
        if all(size > 0 for size in found):
            return found
    except ValueError:
        pass
    raise ValueError("a list of layer widths above 0, such as 64,64")


def _path(given: Any) -> str:
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in os.fspath(given):
        raise ValueError("a path, as text")
    return os.path.expanduser(given)


def names(given: Any) -> tuple[str, ...]:
    """Reads "a,b", "a b", ["a", "b"] and "none"."""
    parts = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError("a list of names")
    words = [word for part in parts for word in part.replace(",", " ").split()]
    return tuple(word for word in dict.fromkeys(words) if not _is_none(word))


def _keywords(given: Any) -> dict[str, Any]:
    """Reads a mapping, or the `name=value` and `table.name=value` words of a flag."""
    if given is None:  # a table with nothing in it, in YAML
        return {}
    if isinstance(given, Mapping):
        return {str(name): objects.restored(plain(value)) for name, value in given.items()}
    words = given if isinstance(given, list | tuple) else [given]
    pairs = [str(word).partition("=") for word in words]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("name=value pairs, such as max_episode_steps=200")
    return functools.reduce(merged, (nested(name, literal(text)) for name, _, text in pairs), {})


def plain(value: Any) -> Any:
    """NumPy's scalars as Python's, which files can hold."""
    return value.item() if isinstance(value, np.generic) else value


def literal(text: str) -> Any:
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


_PARSERS: dict[Any, Callable[[Any], Any]] = {
    int: count,
    float: number,
    str: _path,
    tuple[str, ...]: names,
    bool: _switch,
    tuple[int, ...]: sizes,
    dict[str, Any]: _keywords,
}
