"""The base class of everything that has settings and is passed to compiled code."""

import copy
import dataclasses
import inspect
import typing
from typing import Any, ClassVar, Self, dataclass_transform

from jaxrl.config import fields, parsers, schedules
from jaxrl.config.fields import setting
from jaxrl.config.tables import Values
from jaxrl.errors import UsageError


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Settings:
    """A group of settings. Every subclass is a frozen dataclass and a pytree, with no decorator.

    Declare each setting as a field with `setting`. A field whose type is another `Settings` class
    nests that group, and its settings keep their flat names. A subclass may give an inherited
    setting a new default with a plain value, or declare it anew.

    Attributes:
        title: The group's heading in `--help`. It defaults to the class's name.
    """

    title: ClassVar[str]

    def __init_subclass__(cls, is_copy: bool = False) -> None:
        if is_copy:  # It is being unpickled, and is still empty.
            return
        if "title" not in vars(cls):
            cls.title = cls.__name__
        _complete_declarations(cls)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        fields.pytree(cls)
        fields.declared(cls)  # This reports an author's errors where the class is defined.

    def __new__(cls, **arguments: Any) -> Self:
        instance = super().__new__(cls)
        object.__setattr__(instance, "_argument_names", tuple(arguments))
        return instance


def arguments_of(instance: Settings) -> Values:
    """Returns the arguments that an instance was made with. Nested groups are flattened."""
    values: Values = {}
    for name in vars(instance)["_argument_names"]:
        value = getattr(instance, name)
        values |= arguments_of(value) if isinstance(value, Settings) else {name: value}
    return values


def _complete_declarations(cls: type) -> None:
    """Turns plain defaults into settings, and adds schedules and the defaults of nested groups."""
    inherited = getattr(cls, "__dataclass_fields__", {})
    kinds = typing.get_type_hints(cls)
    inherited_settings = fields.declared(*filter(dataclasses.is_dataclass, cls.__bases__))
    class_variables = [
        name for name, x in inherited.items() if typing.get_origin(x.type) is ClassVar
    ]
    names = list(inspect.get_annotations(cls))
    names += [name for name in vars(cls) if name not in names]
    annotations: dict[str, Any] = {}
    for name in names:
        value = vars(cls).get(name, dataclasses.MISSING)
        if name not in kinds:
            if isinstance(value, dataclasses.Field):
                usual = type(value.metadata.get("setting", {}).get("default", 0.0)).__name__
                raise UsageError(f"{cls.__name__}.{name} needs a type, as in `{name}: {usual}`.")
            if name in inherited_settings and not isinstance(value, property):
                raise UsageError(
                    f"{cls.__name__}.{name} would have no effect, since that setting belongs to a "
                    f"group. Write defaults = {{{name!r}: {value!r}}}."
                )
            continue
        kind = kinds[name]
        if typing.get_origin(kind) is ClassVar or name in class_variables:
            if isinstance(value, dataclasses.Field):
                raise UsageError(f"{cls.__name__}.{name} hides a class variable. Rename it.")
            annotations[name] = ClassVar[Any]
            continue
        annotations[name] = kind
        field = _as_field(cls, name, kind, value, inherited.get(name))
        setattr(cls, name, field)
        declaration = field.metadata.get("setting", {})
        is_schedule = declaration.get("metavar") == "SCHEDULE"
        if name.endswith(schedules.SUFFIX) and not is_schedule:
            raise UsageError(
                f"{cls.__name__}.{name} has a name that is kept for schedules. Rename it, or give "
                "a float setting schedule=True."
            )
        if declaration.get("schedule"):
            if kind not in (float, float | None):
                raise UsageError(f"{cls.__name__}.{name} has a schedule, so it must be a float.")
            annotations[name + schedules.SUFFIX] = schedules.Schedule
            setattr(cls, name + schedules.SUFFIX, schedules.declare(name, declaration))
    cls.__annotations__ = annotations


def _as_field(
    cls: type, name: str, kind: Any, value: Any, inherited: dataclasses.Field[Any] | None
) -> Any:
    """Returns the dataclass field for what a class's body has assigned to `name`."""
    if inherited and "setting" not in inherited.metadata and not fields.is_pytree(kind):
        raise UsageError(f"{cls.__name__}.{name} hides a part of its base class. Rename it.")
    if not inherited and any(name in vars(base) for base in cls.__mro__[1:]):
        raise UsageError(f"{cls.__name__}.{name} hides an attribute of its base class. Rename it.")
    if isinstance(value, dataclasses.Field):
        return copy.copy(value)
    if fields.is_pytree(kind):
        if value is not dataclasses.MISSING:
            raise UsageError(
                f"{cls.__name__}.{name} is a group of settings, and takes no value. Give new "
                "defaults by name, as in defaults = {'lr': 1e-3}."
            )
        return dataclasses.field(default_factory=kind)
    if value is dataclasses.MISSING:
        raise UsageError(f"{cls.__name__}.{name} needs a default: {name} = setting(DEFAULT, HELP).")
    if inherited:
        return setting(**{**inherited.metadata["setting"], "default": value, "schedule": False})
    if any(map(parsers.can_read, (kind, *typing.get_args(kind)[:1]))):
        return setting(value)
    return dataclasses.field(default_factory=lambda: value)
