"""Flags made from declared settings. Values stay text: the settings read them."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

from jaxrl.errors import UsageError, suggest
from jaxrl.settings import Setting, declared

_METAVARS = {int: "N", float: "X", tuple[int, ...]: "WIDTH", dict[str, Any]: "NAME=VALUE"}


class Parser(argparse.ArgumentParser):
    """Returns only what the user gave, and reports mistakes as `UsageError`s."""

    def __init__(self, usage: str, description: str) -> None:
        super().__init__(
            usage=usage,
            description=description,
            allow_abbrev=False,  # a new flag would break a script that shortens an old one
            argument_default=argparse.SUPPRESS,
        )

    def add_settings(self, cls: Any) -> None:
        """A group of flags for a dataclass, under its title, and one for each nested in it."""
        fields = dataclasses.fields(cls)
        group = self.add_argument_group(cls.title)
        for field in fields:
            if "setting" in field.metadata:
                _add_flag(group, declared(cls)[field.name])
        for field in fields:
            if dataclasses.is_dataclass(field.type) and declared(field.type):
                self.add_settings(field.type)

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        given, rest = self.parse_known_args([_with_hyphens(word) for word in words])
        if rest:
            word = rest[0].partition("=")[0]
            if not word.startswith("-"):
                self.error(f"unexpected {rest[0]!r}")
            raise UsageError(f"unknown flag {word}.{suggest(word, self._option_string_actions)}")
        return vars(given)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Usage: {self.format_usage().removeprefix('usage: ').strip()}")


def _add_flag(group: Any, setting: Setting) -> None:
    options: dict[str, Any] = {"help": setting.help}
    if setting.needs and not setting.replaces:
        options["help"] += f". Needs {setting.needs.description}"
    if setting.default not in (None, (), {}):
        options["help"] += f" [{setting.default}]"
    if setting.kind is bool:
        options["action"] = argparse.BooleanOptionalAction
    else:
        options["metavar"] = setting.metavar or "|".join(setting.choices) or _METAVARS[setting.kind]
    if setting.kind == tuple[int, ...]:
        options["nargs"] = "*"
    if setting.kind == dict[str, Any]:
        options.update(nargs="+", action="extend")
    group.add_argument(f"--{setting.name.replace('_', '-')}", **options)


def _with_hyphens(word: str) -> str:
    """Reads --num_envs as --num-envs."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
