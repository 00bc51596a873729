"""Settings: how one is declared, and how flags, files and Python give it a value.

Settings are the fields of frozen dataclasses, which may nest. Each has one flat name.
"""

import dataclasses
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import jax

from jaxrl.config.parsers import (
    _PARSERS,
    _choice,
    _is_none,
)
from jaxrl.config.tables import Values, merged
from jaxrl.errors import ErrorCollector, UsageError, suggest

T = TypeVar("T")

_MAX_HINTS = 100  # finding the nearest name is slow


@dataclass(frozen=True)
class Condition:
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
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    needs: Condition | None = None
    replaces: str | None = None
    parser: Callable[[Any], Any] | None = None  # in place of the one for `kind`
    metavar: str | None = None
    shapes_policy: bool = False  # whether a run that starts from a policy must share it
    env_specific: bool = False  # whether it means nothing to another env than the run's own
    sweepable: bool = True
    affects_memory: bool = False  # whether lowering it lets a run fit in less memory
    stored_if_set: bool = False  # whether a config leaves it out while it has its default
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
        if self.ge is not None and value < self.ge:
            raise ValueError(f"at least {self.ge}")
        if self.gt is not None and value <= self.gt:
            raise ValueError(f"above {self.gt}")
        if self.le is not None and value > self.le:
            raise ValueError(f"at most {self.le}")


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
    mistakes = ErrorCollector()
    values = parse_valid(known, given, mistakes)
    mistakes.raise_if_any()
    return values


def parse_valid(
    known: Mapping[str, Setting],
    given: Mapping[str, Any],
    mistakes: ErrorCollector,
    where: str = "",
) -> Values:
    """The checked values that hold no mistake."""
    values = {}
    for name, value in given.items():
        with mistakes.noted(where):
            if name not in known:
                hint = suggest(name, known) if len(mistakes.lines) < _MAX_HINTS else ""
                raise UsageError(f"unknown setting {name!r}.{hint}")
            values[name] = known[name].parse(value)
    return values


def override(known: Mapping[str, Setting], under: Values, over: Values) -> Values:
    """`over` laid on `under`. Tables are merged, and a setting drops the one that it replaces."""
    replaced = {known[name].replaces for name, value in over.items() if value is not None}
    return merged({name: x for name, x in under.items() if name not in replaced}, over)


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
        return dataclasses.replace(
            first, needs=Condition(", and ".join(said), test) if said else None
        )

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
