"""The user's functions, which a run calls at each row of metrics."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxrl import imports
from jaxrl.errors import Mistakes, UsageError

_NOT_STORED = "not stored: "
_ANSWERS = ("stop", "save")
Function = Callable[[int, dict[str, float], Any], Any]


@dataclass(frozen=True)
class Callback:
    """Code that is named, and not yet imported; or a function, of which a config keeps a note."""

    name: str
    function: Function | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.name

    @property
    def is_code(self) -> bool:
        return not self.name.startswith(_NOT_STORED)


def read(given: Any) -> tuple[Callback, ...]:
    """Reads functions and references to them. It imports nothing."""
    found = []
    for part in given if isinstance(given, list | tuple) else [given]:
        if callable(part):
            name = getattr(part, "__name__", type(part).__name__)
            found.append(Callback(_NOT_STORED + name, part))
        elif isinstance(part, str) and (imports.is_reference(part) or part.startswith(_NOT_STORED)):
            found.append(Callback(part))
        elif str(part).lower() != "none":
            raise ValueError("functions, each written as file.py:name or package.module:name")
    return tuple(found)


def load(callbacks: Sequence[Callback], warn: Callable[[str], None]) -> list[Callback]:
    """Imports the code that is named, and leaves out what a config could not store."""
    loaded, mistakes = [], Mistakes()
    for callback in callbacks:
        name = callback.name.removeprefix(_NOT_STORED)
        if callback.function is None and not callback.is_code:
            warn(f"the callback {name} was given in Python, so it is left out. Give it again.")
            continue
        with mistakes.noted("callbacks: "):
            function = imports.load(name) if callback.is_code else callback.function
            loaded.append(Callback(name, _checked(name, function)))
    mistakes.report()
    return loaded


def _checked(name: str, function: Any) -> Any:
    try:
        inspect.signature(function).bind("step", "metrics", "policy")
    except TypeError:
        raise UsageError(f"{name} must be a function of (step, metrics, policy).") from None
    except ValueError:  # a built-in that does not tell
        pass
    return function


class Caller:
    """Keeps what the callbacks ask for, and the error of one that fails, for the run to act on."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self._asked: set[str] = set()
        self.error: BaseException | None = None

    def call(self, step: int, metrics: dict[str, float], policy: Any) -> None:
        for callback in () if self.error else self._callbacks:
            assert callback.function
            try:
                answer = callback.function(step, dict(metrics), policy)
                if answer is not None and not (isinstance(answer, str) and answer in _ANSWERS):
                    raise UsageError(
                        f"the callback {callback} returned {answer!r}. It must return None, "
                        '"stop" or "save".'
                    )
            except (Exception, SystemExit) as error:  # the run saves before this is raised
                self.error = error
                self._asked.add("stop")
                return
            self._asked.update([answer] if answer else [])

    def requests(self) -> list[str]:
        """What has been asked for since the last call."""
        asked, self._asked = sorted(self._asked), set()
        return asked
