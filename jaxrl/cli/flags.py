"""Flags made from declared settings. Values stay text: the settings read them."""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jaxrl.algorithms import ALGORITHMS
from jaxrl.config.fields import Setting, declared
from jaxrl.errors import UsageError, suggest

_METAVARS = {
    bool: "true|false",
    int: "N",
    float: "X",
    tuple[int, ...]: "WIDTH",
    dict[str, Any]: "NAME=VALUE",
}


class Parser(argparse.ArgumentParser):
    """Returns only what the user gave, and reports mistakes as `UsageError`s."""

    def __init__(self, usage: str, description: str) -> None:
        super().__init__(
            usage=usage,
            description=description,
            allow_abbrev=False,  # a new flag would break a script that shortens an old one
            argument_default=argparse.SUPPRESS,
        )

    def add_settings(self, *classes: Any) -> None:
        """A group of flags for each of `groups`. A flag stands in the first that has it."""
        seen: set[str] = set()
        for title, settings in dict(groups(*classes)).items():
            again = [_flag(x) + _default(x) for x in settings if x.name in seen]
            also = f"Also {', '.join(again)}".replace("%", "%%") if again else None
            group = self.add_argument_group(title, also)
            for setting in (x for x in settings if x.name not in seen):
                _add_flag(group, setting)
            seen |= {setting.name for setting in settings}

    def add_policy(self) -> None:
        """The arguments of a command that plays a saved policy."""
        self.add_argument("policy", metavar="RUN", help="a run's folder, or a policy file")
        self.add_argument("--env", metavar="ID", help="the run's env again, or another like it")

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


def groups(*classes: Any) -> Iterator[tuple[str, list[Setting]]]:
    """The title and own settings of each dataclass, and of each that is nested in it.

    The title of a group that only some algorithms have names them.
    """
    for cls in filter(declared, classes):
        fields, known = dataclasses.fields(cls), declared(cls)
        users = [name for name, agent in ALGORITHMS.items() if cls in _nested(agent)]
        some = 0 < len(users) < len(ALGORITHMS) and cls not in ALGORITHMS.values()
        title = f"{cls.title} ({', '.join(users)})" if some else cls.title
        yield title, [known[field.name] for field in fields if "setting" in field.metadata]
        yield from groups(*(f.type for f in fields if dataclasses.is_dataclass(f.type)))


def _nested(cls: Any) -> list[Any]:
    own = [f.type for f in dataclasses.fields(cls) if dataclasses.is_dataclass(f.type)]
    own += [
        x for f in dataclasses.fields(cls) for x in f.metadata.get("one_of", ("", {}))[1].values()
    ]
    return own + [inner for part in own for inner in _nested(part)]


def form(setting: Setting) -> str:
    """What a value of the setting looks like."""
    return setting.metavar or "|".join(setting.choices) or _METAVARS[setting.kind]


def explain(setting: Setting) -> str:
    needs = f". Needs {setting.needs.description}" if setting.needs and not setting.replaces else ""
    return setting.help + needs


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
    if setting.kind == tuple[int, ...]:
        options["nargs"] = "*"
    if setting.kind in (dict[str, Any], tuple[str, ...], tuple[Any, ...]):
        options.update(nargs="+", action="extend")
    group.add_argument(_flag(setting), **options)


def _with_hyphens(word: str) -> str:
    """Reads --num_envs as --num-envs."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word
