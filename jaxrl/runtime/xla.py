"""Compiling ahead of time, with the options that suit the platform and a check of its memory."""

import contextlib
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from jax._src.config import persistent_cache_min_compile_time_secs
from jax._src.interpreters import mlir
from jax.extend.random import threefry2x32_p
from jax.stages import Compiled, Lowered

# Leaves only matrix products to YNNPACK. Its convolutions are slower than Eigen's for the shapes
# of a filter gradient (docs/performance.md).
CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def lower(function: Callable[..., Any], *examples: Any, **jit_options: Any) -> Lowered:
    """Traces `function` once. A later call with other shapes or dtypes is an error."""
    # On a CPU, JAX draws random bits in a loop of some seventy small kernels, which costs more
    # than the step of a small env. The rule of the other platforms gives the same bits in one.
    rules = ((threefry2x32_p, mlir._lowerings[threefry2x32_p].rule),)
    parameters = mlir.LoweringParameters(override_lowering_rules=rules if _on_cpu() else None)
    return jax.jit(function, **jit_options).trace(*examples).lower(_private_parameters=parameters)


def computed_once(key: jax.Array) -> jax.Array:
    """Keeps a CPU from compiling the hashes that made a key into every kernel that uses it."""
    return jax.lax.optimization_barrier(key) if _on_cpu() else key


def compile_all(*programs: Lowered, meanwhile: Callable[[], Any] = lambda: None) -> list[Compiled]:
    """Compiles the programs, or reads them from the cache, beside each other and `meanwhile`."""
    options = _options()
    with ThreadPoolExecutor() as threads:
        compiled = threads.map(lambda program: program.compile(options), programs)
        meanwhile()
        return list(compiled)


def compile_uncached(program: Lowered) -> Future[Compiled]:
    """Starts to compile a program that calls envs, and keeps it out of the cache.

    No later run could use it. The caller must wait for its results before it frees the envs.
    """
    options = _options()
    # JAX would track the calls' side effects for `effects_barrier`, at a millisecond a launch.
    program._lowering.compile_args["unordered_effects"] = []

    def work() -> Compiled:
        with persistent_cache_min_compile_time_secs(math.inf):
            return program.compile(options)

    thread = ThreadPoolExecutor(1)
    compiled = thread.submit(work)
    thread.shutdown(wait=False)
    return compiled


def compile_for(function: Callable[..., Any], *examples: Any) -> Compiled:
    return compile_all(lower(function, *examples))[0]


def footprint(program: Compiled) -> int:
    """The bytes that one call takes on each device, its arguments included."""
    size = program.memory_analysis()
    if size is None:
        return 0
    held = size.argument_size_in_bytes + size.output_size_in_bytes - size.alias_size_in_bytes
    return held + size.temp_size_in_bytes


def device_memory() -> float:
    """The bytes of one accelerator, or those that all CPU devices share. Infinite if unknown."""
    if not _on_cpu():
        return (local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    return host_memory()


def host_memory() -> float:
    limits = []
    if os.name == "posix":
        import resource  # Windows has none

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):  # `ulimit -v` and `ulimit -d`
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit)
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(file).read_text()))
    return min(limits, default=math.inf)


def local_devices() -> list[Any]:
    """This process's devices, starting with the default one."""
    default = jax.config.values["jax_default_device"]
    if isinstance(default, jax.Device):
        own = jax.local_devices(backend=default.platform)
        return [default, *(device for device in own if device != default)]
    return jax.local_devices(backend=default)


def platform() -> str:
    """That of the default device: cpu, gpu or tpu."""
    return local_devices()[0].platform


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _options() -> dict[str, Any]:
    return CPU_OPTIONS if _on_cpu() else {}


def _on_cpu() -> bool:
    return platform() == "cpu"
