"""Connects the processes of a run, and lets them exchange values."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxrl.errors import DivergenceError, HostError, UsageError
from jaxrl.runtime import jax_internals, listening

_HEARTBEAT_SECONDS = 30  # Without one, JAX ends every process, even one inside a collective.
_JOIN_SECONDS = 300
_PATIENCE_MS = 24 * 3600 * 1000  # A slow process is waited for. The heartbeat finds a dead one.
# Each launcher's variables for the number of processes, and for this one's number on its host.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_SIGNS_OF_DISCONNECTION = ("gloo", "nccl", "unavailable:", "coordination")
_FAILED = "!"  # No JSON text starts with this.
_exchanges = itertools.count()  # It numbers the exchanges, alike in all processes.


class ClusterOptions(Protocol):
    """The user's settings for finding the other processes. Each is None if it was not given."""

    @property
    def coordinator(self) -> str | None: ...

    @property
    def processes(self) -> int | None: ...

    @property
    def process_id(self) -> int | None: ...


class Messages(Protocol):
    """Shows notices and warnings to the user."""

    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


@dataclass(frozen=True)
class ProcessGroup:
    """The processes of a run, of which this is number `index` of `count`.

    All of them must call the same methods in the same order.
    """

    index: int = 0
    count: int = 1

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that writes the run's folder."""
        return self.index == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every process's `value`, which JSON must be able to hold."""
        if self.count == 1:
            return [value]
        store = jax_internals.key_value_store()
        exchange = self._publish(json.dumps(value, default=repr))
        values = []
        for index in range(self.count):
            text = store.blocking_key_value_get(f"jaxrl/{exchange}/{index}", _PATIENCE_MS)
            if text.startswith(_FAILED):
                raise HostError(f"process {index} failed with {text.removeprefix(_FAILED)}")
            values.append(json.loads(text))
        store.key_value_delete(f"jaxrl/{exchange - 1}/{self.index}")  # All have read it by now.
        return values

    @contextlib.contextmanager
    def barrier(self) -> Iterator[None]:
        """Waits for all processes at the block's end, and raises any `UsageError` in them all."""
        try:
            yield
        except UsageError as error:
            self.all_gather(str(error))
            raise
        for index, message in enumerate(self.all_gather(None)):
            if message:
                raise UsageError(f"in process {index}: {message}")

    def on_primary(self, function: Callable[[], Any]) -> Any:
        """Calls `function` in the primary process alone, and returns its result in all."""
        with self.barrier():
            result = function() if self.is_primary else None
        return self.all_gather(result)[0]

    def broadcast(self, arrays: Any, like: Any) -> Any:
        """Returns the primary process's pytree of NumPy arrays, which has the shapes of `like`."""
        if self.count == 1:
            return arrays
        if not self.is_primary:
            arrays = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        received = multihost_utils.broadcast_one_to_all(arrays, is_source=self.is_primary)
        # The broadcast is a sum, which widens booleans.
        return jax.tree.map(lambda x, shape: np.asarray(x, shape.dtype), received, like)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Tells the other processes if this one fails, and raises `HostError` if one has gone."""
        try:
            yield
        except (UsageError, DivergenceError, HostError):  # All processes raise these together.
            raise
        except Exception as error:
            if self.count == 1:
                raise
            cause = str(error).partition("\n")[0][:300]
            if not any(sign in str(error).lower() for sign in _SIGNS_OF_DISCONNECTION):
                self._publish(f"{_FAILED}{type(error).__name__}: {cause}")
                raise
            raise HostError(
                f"process {self.index} lost contact with another of the run's {self.count} "
                "processes. `jaxrl resume` carries on from the latest checkpoint.\n"
                f"JAX reported: {cause}"
            ) from error

    def _publish(self, text: str) -> int:
        """Offers `text` to the other processes, and returns the number of this exchange."""
        exchange = next(_exchanges)
        jax_internals.key_value_store().key_value_set(f"jaxrl/{exchange}/{self.index}", text)
        return exchange


def join(launch: ClusterOptions, command: Any, console: Messages) -> ProcessGroup:
    """Connects to the processes that were started together with this one.

    Args:
        launch: The user's settings. Without any, the variables of mpirun, srun or a TPU pod decide.
        command: What the user has asked for, as JSON values. Processes that a launcher started
            with different commands each train a run of their own.
        console: Receives notices and warnings.

    Returns:
        The processes that share this run, which may be this one alone.
    """
    explicit = _asks_for_cluster(launch)
    if launch.processes == 1:
        return ProcessGroup()
    connects = not jax.distributed.is_initialized()
    if connects:
        if not explicit and not _was_launched():
            return ProcessGroup()
        if jax_internals.has_started():
            late = (
                "JAX had already started, so this process cannot join the others. Call "
                "jax.distributed.initialize first, or jaxrl.train before any other use of JAX."
            )
            if explicit:
                raise UsageError(late)
            console.warn(f"{late} It trains alone, as processes = 1 asks without this warning.")
            return ProcessGroup()
        if launch.process_id in (0, None):
            console.say("waiting for the other processes (--processes 1 trains alone)")
        _connect(launch)
    process_group = ProcessGroup(*jax_internals.process_index_and_count())
    if len({json.dumps(x, sort_keys=True) for x in process_group.all_gather(command)}) == 1:
        return process_group
    if explicit:
        raise UsageError(
            "the processes were given different commands. Only process_id may differ between them."
        )
    console.warn("the processes were given different commands, so each trains a run of its own.")
    if connects:
        jax_internals.leave_cluster()
        _show_gpus("all")
    return ProcessGroup()


def _coordinator(launch: ClusterOptions) -> str | None:
    return launch.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")


def _asks_for_cluster(launch: ClusterOptions) -> bool:
    """Checks the settings, and returns whether they ask for several processes."""
    count = launch.processes
    index = launch.process_id
    if count is not None and index is not None and index >= count:
        raise UsageError(f"process_id = {index}: it must be below processes = {count}.")
    given = {"coordinator": _coordinator(launch), "processes": count, "process_id": index}
    explicit = count != 1 and (launch.coordinator, count, index) != (None, None, None)
    missing = [name for name, value in given.items() if value is None]
    if explicit and missing and not (_was_launched() or jax.distributed.is_initialized()):
        raise UsageError(
            f"{' and '.join(missing)} must be given too: without mpirun or srun, each process "
            "needs coordinator, processes and process_id."
        )
    return explicit


def _was_launched() -> bool:
    if "SLURM_PTY_PORT" in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return False  # A shell from `srun --pty` is one process, whatever its step's size.
    several_tpu_hosts = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return several_tpu_hosts or any(os.environ.get(size, "1") != "1" for size, _ in _LAUNCHERS)


def _connect(launch: ClusterOptions) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    coordinator = _coordinator(launch)
    fully_given = None not in (coordinator, launch.processes, launch.process_id)
    try:
        if not coordinator:
            coordinator = jax_internals.detect_coordinator(_JOIN_SECONDS)
        jax.distributed.initialize(
            coordinator,
            launch.processes,
            launch.process_id,
            cluster_detection_method="deactivate" if fully_given and not _was_launched() else None,
            initialization_timeout=_JOIN_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
        )
        assert coordinator
        listening.confine_collectives(coordinator)
    except (OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"the processes could not join: {cause} Give coordinator, processes and process_id, "
            "or processes = 1 to train alone."
        ) from None


def show_own_gpus(process_group: ProcessGroup, devices: int | str) -> None:
    """Shares a host's GPUs among its processes, with `devices` for each.

    Under a launcher, JAX would otherwise show each process just one.
    """
    local_rank = next((os.environ[name] for _, name in _LAUNCHERS if name in os.environ), None)
    already_chosen = "JAX_LOCAL_DEVICE_IDS" in os.environ or jax_internals.has_started()
    if process_group.count == 1 or local_rank is None or already_chosen:
        return
    per_process = devices if isinstance(devices, int) else 1
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    launcher_shared_them = visible and len(visible.split(",")) <= per_process
    if devices == "all" or launcher_shared_them:
        _show_gpus("all")
    else:
        first = int(local_rank) * per_process
        _show_gpus(",".join(map(str, range(first, first + per_process))))


def _show_gpus(which: str) -> None:
    for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
        jax.config.update(name, which)
