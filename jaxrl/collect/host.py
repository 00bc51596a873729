"""Rollouts from envs that step outside JAX.

A step of one group costs one transfer to the device, one compiled call and one small read. The
call writes the row into a donated tape, so an observation crosses once and stays. While it runs,
the other groups' envs are stepping.
"""

import operator
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl import keys, xla
from jaxrl.collect.tape import TAPE_SPECS, Recorder, Rows
from jaxrl.layout import BY_ENV, BY_MEMBER, BY_ROW, SHARED, Layout, shapes
from jaxrl.preprocessing import MASK
from jaxrl.types import Act, HostEnv, PyTree, Rollout, RunningEnvs, TimeStep, info_columns

ROLLOUT_SPECS = Rollout(BY_ROW, BY_ROW, BY_ROW, BY_ENV)  # type: ignore[arg-type]


class Game(NamedTuple):
    """A finished game, and when it ended on `time.time`'s clock."""

    member: int
    env: int
    row: int  # counted from the run's start
    score: float
    length: int
    time: float
    info: list[float]


@dataclass
class Trail:
    """What it takes to bring envs back to where they were, and to check that they are."""

    digests: np.ndarray  # by member: a sum of checksums of this process's envs' rows
    actions: list[PyTree] = field(default_factory=list)  # [M, T, N]; the caller empties it


@dataclass
class Playing:
    """Some members' envs between rollouts. `games` grows as games end; the caller empties it."""

    envs: RunningEnvs
    waiting: list[Rows]  # by group: the rows on which no action has been taken
    carry: PyTree
    games: list[Game] = field(default_factory=list)
    trail: Trail | None = None


