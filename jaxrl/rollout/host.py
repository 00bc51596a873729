"""Rollouts from envs that step outside JAX: what the stepwise and the compiled loop share."""

import abc
import operator
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core import keys
from jaxrl.core.context import Act
from jaxrl.core.env import HostEnv, RunningEnvs, info_columns
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import BUFFER_SPECS, PackedSteps, RolloutBuffer, RolloutWriter
from jaxrl.runtime.mesh import BY_ENV, BY_MEMBER, BY_ROW, DeviceMesh, shapes
from jaxrl.spaces.preprocessing import MASK

ROLLOUT_SPECS = Rollout(BY_ROW, BY_ROW, BY_ROW, BY_ENV)  # type: ignore[arg-type]


class FinishedEpisode(NamedTuple):
    """A finished game, and when it ended on `time.time`'s clock."""

    member: int
    env: int
    row: int  # counted from the run's start
    episode_return: float
    length: int
    time: float
    info: list[float]


@dataclass
class ActionHistory:
    """What it takes to bring envs back to where they were, and to check that they are."""

    digests: np.ndarray  # by member: a sum of checksums of this process's envs' rows
    actions: list[PyTree] = field(default_factory=list)  # [M, T, N]; the caller empties it


@dataclass
class HostCollectorState:
    """Some members' envs between rollouts. `games` grows as games end; the caller empties it."""

    envs: RunningEnvs
    carry: PyTree
    waiting: list[PackedSteps] = field(default_factory=list)  # by group: the rows to act on next
    games: list[FinishedEpisode] = field(default_factory=list)
    history: ActionHistory | None = None

    def wait_until_ready(self) -> None:
        """Finishes any preparation that goes on in the background."""

    def close(self) -> None:
        self.envs.close()


