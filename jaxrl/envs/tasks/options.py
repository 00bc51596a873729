"""Checks a task's options, which it declares as settings."""

from typing import Any

from jaxrl.config import fields
from jaxrl.errors import ErrorCollector


def check(task: Any) -> None:
    """Also reads those that were given as text, or as whole floats."""
    mistakes = ErrorCollector()
    known = fields.declared(type(task))
    vars(task).update(fields.parse_valid(known, vars(task), mistakes, "env_kwargs: "))
    mistakes.raise_if_any()
