"""Which devices a cohort gets, and how many of its members each trains at once."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxrl import xla
from jaxrl.errors import UsageError
from jaxrl.layout import Layout
from jaxrl.training.hosts import Hosts
from jaxrl.training.plan import Plan, rollout_bytes
from jaxrl.types import DeviceEnv

_WORKING_SHARE = 0.6  # of a device's memory, for one call; the rest holds other members' states
_COPIES_TO_SAVE = 2  # the state, and the stack of it that is written
# A CPU is fastest with just enough members at once to fill its vectors, and slows down once they
# fall out of the cache.
_CPU_ROWS = 4096
_CPU_ROLLOUT_BYTES = 2**21
_CPU_LEAST_BATCHES = 4  # so that a small population still has work for several cores


def cpu_devices(asked: int | str | None, population: bool) -> int:
    """How many devices a CPU should count as."""
    if isinstance(asked, int):
        return asked
    return xla.cores() if asked == "all" or population else 1


def choose_devices(asked: int | str | None, population: bool, hosts: Hosts) -> list[Any]:
    """The devices of every process, in the order of the processes."""
    local = jax.local_devices()
    on_cpu = local[0].platform == "cpu"
    if isinstance(asked, int):
        number = asked
    else:
        every = asked == "all" or (population and on_cpu) or (hosts.count > 1 and not on_cpu)
        number = len(local) if every else 1
    present = min(hosts.exchange(len(local)))
    if isinstance(asked, int) and asked > present:
        late = f"Set JAX_NUM_CPU_DEVICES={asked} before Python starts, or lower devices."
        raise UsageError(
            f"devices = {asked}, but JAX has {present} on a host. "
            + (late if on_cpu else "Lower devices, or use devices = all.")
        )
    number = min(hosts.exchange(number))
    if hosts.count == 1:
        return local[:number]
    return [d for process in range(hosts.count) for d in jax.local_devices(process)[:number]]


def choose_layout(devices: list[Any], plan: Plan, members: int) -> Layout:
    """Spreads the members if there are enough of them, and else also each member's envs."""
    processes = len({device.process_index for device in devices})
    if plan.run.devices is None and processes == 1:
        # Only whole members are spread unasked: their bits do not depend on the devices.
        return Layout(devices[: -(-members // _most_at_once(plan, members))])
    if members >= len(devices):
        return Layout(devices)
    local, num_envs = len(devices) // processes, plan.agent.job.num_envs
    groups = 1 if isinstance(plan.env, DeviceEnv) else plan.env.groups
    for shards in (len(devices) // math.gcd(members, len(devices)), len(devices)):
        if num_envs % (shards * groups) == 0 and (shards % local == 0 or local % shards == 0):
            return Layout(devices, shards)
    if members > 1:
        return Layout(devices)
    multiple = len(devices) * groups
    in_groups = f" in each of env_groups = {groups}" if groups > 1 else ""
    raise UsageError(
        f"num_envs = {num_envs} does not divide over {len(devices)} devices{in_groups}. Set "
        f"num_envs to a multiple of {multiple}, such as {-(-num_envs // multiple) * multiple}."
    )


def choose_width(layout: Layout, plan: Plan, members: int) -> int:
    """Members on each device at once, as far as that can be told before compiling."""
    num_envs, length = plan.agent.job.num_envs, plan.agent.rollout_length
    rollout = in_memory(layout, rollout_bytes(plan.env.spec, num_envs, length) // layout.env_shards)
    sizes = f"num_envs * rollout_length = {num_envs} * {length}"
    xla.require_memory(rollout, f"a rollout of {sizes} steps", "Lower one of the two.")
    width = min(_most_at_once(plan, members), -(-members // layout.member_shards))
    return narrowed(layout, members, width, rollout * width)


def narrowed(layout: Layout, members: int, width: int, needed: int) -> int:
    """`width` if its `needed` bytes fit, or else a smaller one that gives even batches."""
    available = xla.device_memory()
    if not available or needed <= _WORKING_SHARE * available:
        return width
    fits = max(1, int(width * _WORKING_SHARE * available / needed))
    return _evenly(-(-members // layout.member_shards), fits)


def must_park(resting: Sequence[int]) -> bool:
    """Whether the cohorts' states, of these sizes, must wait outside the device's memory."""
    if jax.default_backend() == "cpu":
        fix = "Train fewer members in one run, or smaller networks."
        xla.require_memory(_COPIES_TO_SAVE * sum(resting), "saving every member's state", fix)
        return False
    available = xla.device_memory()
    return available is not None and sum(resting) > (1 - _WORKING_SHARE) * available


def describe(names: Sequence[str], hosts: Hosts, programs: int, batches: int) -> str:
    """`names` are those of the devices in use."""
    text = f"device: {names[0]}" if len(names) == 1 else f"devices: {len(names)} x {names[0]}"
    text += f", in {hosts.count} processes" if hosts.count > 1 else ""
    text += f"; members take turns in {batches:,} batches" if batches > 1 else ""
    return text + (f" of {programs:,} programs" if programs > 1 else "")


def in_memory(layout: Layout, per_device: int) -> int:
    """What so many bytes on each device take of `xla.device_memory`, which CPU devices share."""
    return per_device * (layout.local_devices if jax.default_backend() == "cpu" else 1)


def _most_at_once(plan: Plan, members: int) -> int:
    """It must not depend on the number of cores, since it decides how sums are rounded."""
    if plan.agent.job.platform != "cpu":
        return members
    size = rollout_bytes(plan.env.spec, plan.agent.job.num_envs, plan.agent.rollout_length)
    limits = _CPU_ROWS // plan.batch, _CPU_ROLLOUT_BYTES // size, members // _CPU_LEAST_BATCHES
    return _evenly(members, max(1, min(limits)))


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts, of `most` or less, that hold `total`."""
    return -(-total // -(-total // most))
