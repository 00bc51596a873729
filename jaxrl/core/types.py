"""Names for the types that all parts of jaxrl use."""

from typing import Any, NamedTuple

from jax import Array

PyTree = Any
Scalar = float | Array
Metrics = dict[str, Any]  # arrays, or `Mean`s


class Mean(NamedTuple):
    """A metric of which an iteration has any number of values, even none."""

    total: Array
    values: Array
