"""Compiling ahead of time, with the options that suit the platform."""

from collections.abc import Callable
from typing import Any

import jax

# Leaves only matrix products to YNNPACK. Its convolutions are slower than Eigen's for the shapes
# of a filter gradient (docs/performance.md).
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def compile_for(
    function: Callable[..., Any], *examples: Any, donate: int | tuple[int, ...] = ()
) -> jax.stages.Compiled:
    """Compiles `function` once. A later call with other shapes or dtypes is an error."""
    options: dict[str, Any] = CPU_OPTIONS if jax.default_backend() == "cpu" else {}
    return jax.jit(function, donate_argnums=donate).lower(*examples).compile(options)
