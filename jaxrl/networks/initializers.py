"""The initialiser of the networks' kernels."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxrl.runtime import xla


def orthogonal(gain: float) -> Callable[[Array, tuple[int, ...], Any], Array]:
    """Returns JAX's orthogonal initialiser, made to run sequentially under `vmap` on a CPU.

    On a CPU, a batched QR decomposition blocks one thread of XLA's pool while it waits for others.
    With as many layers as the pool has threads, that can deadlock.
    """

    def init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        def sample(key: Array) -> Array:
            return jax.nn.initializers.orthogonal(gain)(xla.computed_once(key), shape, dtype)

        if xla.platform() == "cpu":
            return jax.custom_batching.sequential_vmap(sample)(key)
        return sample(key)

    return init
