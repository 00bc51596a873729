"""The search space: how a range is written and checked, and how a trial draws from it."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any

from jaxrl.config import parsers
from jaxrl.config.fields import Setting
from jaxrl.config.tables import Values
from jaxrl.errors import ErrorCollector, UsageError, masked
from jaxrl.planning.population import as_text, parse_swept
from jaxrl.planning.run_settings import listed_values

if TYPE_CHECKING:
    from optuna import Trial

_SCALES = ("linear", "log", "int")
_FORMS = "LOW:HIGH, log:LOW:HIGH, int:LOW:HIGH, or choices such as a,b"


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, both included. They are whole if these two are."""

    low: float
    high: float
    log: bool

    def __str__(self) -> str:
        scale = "log:" if self.log else "int:" if isinstance(self.low, int) else ""
        return f"{scale}{self.low}:{self.high}"

    @property
    def probes(self) -> list[Any]:
        """The values that are checked before any training."""
        return [self.low, self.high]

    def suggest(self, trial: "Trial", name: str) -> None:
        """Has Optuna choose a trial's parameter."""
        if isinstance(self.low, int):
            trial.suggest_int(name, self.low, int(self.high), log=self.log)
        else:
            trial.suggest_float(name, self.low, self.high, log=self.log)

    def value(self, parameter: Any) -> Any:
        """Returns the setting's value for what Optuna has stored."""
        return parameter


@dataclass(frozen=True)
class Choices:
    """Values without an order, by their text, which is what Optuna stores.

    Attributes:
        by_text: The values, by texts that show no password.
        stored: The texts that a study has stored already, which may.
    """

    by_text: dict[str, Any]
    stored: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ",".join(self.by_text)

    @property
    def probes(self) -> list[Any]:
        return list(self.by_text.values())

    def suggest(self, trial: "Trial", name: str) -> None:
        trial.suggest_categorical(name, self.stored or list(self.by_text))

    def value(self, parameter: Any) -> Any:
        return self.by_text[masked(parameter)]


SearchSpace = dict[str, Range | Choices]


def parse(known: Mapping[str, Setting], search: Mapping[str, Any]) -> SearchSpace:
    """Reads each range, and checks its ends or its choices as values of its setting."""
    errors = ErrorCollector()
    space: SearchSpace = {}
    for name, given in search.items():
        with errors.noted():
            try:
                space[name] = _parse_one(known, name, given)
            except ValueError as error:
                cause = str(error).removeprefix("sweep: ").replace("swept", "searched")
                cause = cause if isinstance(error, UsageError) else f"it must be {cause}."
                raise UsageError(f"search {name}={given!s:.100}: {cause}") from None
    errors.raise_if_any()
    return space


def continued(space: SearchSpace, distributions: Mapping[str, Any]) -> SearchSpace:
    """Returns the space with the texts of a stored trial's choices, which Optuna holds fixed."""
    result = dict(space)
    for name, own in space.items():
        stored = getattr(distributions.get(name), "choices", ())
        if isinstance(own, Choices) and list(map(masked, stored)) == list(own.by_text):
            result[name] = Choices(own.by_text, stored)
    return result


def default_search(*names: str) -> dict[str, str]:
    """Returns the ranges for the first of these algorithms or presets that has its own."""
    tables = tomllib.loads(resources.files(__package__).joinpath("default_spaces.toml").read_text())
    return next(tables[name] for name in (*names, "general") if name in tables)


def suggest(space: SearchSpace, trial: "Trial") -> None:
    """Has Optuna choose all of a trial's parameters."""
    for name, own in space.items():
        own.suggest(trial, name)


def values_of(space: SearchSpace, parameters: Mapping[str, Any]) -> Values:
    """Returns the settings that a trial's parameters stand for."""
    return {name: own.value(parameters[name]) for name, own in space.items()}


def _parse_one(known: Mapping[str, Setting], name: str, given: Any) -> Range | Choices:
    if name not in known or not known[name].sweepable:
        parse_swept(known, name, [])  # This refuses all but an option of the env.
    kind = known[name].kind if name in known else None
    is_pair = isinstance(given, tuple) and len(given) == 2
    if is_pair and kind in (int, float):
        raise UsageError(
            f"that could be a range or two choices. Write '{given[0]}:{given[1]}', or a list."
        )
    words = [word.strip().lower() for word in given.split(":")] if isinstance(given, str) else []
    is_numeric = kind in (int, float) or (kind is None and "," not in str(given))
    if is_numeric and len(words) > 1:
        return _parse_range(known, name, words, kind)
    choices = listed_values(given)
    if len(choices) < 2:
        raise ValueError(_FORMS if is_numeric else "two or more choices, such as a,b")
    values = parse_swept(known, name, choices)
    by_text = {as_text(value): value for value in values}
    if len(by_text) < len(values):
        raise UsageError("two of the choices are written alike.")
    return Choices(by_text)


def _parse_range(known: Mapping[str, Setting], name: str, words: list[str], kind: Any) -> Range:
    scale, *ends = words if words[0] in _SCALES else ("linear", *words)
    if len(ends) != 2:
        raise ValueError(_FORMS)
    low, high = map(parsers.count if scale == "int" or kind is int else parsers.number, ends)
    if low >= high:
        raise UsageError("the low end must be below the high one.")
    if scale == "log" and low <= 0:
        raise UsageError("a log range must be above 0.")
    parse_swept(known, name, [low, high])
    return Range(low, high, scale == "log")
