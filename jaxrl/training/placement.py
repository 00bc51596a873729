"""Which devices a cohort gets, and how many of its members each trains at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl import spaces
from jaxrl.core.env import DeviceEnv
from jaxrl.errors import UsageError
from jaxrl.runtime import hardware, xla
from jaxrl.runtime.mesh import DeviceMesh
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.training.resolve import Experiment, rollout_bytes

_WORKING_SHARE = 0.6  # of a device's memory, for the calls; the rest holds other members' states
# A CPU is fastest with just enough members at once to fill its vectors, and slows down once they
# fall out of the cache.
_CPU_ROWS = 4096
_CPU_ROLLOUT_BYTES = 2**21
_CPU_LEAST_BATCHES = 4  # so that a small population still has work for several cores
_HOST_ENV_FACTOR = 4  # a step from the host has a fixed cost, which more members share


@dataclass(frozen=True)
class DeviceResources:
    """What a run has to work with. It is the same in every process, so that all plan alike."""

    devices: list[Any]  # in the order of their processes
    processes: int
    memory: float  # the bytes of one device; CPU devices have equal shares of their host's

    @classmethod
    def find(cls, asked: int | str, process_group: ProcessGroup) -> "DeviceResources":
        """The first `asked` devices of every process."""
        local = xla.local_devices()
        on_cpu = local[0].platform == "cpu"
        present, memory = map(
            min, zip(*process_group.all_gather([len(local), xla.device_memory()]), strict=True)
        )
        number = asked if isinstance(asked, int) else present
        if number > present:
            late = f"Set JAX_NUM_CPU_DEVICES={asked} before Python starts, or lower devices."
            raise UsageError(
                f"devices = {asked}, but JAX has {present} on a host. "
                + (late if on_cpu else "Lower devices, or use devices = all.")
            )
        each = (
            [local]
            if process_group.count == 1
            else map(jax.local_devices, range(process_group.count))
        )
        devices = [device for own in each for device in own[:number]]
        return cls(devices, process_group.count, memory / number if on_cpu else memory)

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    def mesh(self, experiment: Experiment, members: int) -> DeviceMesh:
        """Spreads the members if there are enough of them, and else also each member's envs."""
        size, num_envs = len(self.devices), experiment.algorithm.context.num_envs
        if members >= size:
            return DeviceMesh(self.devices)
        local = size // self.processes
        groups = 1 if isinstance(experiment.env, DeviceEnv) else experiment.env.groups
        for shards in (size // math.gcd(members, size), size):
            if num_envs % (shards * groups) == 0 and (shards % local == 0 or local % shards == 0):
                return DeviceMesh(self.devices, shards)
        if members > 1:
            return DeviceMesh(self.devices)
        multiple = size * groups
        in_groups = f" in each of env_groups = {groups}" if groups > 1 else ""
        raise UsageError(
            f"num_envs = {num_envs} does not divide over {size} devices{in_groups}. Set num_envs "
            f"to a multiple of {multiple}, such as {-(-num_envs // multiple) * multiple}."
        )

    def first_width(self, mesh: DeviceMesh, experiment: Experiment, members: int) -> int:
        """Members on each device at once, as far as that can be told before compiling."""
        num_envs, length = (
            experiment.algorithm.context.num_envs,
            experiment.algorithm.rollout_length,
        )
        rollout = rollout_bytes(experiment.env.spec, num_envs, length) // mesh.env_shards
        sizes = f"num_envs * rollout_length = {num_envs} * {length}"
        self.require(rollout, f"a rollout of {sizes} steps", "Lower one of the two.")
        each = mesh.share(members)
        width = _evenly(each, _most_at_once(experiment, members))
        return self.narrowed(each, width, rollout * width)

    def narrowed(self, members: int, width: int, needed: int) -> int:
        """`width` if its `needed` bytes fit, or else one that deals a device's members evenly."""
        room = _WORKING_SHARE * self.memory
        return width if needed <= room else _evenly(members, max(1, int(width * room / needed)))

    def threads(self, experiment: Experiment, needed: int) -> int:
        """How many batches of `needed` bytes train at the same time, which changes no result.

        XLA hardly spreads a small program over a CPU's cores, so each core takes a batch.
        """
        if not self.on_cpu or len(self.devices) > 1 or not isinstance(experiment.env, DeviceEnv):
            return 1
        return max(1, int(min(xla.cores(), _WORKING_SHARE * self.memory / max(needed, 1))))

    def must_offload(self, resting: int, saved: int, turns: int) -> bool:
        """Whether states of `resting` bytes on each device must wait outside its memory.

        A checkpoint copies `saved` of those bytes.
        """
        if self.on_cpu:
            fix = "Train fewer members in one run, or smaller networks or replay buffers."
            self.require(resting + saved, "saving every member's state", fix)
        return not self.on_cpu and turns > 1 and resting > (1 - _WORKING_SHARE) * self.memory

    def require(self, needed: int, what: str, fix: str) -> None:
        """Refuses what a device could not hold even with nothing else in it."""
        if needed > self.memory:
            raise UsageError(
                f"{what} takes {needed / 1e9:,.1f} GB, and the device has "
                f"{self.memory / 1e9:,.1f} GB of memory. {fix}"
            )

    def describe(self, turns: Sequence[int]) -> str:
        """`turns` is each cohort's number of batches."""
        name, size = hardware.name(self.devices[0]), len(self.devices)
        text = f"device: {name}" if size == 1 else f"devices: {size} x {name}"
        text += f", in {self.processes} processes" if self.processes > 1 else ""
        text += f"; members take turns in {sum(turns):,} batches" if sum(turns) > 1 else ""
        return text + (f" of {len(turns):,} programs" if len(turns) > 1 else "")


def _most_at_once(experiment: Experiment, members: int) -> int:
    """It must not depend on the number of cores, since it decides how sums are rounded."""
    if experiment.algorithm.context.platform != "cpu":
        return members
    size = rollout_bytes(
        experiment.env.spec,
        experiment.algorithm.context.num_envs,
        experiment.algorithm.rollout_length,
    )
    fits = min(_CPU_ROWS / experiment.steps_per_iteration, _CPU_ROLLOUT_BYTES / size)
    if isinstance(experiment.env, DeviceEnv):
        return max(1, min(int(fits), members // _CPU_LEAST_BATCHES))
    # vmap turns convolutions into grouped ones, which a CPU runs slowly.
    images = spaces.images(experiment.env.spec.observation)
    return 1 if images else max(1, int(_HOST_ENV_FACTOR * fits))


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts, of `most` or less, that hold `total`."""
    return -(-total // -(-total // most))
