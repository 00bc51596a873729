"""The errors that jaxrl reports without a traceback."""

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class DivergenceError(RuntimeError):
    """A reward, observation, action or loss stopped being a finite number."""


class HostError(RuntimeError):
    """Another process of a run that spans several has ended, or cannot be reached."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or "" if none is near."""
    by_lower = {option.lower(): option for option in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    near += [option for option in by_lower if option.startswith(f"{name.lower()}-")]
    options = [by_lower[option] for option in dict.fromkeys(near)]
    return f" Did you mean {' or '.join(options[:5])}?" if options else ""
