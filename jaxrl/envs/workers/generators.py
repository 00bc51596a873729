"""Lends Python's and NumPy's global random generators to envs that draw from them.

A process has one of each. Envs borrow them with states of their own, and the program that called
jaxrl gets its states back. Copying the states takes longer than a cheap env's step, so envs keep
the generators from one step to the next, until someone else needs them.
"""

import random
from typing import Any

import numpy as np


class Generators:
    """Holds one owner's states of the two generators."""

    _in_use: "Generators"

    def __init__(self) -> None:
        self._states: tuple[Any, Any] | None = None

    def use(self) -> None:
        """Saves the present states for their owner, and puts this owner's in their place."""
        if Generators._in_use is self:
            return
        Generators._in_use._states = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
        Generators._in_use = self
        if self._states:
            python_state, numpy_state = self._states
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002


_CALLER = Generators()
Generators._in_use = _CALLER


def restore() -> None:
    """Restores the states that the generators had before envs borrowed them."""
    _CALLER.use()


def seed(number: int) -> None:
    """Seeds the states that are in use."""
    random.seed(number)
    np.random.seed(number)  # noqa: NPY002
