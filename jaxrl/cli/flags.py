"""Flags made from declared settings. Values stay text here, and the settings read them."""

import argparse
import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from jaxrl.algorithms import ALGORITHMS
from jaxrl.config import fields
from jaxrl.config.fields import Setting
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError, suggest

POLICY_HELP = "a run's folder, or a policy file"
_METAVARS = {
    bool: "true|false",
    int: "N",
    float: "X",
    tuple[int, ...]: "WIDTH",
    dict[str, Any]: "NAME=VALUE",
}


class Group(NamedTuple):
    """Settings that stand under one heading."""

    title: str
    settings: list[Setting]


class Parser(argparse.ArgumentParser):
    """Returns only what the user gave, and reports errors as `UsageError`s."""

    def __init__(self, usage: str, description: str, add_help: bool = True) -> None:
        super().__init__(
            usage=usage,
            description=description,
            add_help=add_help,
            allow_abbrev=False,  # A new flag would break a script that shortens an old one.
            argument_default=argparse.SUPPRESS,
        )
        self._settings: set[str] = set()
        self._negative_number_matcher = re.compile(r"-\.?\d")  # Before Python 3.14, -1e2 is a flag.

    def add_settings(self, *classes: Any) -> None:
        """Adds a flag for each setting of these classes."""
        self.add_groups(groups(*classes))

    def add_groups(self, all_groups: Iterable[Group]) -> None:
        """Adds a flag for each setting. It stands in the first group that has it."""
        seen = self._settings
        for title, settings in all_groups:
            again = [_flag(x) + _default(x) for x in settings if x.name in seen]
            also = f"Also {', '.join(again)}" if again else None
            group = self.add_argument_group(title, also)
            for setting in (x for x in settings if x.name not in seen):
                _add_flag(group, setting)
            seen |= {setting.name for setting in settings}

    def add_policy(self) -> None:
        """Adds the arguments of a command that plays a saved policy."""
        self.add_argument("policy", metavar="RUN", help=POLICY_HELP)
        self.add_argument("--env", metavar="ID", help="the run's env again, or another like it")

    def read_known(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the values of the arguments that it knows, and the words that are left."""
        arguments, rest = self.parse_known_args([_with_hyphens(word) for word in words])
        return vars(arguments), rest

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        """Returns the values of the arguments, and refuses any word that it does not know."""
        arguments, rest = self.read_known(words)
        if rest:
            word = rest[0].partition("=")[0]
            if not word.startswith("-"):
                self.error(f"unexpected {rest[0]!r}")
            raise UsageError(f"unknown flag {word}.{suggest(word, self._option_string_actions)}")
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Usage: {self.format_usage().removeprefix('usage: ').strip()}")


def groups(*classes: Any, names_algorithms: bool = True) -> list[Group]:
    """Returns a group for each class and for each class that is nested in one, without repeats.

    With `names_algorithms`, the title of a group that only some built-in algorithms have names
    them. A nested subclass has a group only for the settings that it adds.
    """
    found = []
    for cls in dict.fromkeys(x for outer in classes for x in _with_nested(outer)):
        settings = [x for x in fields.direct_settings(cls) if not x.only_stored]
        title = cls.title
        users = [name for name, x in ALGORITHMS.items() if cls in _with_nested(x, wrapped=True)]
        if users and cls not in ALGORITHMS.values():
            inherited = fields.declared(*filter(dataclasses.is_dataclass, cls.__bases__))
            settings = [x for x in settings if x.name not in inherited]
            if names_algorithms and len(users) < len(ALGORITHMS):
                title += f" ({', '.join(users)})"
        if settings:
            found.append(Group(title, settings))
    return found


def _with_nested(cls: Any, wrapped: bool = False) -> Iterator[Any]:
    """Yields a class and its groups. With `wrapped`, it also yields those of what it may wrap."""
    yield cls
    for part in fields.nested_classes(cls):
        yield from filter(dataclasses.is_dataclass, part.__bases__)
        yield from _with_nested(part, wrapped)
    for field in dataclasses.fields(cls):
        if wrapped and "one_of" in field.metadata:
            _, options = field.metadata["one_of"]
            for option in options.values():
                yield from _with_nested(option, wrapped)


def form(setting: Setting) -> str:
    """Returns what a value of the setting looks like."""
    return setting.metavar or "|".join(setting.choices) or _METAVARS.get(setting.kind, "TEXT")


def explain(setting: Setting) -> str:
    """Returns the setting's help, with the condition under which it is used."""
    text = setting.help.rstrip(".")
    if setting.condition and not setting.replaces:
        return f"{text}. Only used with {setting.condition.description}"
    return text


def _flag(setting: Setting) -> str:
    return f"--{setting.name.replace('_', '-')}"


def _default(setting: Setting) -> str:
    return "" if setting.default in (None, (), {}) else f" [{setting.default}]"


def _add_flag(group: Any, setting: Setting) -> None:
    options: dict[str, Any] = {"help": (explain(setting) + _default(setting)).replace("%", "%%")}
    if setting.kind is bool:
        options["action"] = argparse.BooleanOptionalAction
    else:
        options["metavar"] = form(setting)
    if setting.kind == bool | ObjectRef:
        options.update(nargs="?", const="true")
    if setting.kind == tuple[int, ...]:
        options["nargs"] = "*"
    if setting.kind in (dict[str, Any], tuple[str, ...], tuple[Any, ...]):
        options.update(nargs="*" if setting.kind == tuple[str, ...] else "+", action="extend")
    group.add_argument(_flag(setting), dest=setting.name, **options)


def _with_hyphens(word: str) -> str:
    """Reads --num_envs as --num-envs."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
