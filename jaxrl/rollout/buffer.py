"""The device's side of collecting from host envs, as pure functions of one member."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.core import keys
from jaxrl.core.context import Act
from jaxrl.core.keys import Purpose
from jaxrl.core.timestep import Players, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.runtime.mesh import BY_ENV, BY_ROW, shapes
from jaxrl.spaces.env_spec import EnvSpec

_SIGNAL_DTYPES = ("float32", bool, bool, bool, bool, bool, "float32", "int32")  # `TimeStep`'s


class PackedSteps(NamedTuple):
    """Time steps with their signals in one array, since each array is a transfer of its own."""

    obs: Any
    signals: Any  # [..., 8 or more]: the other fields and then the info, as float32
    players: Any = None  # [..., P, 3]: the same for `Players`

    @classmethod
    def pack(cls, step: TimeStep) -> "PackedSteps":
        xp, info = step.reward.__array_namespace__(), () if step.info is None else step.info.T
        signals: Any = *step[1 : 1 + len(_SIGNAL_DTYPES)], *info
        arrays = (x and xp.stack(x, axis=-1, dtype=np.float32) for x in (signals, step.players))
        return cls(step.obs, *arrays)

    def unpack(self) -> TimeStep:
        fields = (self.signals[..., i].astype(dtype) for i, dtype in enumerate(_SIGNAL_DTYPES))
        info = self.signals[..., len(_SIGNAL_DTYPES) :]
        step = TimeStep(self.obs, *fields)._replace(info=info if info.size else None)
        if (own := self.players) is None:
            return step
        return step._replace(players=Players(own[..., 0], own[..., 1] != 0, own[..., 2] != 0))


class RolloutBuffer(NamedTuple):
    """A rollout in the making."""

    keys: Any  # [T, N], as key data
    rows: Any  # [T + 1, N]
    action: PyTree  # [T, N]
    extras: PyTree  # [T, N]
    carry: PyTree  # [N]


BUFFER_SPECS = RolloutBuffer(BY_ROW, BY_ROW, BY_ROW, BY_ROW, BY_ENV)


@dataclass(frozen=True)
class RolloutWriter:
    """Acts on one group's rows at a time. `step` and `finish` also work on a shard of the envs."""

    spec: EnvSpec
    act: Act
    initial_carry: PyTree
    num_envs: int
    groups: int
    length: int
    info_size: int

    def row_shapes(self) -> PackedSteps:
        """The shapes of one group's rows."""
        return shapes(self._row(), self.num_envs // self.groups)

    def shapes(self, params: PyTree) -> RolloutBuffer:
        def one(params: PyTree, row: PackedSteps) -> PyTree:
            key = jax.random.key(0)
            return jax.random.key_data(key), self.act(params, key, self.initial_carry, row.unpack())

        key, (action, carry, extras) = jax.eval_shape(one, params, self._row())
        key, action, extras = shapes((key, action, extras), self.length, self.num_envs)
        rows = shapes(self._row(), self.length + 1, self.num_envs)
        return RolloutBuffer(key, rows, action, extras, shapes(carry, self.num_envs))

    def begin(
        self, tape: RolloutBuffer, carry: PyTree, root: Array, iteration: Array
    ) -> tuple[RolloutBuffer, Array]:
        """Rewinds the tape. Also returns the count of calls of `step`, which is 0."""
        key = keys.derive(jax.random.wrap_key_data(root), Purpose.ACT, iteration)
        step_keys = jax.random.key_data(keys.per_step(key, self.length, self.num_envs))
        return tape._replace(keys=step_keys, carry=carry), jnp.zeros((), jnp.int32)

    def step(
        self, tape: RolloutBuffer, calls: Array, params: PyTree, rows: PackedSteps
    ) -> tuple[RolloutBuffer, Array, PyTree]:
        """Acts on the next group's rows, and returns the actions that its envs take."""
        size = len(rows.signals)
        t, start = calls // self.groups, calls % self.groups * size

        def write(whole: Array, part: Array) -> Array:
            corner = (t, start, *[jnp.zeros_like(t)] * (part.ndim - 1))
            return jax.lax.dynamic_update_slice(whole, part[None], corner)

        step_keys, carry = jax.tree.map(
            lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), (tape.keys[t], tape.carry)
        )
        act = jax.vmap(self.act, (None, 0, 0, 0))
        action, carry, extras = act(
            params, jax.random.wrap_key_data(step_keys), carry, rows.unpack()
        )
        kept = jax.tree.map(write, (tape.rows, tape.action, tape.extras), (rows, action, extras))
        carry = jax.tree.map(
            lambda x, part: jax.lax.dynamic_update_slice_in_dim(x, part, start, 0),
            tape.carry,
            carry,
        )
        return (
            RolloutBuffer(tape.keys, kept[0], kept[1], kept[2], carry),
            calls + 1,
            self.sendable(action),
        )

    def sendable(self, action: Any) -> Any:
        """What the envs get. The tape keeps a NaN, to be reported, but a pool serves others too."""

        def one(leaf: spaces.Leaf, x: Any) -> Any:
            xp = x.__array_namespace__()
            return leaf.to_env(xp.where(xp.isfinite(x), x, 0))

        return spaces.apply(one, self.spec.action, action)

    def finish(
        self, tape: RolloutBuffer, waiting: Sequence[PackedSteps]
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        """Adds the last row. Also returns the rows without observations, and the next carry.

        That is a copy of the tape's, since the tape is donated while other members take a turn.
        """
        last = jax.tree.map(lambda *groups: jnp.concatenate(groups), *waiting)
        rows = jax.tree.map(lambda x, y: x.at[-1].set(y), tape.rows, last)
        return tape._replace(rows=rows), rows._replace(obs=None).unpack(), tape.carry

    def _row(self) -> PackedSteps:
        signals = jax.ShapeDtypeStruct((len(_SIGNAL_DTYPES) + self.info_size,), "float32")
        team = self.spec.agent_shape
        players = jax.ShapeDtypeStruct((*team, len(Players._fields)), "float32") if team else None
        return PackedSteps(shapes(spaces.zeros(self.spec.observation, np, *team)), signals, players)
