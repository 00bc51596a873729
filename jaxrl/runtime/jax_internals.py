"""Every use that jaxrl makes of JAX's private modules.

JAX may change these in any release, so `pyproject.toml` admits only the releases that have been
tested. Before raising that bound, run `tests/runtime`, including its slow tests.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any

import jax
import numpy as np
from jax._src import compilation_cache, config, core, distributed, source_info_util, xla_bridge
from jax._src.clusters import ClusterEnv
from jax._src.interpreters import batching, mlir
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
from jax.extend.core import ClosedJaxpr
from jax.extend.random import threefry2x32_p
from jax.interpreters import partial_eval
from jax.stages import Lowered, Traced
from jaxlib import _jax

_read_cache_entry = compilation_cache.get_executable_and_time


def has_started() -> bool:
    """Returns whether JAX has started its back ends, after which most options have no effect."""
    return xla_bridge.backends_are_initialized()


def is_tracing() -> bool:
    """Returns whether the caller runs under `jit`, `vmap` or another of JAX's transformations."""
    return not core.trace_state_clean()


# Compiling.


def lower_with_unrolled_random_bits(traced: Traced) -> Lowered:
    """Lowers a CPU program with the rule for random bits that the other platforms use.

    On a CPU, JAX draws random bits in a loop of some seventy small kernels, which costs more than
    the step of a small env. The other rule gives the same bits in one kernel.
    """
    rules = ((threefry2x32_p, mlir._lowerings[threefry2x32_p].rule),)
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))


def add_option(program: Lowered, name: str, value: Any) -> None:
    """Gives a lowered program an option for the compiler, which `jax.jit` takes only beforehand."""
    lowering: Any = program._lowering
    lowering._compiler_options_kvs += ((name, value),)


def inputs_needed(traced: Traced, outputs: list[bool]) -> list[bool]:
    """Returns which leaves of a function's arguments it reads to compute the chosen outputs."""
    return partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, outputs)[1]


def without_dead_code(program: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a jaxpr without what its results do not depend on. It keeps all its arguments."""
    live, _ = partial_eval.dce_jaxpr(program.jaxpr, True, instantiate=True)
    return ClosedJaxpr(live, program.consts)


def scan_counts(equation: Any) -> tuple[int, int]:
    """Returns how many of a scan's operands are fixed, and how many after those are carried."""

    def count_whole(outside: list[Any], inside: list[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    # The body sees what is carried or fixed whole, and one row of all that is scanned or stacked.
    body = equation.params["jaxpr"].jaxpr
    num_carried = count_whole(equation.outvars, body.outvars)
    return count_whole(equation.invars, body.invars) - num_carried, num_carried


def forget_side_effects(program: Lowered) -> None:
    """Stops JAX from tracking the program's side effects for `jax.effects_barrier`.

    The tracking costs a millisecond a launch. That is half of a whole iteration of A2C on
    envpool's CartPole, which takes 40 steps at the 20,000 a second of docs/performance.md.
    """
    program._lowering.compile_args["unordered_effects"] = []


def without_writing_the_cache() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which this thread, and no other, adds nothing to the disk cache."""
    return config.persistent_cache_min_compile_time_secs(math.inf)


def caching_every_program() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which this thread adds even the smallest programs to the disk cache."""
    return config.persistent_cache_min_compile_time_secs(0.0)


def replace_damaged_cache_entries() -> None:
    """Makes JAX compile anew, and store the result, when it cannot read an entry of its cache.

    A full disk or a kill leaves an entry cut short. JAX never writes over an entry, so every later
    run would warn about it and compile again.
    """

    def read_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
        try:
            return _read_cache_entry(key, *arguments, **options)
        except Exception:  # The decompressors and XLA share no error class.
            Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
            return None, None

    compilation_cache.get_executable_and_time = read_or_remove  # type: ignore[assignment]


# Debugging.


def is_staging() -> bool:
    """Returns whether the caller's operations are being recorded, as under `jit`, and not run."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def numbers_of(x: Any) -> np.ndarray | None:
    """Returns the numbers inside the tracers of `grad` and `vmap`, with mapped axes first."""
    if isinstance(x, batching.BatchTracer):
        inner = numbers_of(x.val)
        if inner is None or x.batch_dim is None:
            return inner
        outer_axes = inner.ndim - x.val.ndim
        return np.moveaxis(inner, outer_axes + x.batch_dim, outer_axes)
    if isinstance(x, core.Tracer):
        return numbers_of(x.primal) if hasattr(x, "primal") else None
    return (
        None if jax.numpy.issubdtype(core.typeof(x).dtype, jax.dtypes.extended) else np.asarray(x)
    )


def recorded_traceback() -> TracebackType | None:
    """Returns where the running operation was written, if it runs later, as in a backward pass."""
    recorded = source_info_util._source_info_context.context.traceback
    return recorded and recorded.as_python_traceback()


def observing_operations(
    observe: Callable[[list[Any], list[Any]], None],
) -> contextlib.AbstractContextManager[None]:
    """Returns a context that passes the inputs and outputs of this thread's operations on."""
    run = core.EvalTrace.process_primitive
    thread = threading.current_thread()

    def run_and_observe(trace: Any, primitive: Any, inputs: Any, params: Any) -> Any:
        result = run(trace, primitive, inputs, params)
        if threading.current_thread() is thread:
            observe(list(inputs), [x for x in jax.tree.leaves(result) if isinstance(x, jax.Array)])
        return result

    return patched(core.EvalTrace, "process_primitive", run_and_observe)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of a class or a module for the time of a block."""
    before = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is None:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


# Runs of several processes. JAX has no public form of any of these.


def key_value_store() -> Any:
    """Returns the client of the coordinator's store, through which processes exchange text."""
    store = distributed.global_state.client
    assert store
    return store


def process_index_and_count() -> tuple[int, int]:
    """Returns what `jax.process_index` and `jax.process_count` would, without starting JAX."""
    return distributed.global_state.process_id, distributed.global_state.num_processes


def leave_cluster() -> None:
    """Disconnects from the other processes, so that JAX can start as a process of its own."""
    jax.distributed.shutdown()
    # The shutdown leaves these two as they were.
    distributed.global_state.process_id = 0
    distributed.global_state.num_processes = 1


def detect_coordinator(timeout_seconds: int) -> str | None:
    """Returns the coordinator's address as JAX derives it from the launcher's variables."""
    address, *_ = ClusterEnv.auto_detect_unset_distributed_params(
        None, None, None, None, None, timeout_seconds
    )
    return address


def bind_cpu_collectives(address: str) -> None:
    """Makes gloo listen on `address`. It would otherwise use the address of the host's name."""

    def cpu_client() -> Any:
        store = distributed.global_state.client
        if not store or jax.config.values["jax_cpu_collectives_implementation"] != "gloo":
            return xla_bridge.make_cpu_client()
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(store, hostname=address))

    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)
