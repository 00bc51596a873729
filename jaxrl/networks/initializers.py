"""First weights."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxrl.runtime import xla


def orthogonal(gain: float) -> Callable[[Array, tuple[int, ...], Any], Array]:
    """JAX's orthogonal initialiser, which on a CPU takes the members of a `vmap` one at a time.

    There a batched QR decomposition waits on a thread of XLA's pool for others of that pool, so as
    many layers as the pool has threads can wait for each other for ever.
    """

    def init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        def draw(key: Array) -> Array:
            return jax.nn.initializers.orthogonal(gain)(xla.computed_once(key), shape, dtype)

        return (jax.custom_batching.sequential_vmap(draw) if xla.platform() == "cpu" else draw)(key)

    return init
