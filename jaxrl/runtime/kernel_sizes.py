"""Judges whether a CPU program gains from splitting its kernels among the cores.

XLA splits a small kernel too, if it is rich in arithmetic or reads from a large array. Waking
another thread then takes longer than the kernel does.
"""

import functools
import math
from typing import Any

import numpy as np
from jax.extend import core

_LARGE = 50_000  # A kernel that writes more numbers than this is worth splitting.
_TURNS = 16  # This is taken for the length of a loop that does not say.
# These write only a part of their result, or nothing.
_IN_PLACE = ("dynamic_update_slice", "scatter", "reshape", "optimization_barrier", "sharding")


def are_mostly_small(jaxpr: Any) -> bool:
    """Returns whether large arrays hold under a third of the numbers that a program writes."""

    @functools.cache
    def written(jaxpr: Any) -> np.ndarray:
        """Returns how many numbers one call writes to small arrays, and how many to large ones."""
        counts = np.zeros(2)
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if name.startswith(_IN_PLACE):
                continue
            if inner := list(core.jaxprs_in_params(equation.params)):
                turns = equation.params.get("length", _TURNS if name == "while" else 1)
                counts += turns * sum(map(written, inner))
            elif equation.outvars:
                size = math.prod(getattr(equation.outvars[0].aval, "shape", ()))
                counts[int(size > _LARGE)] += size
        return counts

    small, large = written(jaxpr)
    return 2 * large < small
