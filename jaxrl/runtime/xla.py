"""Compiles programs ahead of time with options that suit the platform, and measures memory."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.stages import Compiled, Lowered

from jaxrl.runtime import jax_internals, kernel_sizes, process_memory

CPU_OPTIONS = {
    # This leaves only matrix products to YNNPACK, whose convolutions are slower than Eigen's for
    # the shapes of a filter gradient.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,  # XLA would use 256 bits even where there are more.
}
Programs = Iterable[tuple[str, Lowered]]  # with their names
_UNROLL = 64
_NEVER_SPLIT = 30_000  # A CPU runs the kernel of a vector up to this length on one core.
_MANY_DIVISORS = 1680  # All numbers up to 8 divide this, and so do 10, 12, 14, 15 and 16.
_SHARDS = jax.make_user_context(1)
_BACKGROUND = ThreadPoolExecutor(2)
_TARGET = jax.make_user_context("")


def lower(function: Callable[..., Any], *examples: Any, **jit_options: Any) -> Lowered:
    """Traces and lowers `function`. Calling the result with other shapes or dtypes is an error."""
    with jax.disable_jit(False):  # Otherwise JAX would trace every turn of every loop.
        traced = jax.jit(function, **jit_options).trace(*examples)
    if not _on_cpu():
        return traced.lower()
    program = jax_internals.lower_with_unrolled_random_bits(traced)
    if kernel_sizes.are_mostly_small(traced.jaxpr.jaxpr):
        jax_internals.add_option(program, "xla_disable_hlo_passes", "cpu-parallel-task-assigner")
    return program


def computed_once(key: jax.Array) -> jax.Array:
    """Keeps a CPU from compiling the hashes that made a key into every kernel that uses it."""
    return jax.lax.optimization_barrier(key) if _on_cpu() else key


def in_calling_thread(result: Any) -> Any:
    """Makes a CPU run the program that returns `result` in the thread that calls it.

    XLA otherwise wakes another thread and is woken by it, which can take longer than a small
    network. It does not do so for a program with a callback, even one that is never called. JAX
    keeps such a program out of its compilation cache.
    """
    if not _on_cpu():
        return result
    never = np.False_
    unused = jax.lax.cond(never, lambda: jax.pure_callback(lambda: never, never), lambda: never)
    return jax.lax.optimization_barrier((result, unused))[0]


def unroll() -> int:
    """Returns `lax.scan`'s `unroll` for a loop whose body is a kernel or two.

    An accelerator launches such a body outside any graph, at a higher cost than its work.
    """
    return 1 if _on_cpu() else _UNROLL


def short_scan(step: Callable[..., Any], start: Any, inputs: Any, reverse: bool = False) -> Any:
    """Is `lax.scan` with `unroll()`, for a loop over time whose results are then summed.

    A GPU would join those sums to the unrolled loop, in a kernel that takes minutes to compile.
    """
    result = jax.lax.scan(step, start, inputs, reverse=reverse, unroll=unroll())
    return result if _on_cpu() else jax.lax.optimization_barrier(result)


def either(condition: jax.Array, first: Any, second: Any) -> Any:
    """Returns one of two pytrees of many small arrays.

    A CPU would need a kernel for each selection, and a GPU a launch for each copy in a branch.
    """
    if _on_cpu():
        return jax.lax.cond(condition, lambda: first, lambda: second)
    return jax.tree.map(lambda x, y: jax.numpy.where(condition, x, y), first, second)


def stored(x: jax.Array) -> jax.Array:
    """Makes XLA write an array to memory in this shape, with its last axis contiguous.

    A CPU kernel that moves data is fast only if its loops run over the axes as they are written.
    XLA would otherwise choose another layout, or join the kernel to a reshape that follows it.
    """
    if shards() == 1:  # XLA cannot partition the constraint, and would gather the whole array.
        x = with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    return jax.lax.optimization_barrier(x)


def padded_length(length: int) -> int:
    """Returns a length of at least this, at which a CPU's kernels over one vector are fast.

    XLA splits a long vector among the cores, and uses no vector instructions if the parts differ.
    """
    return length if length <= _NEVER_SPLIT else length + -length % _MANY_DIVISORS


def shards() -> int:
    """Returns over how many devices XLA will partition the function that is being traced."""
    return _SHARDS.value


def partitioning(shards: int) -> contextlib.AbstractContextManager[Any]:
    """Returns the context in which to trace a function that XLA will partition."""
    return _SHARDS(shards)


def compile_all(
    programs: Programs, meanwhile: Callable[[], Any] = lambda: None
) -> dict[str, Compiled]:
    """Compiles programs in parallel, or reads them from the cache, while `meanwhile` runs.

    Each starts as soon as it is yielded, and so compiles while the later ones are traced.
    """
    options = _options()
    with ThreadPoolExecutor() as threads:
        compiling = {name: threads.submit(program.compile, options) for name, program in programs}
        meanwhile()
        return {name: future.result() for name, future in compiling.items()}


def compile_in_background(
    program: Lowered, context: Callable[[], Any] = contextlib.nullcontext
) -> Future[Compiled]:
    """Queues a program for another thread, which compiles it inside `context`."""
    options = _options()

    def work() -> Compiled:
        with context():
            return program.compile(options)

    return _BACKGROUND.submit(work)


def compile_uncached(program: Lowered) -> Future[Compiled]:
    """Starts to compile a program that steps host envs, and keeps it out of the cache.

    The program holds the addresses of its envs, so no later run could use it. JAX does not track
    its calls, so the caller must wait for their results before it frees the envs.
    """
    jax_internals.forget_side_effects(program)
    return compile_in_background(program, jax_internals.without_writing_the_cache)


def compile_for(function: Callable[..., Any], *examples: Any) -> Compiled:
    """Compiles `function` as a run would, for arguments like `examples`."""
    return lower(function, *examples).compile(_options())


def footprint(program: Compiled) -> int:
    """Returns the bytes that one call takes on each device, its arguments included."""
    size = program.memory_analysis()
    if size is None:
        return 0
    held = size.argument_size_in_bytes + size.output_size_in_bytes - size.alias_size_in_bytes
    return held + size.temp_size_in_bytes


def device_memory() -> float:
    """Returns the bytes of one accelerator or of the whole host, or infinity if unknown."""
    if not _on_cpu():
        return (local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    return host_memory()


def host_memory() -> float:
    """Returns the bytes that this process may use, within any limit of its user or container."""
    limits = []
    if os.name == "posix":
        import resource  # Windows lacks this module.

        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):  # `ulimit -v` and `ulimit -d`
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                limits.append(limit)
    limits += (limit for limit, _ in process_memory.cgroup_limits())
    return min(limits, default=math.inf)


def local_devices() -> list[Any]:
    """Returns this process's devices, starting with the default one."""
    default = jax.config.values["jax_default_device"]
    if isinstance(default, jax.Device):
        own = jax.local_devices(backend=default.platform)
        return [default, *(device for device in own if device != default)]
    return jax.local_devices(backend=default)


def platform() -> str:
    """Returns the platform that programs are built for: cpu, gpu or tpu."""
    return _TARGET.value or local_devices()[0].platform


def is_gpu_without_cuda() -> bool:
    """Returns whether the default device is a GPU of another maker than NVIDIA."""
    device = local_devices()[0]
    return device.platform == "gpu" and "cuda" not in device.client.platform_version


def building_for(platform: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which programs are built for a platform that need not be present."""
    return _TARGET(platform)


def cores() -> int:
    """Returns how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _options() -> dict[str, Any]:
    return CPU_OPTIONS if _on_cpu() else {}


def _on_cpu() -> bool:
    return platform() == "cpu"
