"""Type aliases that all parts of jaxrl use."""

from typing import Any, NamedTuple

from jax import Array

PyTree = Any
Scalar = float | Array
Metrics = dict[str, Any]  # The values are arrays or `Mean`s.


class Mean(NamedTuple):
    """A metric that is measured a varying number of times in an iteration, possibly never.

    The logs show the sum of all totals divided by the sum of all counts.

    Attributes:
        total: The sum of the measurements.
        values: The number of measurements.
    """

    total: Array
    values: Array
