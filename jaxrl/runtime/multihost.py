"""The processes of a run: finding them, and letting them agree."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax._src import distributed
from jax._src.clusters import ClusterEnv
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import multihost_utils

from jaxrl.errors import DivergenceError, HostError, UsageError
from jaxrl.loggers.console import Console
from jaxrl.runtime import listening
from jaxrl.training.run_settings import LaunchSettings

_HEARTBEAT_SECONDS = 30  # after which JAX ends every process, even one inside a collective
_JOIN_SECONDS = 300
_PATIENCE_MS = 24 * 3600 * 1000  # a slow process is waited for; the heartbeat finds a dead one
# For each launcher: the number of processes, and this one's number on its own host.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_SIGNS_OF_LOSS = ("gloo", "nccl", "unavailable:", "coordination")
_FAILED = "!"  # no JSON starts with it
_rounds = itertools.count()  # names each exchange; all processes count alike


@dataclass(frozen=True)
class ProcessGroup:
    """This process among those of its run. All of them must make the same calls in one order."""

    index: int = 0
    count: int = 1

    @property
    def is_primary(self) -> bool:
        """Whether this is the process that writes the run's folder."""
        return self.index == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's `value`, which JSON must be able to hold."""
        if self.count == 1:
            return [value]
        store, turn = self._post(json.dumps(value, default=repr))
        values = []
        for index in range(self.count):
            text = store.blocking_key_value_get(f"jaxrl/{turn}/{index}", _PATIENCE_MS)
            if text.startswith(_FAILED):
                raise HostError(f"process {index} failed with {text.removeprefix(_FAILED)}")
            values.append(json.loads(text))
        store.key_value_delete(f"jaxrl/{turn - 1}/{self.index}")  # all have read it by now
        return values

    @contextlib.contextmanager
    def barrier(self) -> Iterator[None]:
        """Waits for all at the block's end. A `UsageError` in one process is raised in all."""
        try:
            yield
        except UsageError as error:
            self.all_gather(str(error))
            raise
        for index, mistake in enumerate(self.all_gather(None)):
            if mistake:
                raise UsageError(f"in process {index}: {mistake}")

    def on_primary(self, function: Callable[[], Any]) -> Any:
        """Calls `function` in the first process alone, and gives all its result."""
        with self.barrier():
            result = function() if self.is_primary else None
        return self.all_gather(result)[0]

    def broadcast(self, arrays: Any, like: Any) -> Any:
        """The first process's pytree of NumPy arrays, whose shapes are `like`."""
        if self.count == 1:
            return arrays
        own = (
            arrays if self.is_primary else jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like)
        )
        received = multihost_utils.broadcast_one_to_all(own, is_source=self.is_primary)
        # It is a sum, which widens booleans.
        return jax.tree.map(lambda x, shape: np.asarray(x, shape.dtype), received, like)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Tells the others if this process fails, and says so if one of them has gone."""
        try:
            yield
        except (UsageError, DivergenceError, HostError):  # all processes raise these together
            raise
        except Exception as error:
            if self.count == 1:
                raise
            cause = str(error).partition("\n")[0][:300]
            if not any(sign in str(error).lower() for sign in _SIGNS_OF_LOSS):
                self._post(f"{_FAILED}{type(error).__name__}: {cause}")
                raise
            raise HostError(
                f"process {self.index} lost contact with another of the run's {self.count} "
                "processes. `jaxrl resume` carries on from the latest checkpoint.\n"
                f"JAX reported: {cause}"
            ) from error

    def _post(self, text: str) -> tuple[Any, int]:
        store, turn = distributed.global_state.client, next(_rounds)
        assert store
        store.key_value_set(f"jaxrl/{turn}/{self.index}", text)
        return store, turn


def join(launch: LaunchSettings, command: Any, console: Console) -> ProcessGroup:
    """Joins the processes that were started with this one, if all were given one `command`."""
    explicit = _check(launch)
    if launch.processes == 1:
        return ProcessGroup()
    connects = not jax.distributed.is_initialized()
    if connects:
        if not explicit and not _was_launched():
            return ProcessGroup()
        if backends_are_initialized():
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
    state = distributed.global_state
    process_group = ProcessGroup(state.process_id, state.num_processes)
    if len({json.dumps(x, sort_keys=True) for x in process_group.all_gather(command)}) == 1:
        return process_group
    if explicit:
        raise UsageError(
            "the processes were given different commands. Only process_id may differ between them."
        )
    console.warn("the processes were given different commands, so each trains a run of its own.")
    if connects:
        jax.distributed.shutdown()
        state.process_id, state.num_processes = 0, 1  # which the shutdown leaves as they were
        _show_gpus("all")
    return ProcessGroup()


def _check(launch: LaunchSettings) -> bool:
    """Whether the user has asked in so many words for several processes."""
    size, own = launch.processes, launch.process_id
    if size is not None and own is not None and own >= size:
        raise UsageError(f"process_id = {own}: it must be below processes = {size}.")
    given = {"coordinator": launch.coordinator, "processes": size, "process_id": own}
    given["coordinator"] = launch.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    explicit = size != 1 and (launch.coordinator, size, own) != (None, None, None)
    missing = [name for name, value in given.items() if value is None]
    if explicit and missing and not (_was_launched() or jax.distributed.is_initialized()):
        raise UsageError(
            f"{' and '.join(missing)} must be given too: without mpirun or srun, each process "
            "needs coordinator, processes and process_id."
        )
    return explicit


def _was_launched() -> bool:
    if "SLURM_PTY_PORT" in os.environ and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return False  # a shell from `srun --pty`, which is one process whatever its step's size
    several_tpu_hosts = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return several_tpu_hosts or any(os.environ.get(size, "1") != "1" for size, _ in _LAUNCHERS)


def _connect(launch: LaunchSettings) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    coordinator = launch.coordinator or os.environ.get("JAX_COORDINATOR_ADDRESS")
    told_all = None not in (coordinator, launch.processes, launch.process_id)
    try:
        if not coordinator:
            coordinator, *_ = ClusterEnv.auto_detect_unset_distributed_params(
                None, None, None, None, None, _JOIN_SECONDS
            )
        jax.distributed.initialize(
            coordinator,
            launch.processes,
            launch.process_id,
            cluster_detection_method="deactivate" if told_all and not _was_launched() else None,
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
    """Deals a host's GPUs to its processes. Under a launcher, JAX would show each just one."""
    local = next((os.environ[name] for _, name in _LAUNCHERS if name in os.environ), None)
    chosen = "JAX_LOCAL_DEVICE_IDS" in os.environ or backends_are_initialized()
    if process_group.count == 1 or local is None or chosen:
        return
    each = devices if isinstance(devices, int) else 1
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices == "all" or (listed and len(listed.split(",")) <= each):  # the launcher dealt them
        _show_gpus("all")
    else:
        own = range(int(local) * each, (int(local) + 1) * each)
        _show_gpus(",".join(map(str, own)))


def _show_gpus(which: str) -> None:
    for name in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
        jax.config.update(name, which)