class HostCollector:
    """Drives a `Recorder` and this process's share of the envs of `members` members.

    Arrays have a leading member axis, and `roots` is the data of each member's root key. A group
    is one pool that holds an equal part of the envs of every member and every device.
    """

    def __init__(
        self,
        env: HostEnv,
        act: Act,
        initial_carry: PyTree,
        layout: Layout,
        *,
        members: int,
        num_envs: int,
        length: int,
    ) -> None:
        self.seconds: Counter[str] = Counter()
        self._env, self._layout, self._members = env, layout, members
        self._recorder = Recorder(
            env.spec, act, initial_carry, num_envs, env.groups, length, len(info_columns(env))
        )
        self._own_members, own_envs = layout.local(members, num_envs)
        by_group = own_envs.reshape(len(own_envs), env.groups, -1).swapaxes(0, 1)
        self._own_envs = by_group.reshape(env.groups, -1)
        self._tape: PyTree = None
        self._on_cpu = xla.platform() == "cpu"
        self._sendable = jax.jit(self._recorder.sendable)

    def lower(self, params: PyTree, roots: Any) -> tuple[list[Lowered], Rollout]:
        """The programs for `use`, and the shapes of one member's rollout. `params` is one's."""
        recorder, lower = self._recorder, self._layout.lower
        one = recorder.shapes(params)
        tape, params, rows, carry = shapes(
            (one, params, recorder.row_shapes(), one.carry), self._members
        )
        tape, roots, number = (tape, TAPE_SPECS), (roots, BY_MEMBER), (np.int32(0), SHARED)

        def blank(root: Array) -> tuple[PyTree]:
            return (jax.tree.map(jax.numpy.zeros_like, one),)

        apart: dict[str, Any] = {"donate": 0, "envs_interact": False}
        programs = [
            lower(blank, roots, out=(TAPE_SPECS,)),
            lower(
                recorder.begin,
                *(tape, (carry, BY_ENV), roots, number),
                out=(TAPE_SPECS, SHARED),
                donate=0,
            ),
            lower(
                recorder.step,
                *(tape, number, (params, BY_MEMBER), (rows, BY_ENV)),
                out=(TAPE_SPECS, SHARED, BY_ENV),
                **apart,
            ),
            lower(
                recorder.finish,
                *(tape, ([rows] * self._env.groups, BY_ENV)),
                out=(TAPE_SPECS, BY_ROW, BY_ENV),
                **apart,
            ),
        ]
        return programs, Rollout(jax.eval_shape(Rows.unpack, one.rows), *one[2:])

    def use(self, programs: list[Compiled]) -> None:
        self._blank, self._begin, self._step, self._finish = programs

    def start(self, roots: np.ndarray, iteration: int) -> Playing:
        """Builds the envs. An env's key depends on its member's root and its number alone."""
        own = keys.for_envs(roots[self._own_members], self._recorder.num_envs, iteration)
        by_group = own[:, self._own_envs].swapaxes(0, 1)
        envs = self._env.start(by_group.reshape(self._env.groups, -1, own.shape[-1]))
        lead = (self._members, self._recorder.num_envs)
        carry = jax.tree.map(
            lambda x: np.broadcast_to(x, lead + x.shape), self._recorder.initial_carry
        )
        waiting = self._layout.put_local([self._by_member(step) for step in envs.first])
        return Playing(envs, waiting, self._layout.put(carry, BY_ENV))

    def collect(self, playing: Playing, params: PyTree, roots: Array, iteration: int) -> Rollout:
        """One rollout. The next one is written over it."""
        groups, length = range(self._env.groups), self._recorder.length
        tape, self._tape = self._tape or self._blank(roots)[0], None
        number = self._layout.hand_over(np.array(iteration, np.int32), SHARED)
        tape, calls = self._begin(tape, playing.carry, roots, number)
        self._clock = time.perf_counter()
        for t in range(length):
            for group in groups:
                row = iteration * length + t
                if t:
                    rows = self._layout.hand_over(self._receive(playing, group, row), BY_ENV)
                    self._lap("transfer")
                else:
                    rows = playing.waiting[group]
                tape, calls, action = self._step(tape, calls, params, rows)
                action = self._layout.get_local(action)
                self._lap("act")
                playing.envs.send(group, _flat(action))
        last = [self._receive(playing, group, (iteration + 1) * length) for group in groups]
        self._end_rollout(playing, last, iteration)
        first_carry = playing.carry
        self._tape, signals, playing.carry = self._finish(tape, playing.waiting)
        if playing.trail:
            playing.trail.actions.append(
                jax.tree.map(np.array, self._layout.get(self._tape.action))
            )
        steps = signals._replace(obs=self._tape.rows.obs)
        return Rollout(steps, self._tape.action, self._tape.extras, first_carry)

    def replay(self, playing: Playing, actions: PyTree, iteration: int) -> None:
        """Steps the envs through the actions of an earlier rollout, `[M, T, N]`."""
        # On the device, since NumPy's tanh has other bits.
        groups, sent = range(self._env.groups), jax.device_get(self._sendable(actions))
        for t in range(self._recorder.length):
            for group in groups:
                own = operator.itemgetter((self._own_members[:, None], t, self._own_envs[group]))
                playing.envs.send(group, _flat(jax.tree.map(own, sent)))
            last = [self._by_member(playing.envs.recv(group)) for group in groups]
        self._end_rollout(playing, last, iteration)

    def release(self) -> None:
        """Frees the memory of the latest rollout."""
        self._tape = None

    def _end_rollout(self, playing: Playing, last: list[Rows], iteration: int) -> None:
        # Two calls read these rows. Only on a CPU do two transfers cost less than one of its own.
        playing.waiting = (self._layout.hand_over if self._on_cpu else self._layout.put_local)(
            last, BY_ENV
        )
        if not playing.trail:
            return
        # A sum does not depend on how the envs are dealt to groups and processes.
        for rows, envs in zip(last, self._own_envs, strict=True):
            if self._env.spec.mask == "beside":  # stored digests leave final rows' masks out
                mask = rows.obs[MASK] | rows.unpack().own.last[..., None]
                rows = rows._replace(obs=rows.obs | {MASK: mask})
            for m, n in np.ndindex(rows.signals.shape[:2]):
                seen = (x[m, n] for x in jax.tree.leaves(rows))
                parts = np.array([iteration, envs[n]], "<i8"), *seen
                digest = zlib.crc32(b"".join(part.tobytes() for part in parts))
                playing.trail.digests[self._own_members[m]] += digest

    def _receive(self, playing: Playing, group: int, row: int) -> Rows:
        step = playing.envs.recv(group)
        self._lap("env")
        for i in np.flatnonzero(step.game_last):
            member, env = divmod(i, self._own_envs.shape[1])
            who = int(self._own_members[member]), int(self._own_envs[group, env])
            info = [] if step.info is None else step.info[i].tolist()
            playing.games.append(
                Game(*who, row, float(step.score[i]), int(step.length[i]), time.time(), info)
            )
        return self._by_member(step)

    def _by_member(self, step: TimeStep) -> Rows:
        lead = (len(self._own_members), -1)
        return jax.tree.map(lambda x: x.reshape(lead + x.shape[1:]), Rows.pack(step))

    def _lap(self, name: str) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.seconds[name] += self._clock - before  # type: ignore[assignment]


def _flat(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
