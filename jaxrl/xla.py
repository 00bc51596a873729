"""Compiling ahead of time, with the options that suit the platform and a check of its memory."""

import os
from collections.abc import Callable
from typing import Any

import jax

from jaxrl.errors import UsageError

# Leaves only matrix products to YNNPACK. Its convolutions are slower than Eigen's for the shapes
# of a filter gradient (docs/performance.md).
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}


def compile_for(
    function: Callable[..., Any], *examples: Any, donate: int | tuple[int, ...] = ()
) -> jax.stages.Compiled:
    """Compiles `function` once. A later call with other shapes or dtypes is an error."""
    options: dict[str, Any] = CPU_OPTIONS if jax.default_backend() == "cpu" else {}
    compiled = jax.jit(function, donate_argnums=donate).lower(*examples).compile(options)
    if size := compiled.memory_analysis():
        held = size.argument_size_in_bytes + size.output_size_in_bytes - size.alias_size_in_bytes
        require_memory(
            held + size.temp_size_in_bytes,
            "one step of this run",
            "Lower num_envs, rollout_length or hidden, or raise minibatches.",
        )
    return compiled


def require_memory(needed: int, what: str, fix: str) -> None:
    """Refuses what the device could not hold even with nothing else in it."""
    device = jax.local_devices()[0]
    if device.platform != "cpu":
        available = (device.memory_stats() or {}).get("bytes_limit")
    else:
        available = (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else None
        )
    if available and needed > available:
        raise UsageError(
            f"{what} takes {needed / 1e9:,.1f} GB, and the device has {available / 1e9:,.1f} GB "
            f"of memory. {fix}"
        )
