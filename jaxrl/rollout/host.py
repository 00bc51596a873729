"""What the stepwise and the compiled loop share, for envs that step outside JAX.

M is the number of members in a batch, N the number of envs of each, and T the length of a rollout.
The envs are split into groups, so that one group can step while the policy acts on another. Each
group is one pool, and holds an equal part of the envs of every member and every device.
"""

import abc
import operator
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core import keys
from jaxrl.core.algorithm import Act
from jaxrl.core.env import HostEnv, RunningEnvs, info_columns
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import BUFFER_SPECS, PackedSteps, RolloutBuffer, RolloutWriter
from jaxrl.runtime.mesh import BY_ENV, BY_MEMBER, BY_TIMESTEP, DeviceMesh, shapes
from jaxrl.spaces.preprocessing import MASK

ROLLOUT_SPECS = Rollout(BY_TIMESTEP, BY_TIMESTEP, BY_TIMESTEP, BY_ENV)  # type: ignore[arg-type]


class FinishedEpisode(NamedTuple):
    """An episode that has ended in a host env."""

    member: int
    env: int
    timestep: int  # How many steps its env had taken since the start of the run.
    episode_return: float
    length: int
    time: float  # When it ended, by `time.time`.
    info: list[float]


@dataclass
class ActionHistory:
    """What `exact_resume` needs to bring envs back to their state, and to check that it did.

    Attributes:
        digests: For each member, a sum of checksums of what this process's envs have shown, `[M]`.
        actions: The actions of each rollout, `[M, T, N]`. The caller empties the list.
    """

    digests: np.ndarray
    actions: list[PyTree] = field(default_factory=list)


@dataclass
class HostCollectorState:
    """The running envs of one batch of members, between rollouts.

    Attributes:
        envs: This process's share of the envs.
        carry: The policy's carry, `[M, N]`.
        latest_steps: For each group, the timesteps on which the policy acts next.
        episodes: The episodes that have ended. The caller empties the list.
        history: If this is set, every rollout adds to it.
    """

    envs: RunningEnvs
    carry: PyTree
    latest_steps: list[PackedSteps] = field(default_factory=list)
    episodes: list[FinishedEpisode] = field(default_factory=list)
    history: ActionHistory | None = None

    def wait_until_ready(self) -> None:
        """Waits for any preparation that goes on in the background."""

    def close(self) -> None:
        """Closes the envs."""
        self.envs.close()