class Stopwatch:
    """Adds up the host's time by what it was spent on."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.restart()

    def restart(self) -> None:
        self._last = time.perf_counter()

    def lap(self, name: str, wait_for: PyTree = None) -> float:
        """Counts the time since the last lap, once the device has computed `wait_for`."""
        if wait_for is not None:  # the results of one call are ready together
            jax.block_until_ready(jax.tree.leaves(wait_for)[:1])
        before, self._last = self._last, time.perf_counter()
        self.seconds[name] += self._last - before
        return self._last - before


class HostCollector(abc.ABC):
    """Drives a `RolloutWriter` and this process's share of the envs of `members` members.

    Arrays have a leading member axis, and `roots` is the data of each member's root key. `like`
    has the shapes of one member's parameters. A group is one pool that holds an equal part of the
    envs of every member and every device.
    """

    def __init__(
        self,
        env: HostEnv,
        act: Act,
        initial_carry: PyTree,
        like: PyTree,
        mesh: DeviceMesh,
        *,
        members: int,
        num_envs: int,
        length: int,
    ) -> None:
        self.stopwatch = Stopwatch()
        self._env, self._like, self._mesh, self._members = env, like, mesh, members
        self._recorder = RolloutWriter(
            env.spec, act, initial_carry, num_envs, env.groups, length, len(info_columns(env))
        )
        self._own_members, own_envs = mesh.local(members, num_envs)
        by_group = own_envs.reshape(len(own_envs), env.groups, -1).swapaxes(0, 1)
        self._own_envs = by_group.reshape(env.groups, -1)
        self._one_tape = self._recorder.shapes(like)
        self._tape: RolloutBuffer | None = None
        self._sendable = jax.jit(self._recorder.sendable)

    @property
    def rollout_shapes(self) -> Rollout:
        """Those of one member's rollout."""
        return Rollout(jax.eval_shape(PackedSteps.unpack, self._one_tape.rows), *self._one_tape[2:])

    def lower(self) -> list[Lowered]:
        """The programs for `use`, which serve all the envs that `start` builds."""

        def blank(root: Array) -> tuple[RolloutBuffer]:
            return (jax.tree.map(jax.numpy.zeros_like, self._one_tape),)

        return [self._mesh.lower(blank, (self._root_shapes, BY_MEMBER), out=(BUFFER_SPECS,))]

    def use(self, programs: list[Compiled]) -> None:
        (self._blank,) = programs

    def start(self, roots: np.ndarray, iteration: int) -> HostCollectorState:
        """Builds the envs. An env's key depends on its member's root and its number alone."""
        own = keys.for_envs(roots[self._own_members], self._recorder.num_envs, iteration)
        by_group = own[:, self._own_envs].swapaxes(0, 1)
        envs = self._env.start(by_group.reshape(self._env.groups, -1, own.shape[-1]))
        lead = (self._members, self._recorder.num_envs)
        carry = jax.tree.map(
            lambda x: np.broadcast_to(x, lead + x.shape), self._recorder.initial_carry
        )
        playing = self._play(envs, self._mesh.put(carry, BY_ENV))
        self._wait_at(playing, envs.first)
        return playing

    def collect(
        self,
        playing: HostCollectorState,
        params: PyTree,
        roots: Array,
        iteration: int,
        then: Callable[[Rollout], None] = lambda rollout: None,
    ) -> Rollout:
        """One rollout. The next one is written over it.

        `then` gets the rollout before the device has finished it, so that it can queue more work.
        `params` need not be ready either, and the wait for them counts as learning.
        """
        tape, self._tape = self._tape or self._blank(roots)[0], None
        first_carry = playing.carry
        self._tape, signals, playing.carry = self._record(playing, tape, params, roots, iteration)
        steps = signals._replace(obs=self._tape.rows.obs)
        rollout = Rollout(steps, self._tape.action, self._tape.extras, first_carry)
        then(rollout)
        self._read_games(playing, iteration)
        if playing.history:
            self._add_digests(playing.history, playing.waiting, iteration)
            playing.history.actions.append(jax.tree.map(np.array, self._mesh.get(rollout.action)))
        return rollout

    def replay(self, playing: HostCollectorState, actions: PyTree, iteration: int) -> None:
        """Steps the envs through the actions of an earlier rollout, `[M, T, N]`."""
        # On the device, since NumPy's tanh has other bits.
        groups, sent = range(self._env.groups), jax.device_get(self._sendable(actions))
        for t in range(self._recorder.length):
            for group in groups:
                own = operator.itemgetter((self._own_members[:, None], t, self._own_envs[group]))
                playing.envs.send(group, by_env(jax.tree.map(own, sent)))
            last = [playing.envs.recv(group) for group in groups]
        self._wait_at(playing, last)
        assert playing.history
        self._add_digests(playing.history, playing.waiting, iteration)

    def release(self) -> None:
        """Frees the memory of the latest rollout."""
        self._tape = None

    @abc.abstractmethod
    def _record(
        self,
        playing: HostCollectorState,
        tape: RolloutBuffer,
        params: PyTree,
        roots: Array,
        iteration: int,
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        """Fills the tape, moves `playing` on, and returns what `RolloutWriter.finish` does."""

    def _read_games(self, playing: HostCollectorState, iteration: int) -> None:  # noqa: B027
        """Adds the latest rollout's games to `playing`, unless `_record` has."""

    def _play(self, envs: RunningEnvs, carry: PyTree) -> HostCollectorState:
        return HostCollectorState(envs, carry)

    def _wait_at(self, playing: HostCollectorState, steps: list[TimeStep]) -> None:
        """Makes each group's rows, which are in NumPy, the start of the next rollout."""
        playing.waiting = self._mesh.put_local([self._by_member(step) for step in steps])

    @property
    def _root_shapes(self) -> jax.ShapeDtypeStruct:
        return shapes(np.zeros(2, np.uint32), self._members)

    def _add_digests(self, history: ActionHistory, last: list[PackedSteps], iteration: int) -> None:
        # A sum does not depend on how the envs are dealt to groups and processes.
        for rows, envs in zip(self._mesh.get_local(last), self._own_envs, strict=True):
            if self._env.spec.mask == "beside":  # stored digests leave final rows' masks out
                mask = rows.obs[MASK] | rows.unpack().per_agent.last[..., None]
                rows = rows._replace(obs=rows.obs | {MASK: mask})
            for m, n in np.ndindex(rows.signals.shape[:2]):
                seen = (x[m, n] for x in jax.tree.leaves(rows))
                parts = np.array([iteration, envs[n]], "<i8"), *seen
                digest = zlib.crc32(b"".join(part.tobytes() for part in parts))
                history.digests[self._own_members[m]] += digest

    def _who(self, group: int, index: int) -> tuple[int, int]:
        """The member and the env at an index of a group."""
        member, env = divmod(index, self._own_envs.shape[1])
        return int(self._own_members[member]), int(self._own_envs[group, env])

    def _by_member(self, step: TimeStep) -> PackedSteps:
        lead = (len(self._own_members), -1)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), PackedSteps.pack(step))


def by_env(tree: PyTree) -> PyTree:
    """`[M, n, ...] -> [M * n, ...]`, which is the order of the envs in a group."""
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
