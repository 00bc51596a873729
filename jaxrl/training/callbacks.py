"""The user's functions, which a run calls at each row of metrics."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl.config import user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import ErrorCollector, UsageError

_ANSWERS = ("stop", "save")


def read(given: Any) -> tuple[ObjectRef, ...]:
    """Reads functions and references to them. It imports nothing."""
    found = []
    for part in given if isinstance(given, list | tuple) else [given]:
        named = isinstance(part, str) and (
            ObjectRef(part).is_unresolved or user_code.is_reference(part)
        )
        if callable(part) or named:
            found.append(ObjectRef.of(part))
        elif str(part).lower() != "none":
            raise ValueError("functions, each written as file.py:name or package.module:name")
    return tuple(found)


def load(callbacks: Sequence[ObjectRef], warn: Callable[[str], None]) -> list[ObjectRef]:
    """Imports the code that is named, and leaves out what a config could not store."""
    loaded, mistakes = [], ErrorCollector()
    for callback in callbacks:
        name = callback.name.removeprefix(user_code.NOT_STORED)
        if callback.is_unresolved:
            warn(f"the callback {name} was given in Python, so it is left out. Give it again.")
            continue
        with mistakes.noted("callbacks: "):
            loaded.append(ObjectRef(name, _checked(name, callback.load())))
    mistakes.raise_if_any()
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

    def __init__(self, callbacks: Sequence[ObjectRef]) -> None:
        self._callbacks = callbacks
        self._asked: set[str] = set()
        self.error: BaseException | None = None

    def call(self, step: int, metrics: dict[str, float], policy: Any) -> None:
        for callback in () if self.error else self._callbacks:
            try:
                answer = callback.value(step, dict(metrics), policy)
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