class Stopwatch:
    """Adds up the host's time by what it was spent on."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.restart()

    def restart(self) -> None:
        """Starts a new lap, without counting the time since the last one."""
        self._lap_start = time.perf_counter()

    def lap(self, name: str, wait_for: PyTree = None) -> float:
        """Waits for the device to compute `wait_for`, adds the lap to `name`, and returns it."""
        if wait_for is not None:  # All the results of one call are ready together.
            jax.block_until_ready(jax.tree.leaves(wait_for)[:1])
        now = time.perf_counter()
        elapsed = now - self._lap_start
        self._lap_start = now
        self.seconds[name] += elapsed
        return elapsed


class HostCollector(abc.ABC):
    """Collects rollouts for a batch of members from this process's share of their envs.

    Compile the programs from `lower` and pass them to `use`. Then `start` builds envs, and each
    call of `collect` takes one rollout from them.

    Args:
        env: The kind of env to run.
        act: The policy, as a function of one env's timestep.
        initial_carry: The policy's carry for one env before its first step.
        param_shapes: The shapes of one member's parameters.
        mesh: The devices over which members and envs are spread.
        members: M, the number of members.
        num_envs: N, the number of envs for each member.
        length: T, the number of steps in each rollout.
    """

    def __init__(
        self,
        env: HostEnv,
        act: Act,
        initial_carry: PyTree,
        param_shapes: PyTree,
        mesh: DeviceMesh,
        *,
        members: int,
        num_envs: int,
        length: int,
    ) -> None:
        self.stopwatch = Stopwatch()
        self._env = env
        self._param_shapes = param_shapes
        self._mesh = mesh
        self._members = members
        self._writer = RolloutWriter(
            env.spec, act, initial_carry, num_envs, env.groups, length, len(info_columns(env))
        )
        self._local_members, envs_by_shard = mesh.local(members, num_envs)
        by_group = envs_by_shard.reshape(len(envs_by_shard), env.groups, -1).swapaxes(0, 1)
        self._local_envs = by_group.reshape(env.groups, -1)
        self._buffer_shapes = self._writer.buffer_shapes(param_shapes)  # These are one member's.
        self._buffer: RolloutBuffer | None = None
        self._to_env = jax.jit(self._writer.to_env)

    @property
    def rollout_shapes(self) -> Rollout:
        """The shapes of one member's rollout."""
        buffer = self._buffer_shapes
        steps = jax.eval_shape(PackedSteps.unpack, buffer.steps)
        return Rollout(steps, buffer.action, buffer.extras, buffer.carry)

    def lower(self) -> list[Lowered]:
        """Lowers the programs that serve all the envs which `start` builds."""

        def blank(root: Array) -> tuple[RolloutBuffer]:
            return (jax.tree.map(jnp.zeros_like, self._buffer_shapes),)

        return [self._mesh.lower(blank, (self._root_shapes, BY_MEMBER), out=(BUFFER_SPECS,))]

    def use(self, programs: list[Compiled]) -> None:
        """Takes the compiled forms of the programs from `lower`, in the same order."""
        (self._blank,) = programs

    def start(self, roots: np.ndarray, iteration: int) -> HostCollectorState:
        """Builds and resets the envs.

        Args:
            roots: The data of each member's root key, `[M, 2]`.
            iteration: The iteration at which the envs start. An env's seed depends only on this,
                on its member's root and on its own number.
        """
        env_keys = keys.for_envs(roots[self._local_members], self._writer.num_envs, iteration)
        by_group = env_keys[:, self._local_envs].swapaxes(0, 1)
        envs = self._env.start(by_group.reshape(self._env.groups, -1, env_keys.shape[-1]))
        lead = (self._members, self._writer.num_envs)
        carry = jax.tree.map(
            lambda x: np.broadcast_to(x, lead + x.shape), self._writer.initial_carry
        )
        state = self._new_state(envs, self._mesh.put(carry, BY_ENV))
        self._set_latest_steps(state, envs.first)
        return state

    def collect(
        self,
        state: HostCollectorState,
        params: PyTree,
        roots: Array,
        iteration: int,
        then: Callable[[Rollout], None] = lambda rollout: None,
    ) -> Rollout:
        """Collects one rollout, and advances `state` in place.

        Args:
            state: The envs, from `start`.
            params: The policies' parameters, `[M, ...]`. The device may still be computing them,
                and the wait then counts as time spent on learning.
            roots: The data of each member's root key, `[M, 2]`, on the device.
            iteration: The number of this rollout, which decides the policy's keys.
            then: Receives the rollout before the device has finished it, to queue more work.

        Returns:
            A rollout with `[M, T + 1, N]` timesteps. The next call overwrites its memory.
        """
        buffer = self._buffer or self._blank(roots)[0]
        self._buffer = None  # The buffer is donated, so it is of no use if `_fill` fails.
        first_carry = state.carry
        self._buffer, signals, state.carry = self._fill(state, buffer, params, roots, iteration)
        steps = signals._replace(obs=self._buffer.steps.obs)
        rollout = Rollout(steps, self._buffer.action, self._buffer.extras, first_carry)
        then(rollout)
        self._read_episodes(state, iteration)
        if state.history:
            self._add_digests(state.history, state.latest_steps, iteration)
            state.history.actions.append(jax.tree.map(np.array, self._mesh.get(rollout.action)))
        return rollout

    def replay(self, state: HostCollectorState, actions: PyTree, iteration: int) -> None:
        """Steps the envs through the actions of an earlier rollout, `[M, T, N]`."""
        # The device converts the actions, as it did at first. NumPy's tanh gives other bits.
        env_actions = jax.device_get(self._to_env(actions))
        groups = range(self._env.groups)
        for t in range(self._writer.length):
            for group in groups:
                index = (self._local_members[:, None], t, self._local_envs[group])
                action = jax.tree.map(operator.itemgetter(index), env_actions)
                state.envs.send(group, by_env(action))
            steps = [state.envs.recv(group) for group in groups]
        self._set_latest_steps(state, steps)
        assert state.history
        self._add_digests(state.history, state.latest_steps, iteration)

    def release(self) -> None:
        """Frees the memory of the latest rollout."""
        self._buffer = None

    @abc.abstractmethod
    def _fill(
        self,
        state: HostCollectorState,
        buffer: RolloutBuffer,
        params: PyTree,
        roots: Array,
        iteration: int,
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        """Steps the envs to fill the buffer, and returns the results of `RolloutWriter.finish`."""

    def _read_episodes(self, state: HostCollectorState, iteration: int) -> None:  # noqa: B027
        """Adds the latest rollout's finished episodes to `state`, unless `_fill` has done so."""

    def _new_state(self, envs: RunningEnvs, carry: PyTree) -> HostCollectorState:
        return HostCollectorState(envs, carry)

    def _set_latest_steps(self, state: HostCollectorState, steps: list[TimeStep]) -> None:
        """Makes each group's timesteps, which are in NumPy, the start of the next rollout."""
        state.latest_steps = self._mesh.put_local([self._by_member(step) for step in steps])

    @property
    def _root_shapes(self) -> jax.ShapeDtypeStruct:
        return shapes(np.zeros(2, np.uint32), self._members)

    def _add_digests(
        self, history: ActionHistory, last_steps: list[PackedSteps], iteration: int
    ) -> None:
        """Adds up a checksum for each env, so that groups and processes do not affect the sum."""
        for steps, envs in zip(self._mesh.get_local(last_steps), self._local_envs, strict=True):
            if self._env.spec.mask == "beside":  # A final observation's mask does not count.
                mask = steps.obs[MASK] | steps.unpack().per_agent.last[..., None]
                steps = steps._replace(obs=steps.obs | {MASK: mask})
            for m, n in np.ndindex(steps.signals.shape[:2]):
                parts = [np.array([iteration, envs[n]], "<i8")]
                parts += [x[m, n] for x in jax.tree.leaves(steps)]
                digest = zlib.crc32(b"".join(part.tobytes() for part in parts))
                history.digests[self._local_members[m]] += digest

    def _member_and_env(self, group: int, slot: int) -> tuple[int, int]:
        """Returns the numbers of the member and of its env that occupy a slot of a group's pool."""
        member, env = divmod(slot, self._local_envs.shape[1])
        return int(self._local_members[member]), int(self._local_envs[group, env])

    def _by_member(self, step: TimeStep) -> PackedSteps:
        """Packs a group's timesteps, and reshapes them from `[M * n]` to `[M, n]`."""
        lead = (len(self._local_members), -1)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), PackedSteps.pack(step))


def by_env(tree: PyTree) -> PyTree:
    """Reshapes arrays from `[M, n, ...]` to `[M * n, ...]`, the order of a group's slots."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
