"""Checks a task's options, which it declares as settings."""

from typing import Any

from jaxrl import settings
from jaxrl.errors import Mistakes


def check(task: Any) -> None:
    """Also reads those that were given as text, or as whole floats."""
    mistakes = Mistakes()
    known = settings.declared(type(task))
    vars(task).update(settings.parse_sound(known, vars(task), mistakes, "env_kwargs: "))
    mistakes.report()
