"""Rollouts from envs that step outside JAX.

A step of one group costs one transfer to the device, one compiled call and one small read. The
call writes the row into a donated tape, so an observation crosses once and stays. While it runs,
the other groups' envs are stepping.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import keys
from jaxrl.types import Act, HostEnv, PyTree, Rollout, TimeStep
from jaxrl.xla import compile_for

_SIGNAL_DTYPES = TimeStep(None, "float32", bool, bool, bool, bool, bool, "float32", "int32")[1:]


class Game(NamedTuple):
    """A finished game, and when it ended on `time.time`'s clock."""

    score: float
    length: int
    time: float


class Rows(NamedTuple):
    """Time steps as two arrays, since each array is a transfer of its own."""

    obs: Any
    signals: Any  # [..., 8]: the other fields, as float32

    @classmethod
    def pack(cls, step: TimeStep) -> "Rows":
        return cls(step.obs, np.stack(step[1:], axis=-1, dtype=np.float32))

    def unpack(self) -> TimeStep:
        fields = (self.signals[..., i].astype(dtype) for i, dtype in enumerate(_SIGNAL_DTYPES))
        return TimeStep(self.obs, *fields)


class State(NamedTuple):
    waiting: list[Rows]  # by group: the rows on which no action has been taken
    carry: PyTree


class Tape(NamedTuple):
    """A rollout in the making."""

    calls: Array  # t * groups + group
    keys: Array  # [T, N]
    rows: Rows  # [T + 1, N]
    action: PyTree  # [T, N]
    extras: PyTree  # [T, N]
    carry: PyTree  # [N]


@dataclass(frozen=True)
class Recorder:
    """The device's side of collection, as pure functions."""

    env: HostEnv
    act: Act
    num_envs: int
    length: int

    def begin(self, state: State, params: PyTree, key: Array) -> Tape:
        def blank(tree: PyTree, length: int) -> PyTree:
            lead = (length, self.num_envs)
            return jax.tree.map(lambda x: jnp.zeros(lead + x.shape, x.dtype), tree)

        row, carry = jax.tree.map(lambda x: x[0], (state.waiting[0], state.carry))
        action, _, extras = jax.eval_shape(self.act, params, key, carry, row.unpack())
        return Tape(
            jnp.zeros((), jnp.int32),
            keys.per_step(key, self.length, self.num_envs),
            blank(row, self.length + 1),
            blank(action, self.length),
            blank(extras, self.length),
            state.carry,
        )

    def step(self, tape: Tape, params: PyTree, rows: Rows) -> tuple[Tape, Array]:
        """Acts on the next group's rows, and returns the actions that its envs take."""
        size = self.num_envs // self.env.groups
        t, start = tape.calls // self.env.groups, tape.calls % self.env.groups * size

        def write(whole: Array, part: Array) -> Array:
            corner = (t, start, *[jnp.zeros_like(t)] * (part.ndim - 1))
            return jax.lax.dynamic_update_slice(whole, part[None], corner)

        step_keys, carry = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), (tape.keys[t], tape.carry)
        )
        act = jax.vmap(self.act, (None, 0, 0, 0))
        action, carry, extras = act(params, step_keys, carry, rows.unpack())
        kept = jax.tree.map(write, (tape.rows, tape.action, tape.extras), (rows, action, extras))
        carry = jax.tree.map(
            lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, start, 0),
            tape.carry,
            carry,
        )
        tape = Tape(tape.calls + 1, tape.keys, kept[0], kept[1], kept[2], carry)
        return tape, self.env.spec.action.to_env(action)

    def finish(self, tape: Tape, waiting: Sequence[Rows]) -> Tape:
        last = jax.tree.map(lambda *groups: jnp.concatenate(groups), *waiting)
        return tape._replace(rows=jax.tree.map(lambda x, y: x.at[-1].set(y), tape.rows, last))


class HostCollector:
    """Drives the envs and the `Recorder`. `games` grows as games end; the caller empties it."""

    def __init__(
        self, env: HostEnv, act: Act, initial_carry: PyTree, num_envs: int, length: int
    ) -> None:
        self.games: list[Game] = []
        self.recorder = Recorder(env, act, num_envs, length)
        self._env, self._initial_carry = env, initial_carry
        self._compiled: tuple[Any, Any, Any, Any] | None = None

    def init(self, key: Array) -> State:
        lead = (self.recorder.num_envs,)
        carry = jax.tree.map(lambda x: jnp.broadcast_to(x, lead + x.shape), self._initial_carry)
        return State([jax.device_put(Rows.pack(step)) for step in self._env.start(key)], carry)

    def compile(self, state: State, params: PyTree, key: Array) -> Rollout:
        """Compiles all that `collect` calls, and returns the shapes of a rollout."""
        tape = jax.eval_shape(self.recorder.begin, state, params, key)
        self._compiled = (
            compile_for(self.recorder.begin, state, params, key),
            compile_for(self.recorder.step, tape, params, state.waiting[0], donate=0),
            compile_for(self.recorder.finish, tape, state.waiting, donate=0),
            compile_for(_signals, tape.rows.signals),
        )
        steps = jax.eval_shape(Rows.unpack, tape.rows)
        return Rollout(steps, tape.action, tape.extras, tape.carry)

    def collect(self, state: State, params: PyTree, key: Array) -> tuple[State, Rollout]:
        assert self._compiled, "call compile first"
        begin, step, finish, signals = self._compiled
        groups = range(self._env.groups)
        tape = begin(state, params, key)
        for t in range(self.recorder.length):
            for group in groups:
                rows = self._receive(group) if t else state.waiting[group]
                tape, action = step(tape, params, rows)
                self._env.send(group, jax.device_get(action))
        waiting = [self._receive(group) for group in groups]
        tape = finish(tape, waiting)
        steps = signals(tape.rows.signals)._replace(obs=tape.rows.obs)
        return State(waiting, tape.carry), Rollout(steps, tape.action, tape.extras, state.carry)

    def _receive(self, group: int) -> Rows:
        step = self._env.recv(group)
        for i in np.flatnonzero(step.game_last):
            self.games.append(Game(float(step.score[i]), int(step.length[i]), time.time()))
        rows: Rows = jax.device_put(Rows.pack(step))
        return rows


def _signals(signals: Array) -> TimeStep:
    """Unpacks all but the observations, which a compiled call would copy."""
    return Rows(None, signals).unpack()
