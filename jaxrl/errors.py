"""The errors that jaxrl reports without a traceback."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator
from importlib import util
from typing import Any

_MAX_ERRORS = 50
_PASSWORDS = (
    # After the user in a URL, which may lack a colon or a slash.
    re.compile(r"(\w(?::/+|//)[^\s:/]*:)[^\n]{1,200}(?=@)"),
    # The same where the host is missing or cut off. A number in that place is a port.
    re.compile(r"(\w://[^\s:/@\[]*:)(?!\d*(?:[/?#\s'\"`,.)]|$)|\*\*\*)[^\s'\"`]+"),
    re.compile(r"(\b(?:password|passwd|pwd)=)[^\s&;'\"`]+", re.IGNORECASE),
    # A URL may lack more than that, so nothing is shown of a value that stands in this place.
    re.compile(r"(\bstorage['\"]? *[=:] *)(?=[^\s`]*[:@])[^`\n]+?(?=`|: it must|$)", re.MULTILINE),
)


def masked(text: str) -> str:
    """Returns `text` with *** in place of the password of each URL in it."""
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    return text


def masked_values(value: Any) -> Any:
    """Masks each text in nested settings, since an env's option may be a URL with a password."""
    if isinstance(value, dict):
        return {name: masked_values(x) for name, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(masked_values, value))
    return masked(value) if isinstance(value, str) else value


class UsageError(ValueError):
    """A setting, argument or file that the user gave is wrong.

    The message names the cause and the fix, with one line for each error. The `jaxrl` command
    prints it without a traceback, and exits with status 2. It shows no URL's password.
    """

    def __init__(self, *parts: object) -> None:
        super().__init__(*(masked(x) if isinstance(x, str) else x for x in parts))


class DivergenceError(RuntimeError):
    """A reward, observation, action or loss became NaN or infinite.

    Training raises it once every member of the run has diverged. The `jaxrl` command then exits
    with status 1.
    """


class BenchmarkError(RuntimeError):
    """Some runs of a benchmark have failed, and the others have ended.

    The message names each with its cause. The `jaxrl` command exits with status 1.
    """


class HostError(RuntimeError):
    """Another process of a multi-host run has ended, or cannot be reached."""


class EnvError(RuntimeError):
    """An env has failed, and jaxrl cannot recover it.

    The message holds the env's own traceback, if it left one. The `jaxrl` command exits with status
    1.
    """


class MismatchError(Exception):
    """An env returned a value that does not fit its spaces, so restarting it would not help."""


class DiskFullError(OSError):
    """The disk had no room for a file that a run had to write."""


class StorageError(OSError):
    """A study's database has failed or stayed away. The `jaxrl` command exits with status 1."""


class ErrorCollector:
    """Collects `UsageError`s, so that the user sees all of them at once."""

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.lines = list(lines)

    @contextlib.contextmanager
    def noted(self, where: str = "") -> Iterator[None]:
        """Records a `UsageError` that the block raises, with `where` before each of its lines."""
        try:
            yield
        except UsageError as error:
            self.lines += [where + line for line in str(error).splitlines()]

    def raise_if_any(self) -> None:
        """Raises the collected errors as one `UsageError`, with a line for each."""
        lines = list(dict.fromkeys(self.lines))
        if not lines:
            return
        excess = len(lines) - _MAX_ERRORS
        if excess > 1:
            lines = [*lines[:_MAX_ERRORS], f"and {excess:,} more."]
        raise UsageError("\n".join(lines))


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the known names nearest to `name`, or "" if none is near."""
    by_lower = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    near += [option for option in by_lower if option.startswith(f"{name.lower()}-")]
    options = [by_lower[option] for option in dict.fromkeys(near)]
    return f" Did you mean {' or '.join(options[:5])}?" if options else ""


def install_command(extra: str) -> str:
    """Returns the words that tell a user how to install an extra."""
    return f"pip install '.[{extra}]' in jaxrl's folder"


def require_extra(extra: str, feature: str, *packages: str) -> None:
    """Raises a `UsageError` unless the packages of an extra are installed. It imports nothing."""
    if not all(map(util.find_spec, packages)):
        raise UsageError(f"{feature} needs the extra {extra}: {install_command(extra)}.")
