"""The errors that jaxrl reports without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator

_MAX_MISTAKES = 50


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class DivergenceError(RuntimeError):
    """A reward, observation, action or loss stopped being a finite number."""


class HostError(RuntimeError):
    """Another process of a run that spans several has ended, or cannot be reached."""


class EnvError(RuntimeError):
    """An env has failed for good. The message holds its own traceback, if it left one."""


class MismatchError(Exception):
    """An env returned what its spaces rule out. A new one would do so again."""


class DiskFullError(OSError):
    """There was no room for what a run had to write."""


class ErrorCollector:
    """Gathers `UsageError`s, so that a user hears of all at once."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.lines = list(lines)

    @contextlib.contextmanager
    def noted(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.lines += [where + line for line in str(error).splitlines()]

    def raise_if_any(self) -> None:
        """Raises them as one error with a line for each, if there are any."""
        if lines := list(dict.fromkeys(self.lines)):
            more = len(lines) - _MAX_MISTAKES
            rest = [f"and {more:,} more."] if more > 1 else lines[_MAX_MISTAKES:]
            raise UsageError("\n".join(lines[:_MAX_MISTAKES] + rest))


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or "" if none is near."""
    by_lower = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    near += [option for option in by_lower if option.startswith(f"{name.lower()}-")]
    options = [by_lower[option] for option in dict.fromkeys(near)]
    return f" Did you mean {' or '.join(options[:5])}?" if options else ""
