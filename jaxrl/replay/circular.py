"""The latest rows of every env's stream, with each observation and each frame stored once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.core.timestep import Rollout, TimeStep, valid_steps
from jaxrl.core.types import PyTree
from jaxrl.ops.returns import zero_reset_steps
from jaxrl.spaces import Space
from jaxrl.spaces.env_spec import EnvSpec, under
from jaxrl.spaces.preprocessing import MASK

_DRAWS = 6  # at most every other row is a filler, so all of these are one once in 64


class BufferState(NamedTuple):
    """Arrays are `[rows * N]`. The row at `head` is the newest, and has no action yet.

    Observations and actions are flat: around an axis of size 1, XLA may copy the whole array, and
    a TPU would pad every frame.
    """

    steps: TimeStep  # of a stack of frames, only the newest
    action: PyTree
    extras: PyTree
    head: Array
    size: Array  # the rows behind it


class Indices(NamedTuple):
    """Rows of envs. A row's number may run past the ring's ends."""

    row: Array
    env: Array

    def later(self, rows: Any) -> "Indices":
        return Indices(self.row + rows, self.env)

    def spans(self, offsets: Array) -> "Indices":
        """With a further, leading axis."""
        rows = self.row[None] + jnp.expand_dims(offsets, range(1, self.row.ndim + 1))
        return Indices(rows, jnp.broadcast_to(self.env, rows.shape))


@dataclass(frozen=True)
class CircularBuffer:
    """Holds `length` steps of each env. Observations are stacks of `frames`."""

    spec: EnvSpec
    num_envs: int
    length: int
    frames: int

    @property
    def rows(self) -> int:
        """With the newest row, and with those that hold the oldest stack's earlier frames."""
        return self.length + self.frames

    def init(self, extras: PyTree = ()) -> BufferState:
        """`extras` has the shapes of one row's."""
        no, zero = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
        obs = _flat(self._newest(spaces.zeros(self.spec.observation, jnp)), 0)
        step = TimeStep(obs, zero.astype(jnp.float32), no, no, no, no, None, None, zero)
        one = step, _flat(spaces.zeros(self.spec.action, jnp), 0), extras
        lead = (self.rows * self.num_envs,)
        steps, action, extras = jax.tree.map(lambda x: jnp.zeros(lead + x.shape, x.dtype), one)
        return BufferState(steps, action, extras, head=zero, size=zero)

    def add(self, stored: BufferState, rollout: Rollout, extras: PyTree = ()) -> BufferState:
        """The rollout's first row replaces the head, which it repeats unless the envs are new."""
        steps, length = rollout.steps, len(rollout.steps.reward) - 1
        slots = self.slots(self.near_head(stored, -1, length + 1))
        valid = valid_steps(steps)
        new = steps._replace(
            obs=_flat(self._newest(steps.obs), 2),
            reward=jnp.where(steps.first, 0.0, steps.reward),
            episode_last=None,
            episode_return=None,
            info=None,
        )

        def write(whole: Array, part: Array) -> Array:
            return whole.at[slots[1 : 1 + len(part)]].set(part, unique_indices=True)

        parts = new, *zero_reset_steps((_flat(rollout.action, 2), extras), valid)
        kept, action, extras = jax.tree.map(write, stored[:3], parts)
        # New envs cut the episodes that were going on, which then end a row earlier.
        cut = kept.truncated.at[slots[0]].max(steps.first[0])
        size = jnp.minimum(stored.size + length, self.rows - 1)
        head = (stored.head + length) % self.rows
        return BufferState(kept._replace(truncated=cut), action, extras, head, size)

    def near_head(self, stored: BufferState, start: int, stop: int) -> Indices:
        """Those rows of every env, counted from the head: `[stop - start, N]`."""
        heads = Indices(jnp.full(self.num_envs, stored.head), jnp.arange(self.num_envs))
        return heads.spans(jnp.arange(start, stop))

    def slots(self, indices: Indices) -> Array:
        return indices.row % self.rows * self.num_envs + indices.env

    def take(self, tree: PyTree, indices: Indices) -> PyTree:
        """From arrays of `BufferState`."""
        slots = self.slots(indices)
        return jax.tree.map(lambda x: x.at[slots].get(mode="promise_in_bounds"), tree)

    def actions(self, stored: BufferState, indices: Indices) -> PyTree:
        def shaped(leaf: spaces.Leaf, x: Array) -> Array:
            return x.reshape(*indices.row.shape, *leaf.shape)

        return spaces.apply(shaped, self.spec.action, self.take(stored.action, indices))

    def age(self, stored: BufferState, indices: Indices) -> Array:
        """How many rows are newer."""
        return (stored.head - indices.row) % self.rows

    def reach(self, stored: BufferState) -> Array:
        """The greatest age of a row whose frames are all there."""
        return stored.size - (self.frames - 1)

    def usable(self, stored: BufferState, indices: Indices) -> Array:
        """Whether a transition starts there."""
        age = self.age(stored, indices)
        return (age > 0) & (age <= self.reach(stored)) & ~self.signals(stored, indices).last

    def signals(self, stored: BufferState, indices: Indices) -> TimeStep:
        """Rows without their observations. The head is cut short, since nothing follows it."""
        steps: TimeStep = self.take(stored.steps._replace(obs=None), indices)
        return steps._replace(truncated=steps.truncated | (self.age(stored, indices) == 0))

    def observations(self, stored: BufferState, indices: Indices) -> PyTree:
        """A stack goes back no further than its game's first frame, which fills the rest."""
        rows = [indices.row]
        for _ in range(1, self.frames):
            begins = self.take(stored.steps.episode_first, Indices(rows[0], indices.env))
            rows.insert(0, jnp.where(begins, rows[0], rows[0] - 1))
        stacks = Indices(jnp.stack(rows, -1), indices.env[..., None])

        def part(stacked: bool, leaf: Any, x: Array) -> Array:
            taken = self.take(x, stacks if stacked else indices)
            return taken.reshape(*indices.row.shape, *leaf.shape)

        return self._by_part(part, stored.steps.obs)

    def sample(
        self, stored: BufferState, key: Array, shape: tuple[int, ...], youngest: int = 1
    ) -> Indices:
        """Uniform over the rows from an age of `youngest` up."""
        count = jnp.maximum(self.reach(stored) - youngest + 1, 1) * self.num_envs
        age, env = jnp.divmod(jax.random.randint(key, shape, 0, count), self.num_envs)
        return Indices(stored.head - youngest - age, env)

    def sample_usable(self, stored: BufferState, key: Array, size: int) -> tuple[Indices, Array]:
        """Uniform over the transitions, and whether each draw has found one."""
        indices = self.sample(stored, key, (_DRAWS, size))
        usable = self.usable(stored, indices)
        chosen = usable.argmax(0)[None]
        return Indices(*(jnp.take_along_axis(x, chosen, 0)[0] for x in indices)), usable.any(0)

    def _newest(self, obs: PyTree) -> PyTree:
        def part(stacked: bool, leaf: Any, x: Array) -> Array:
            if not stacked:
                return x
            size, axis = leaf.shape[0], x.ndim - len(leaf.shape)
            return jax.lax.slice_in_dim(x, size - size // self.frames, size, axis=axis)

        return self._by_part(part, obs)

    def _by_part(self, function: Any, obs: PyTree) -> PyTree:
        space: Space = self.spec.observation
        parts = zip(spaces.leaves(space).items(), spaces.values(space, obs), strict=True)
        made = (
            function(self.frames > 1 and not under(path, MASK), leaf, x)
            for (path, leaf), x in parts
        )
        return spaces.assemble(space, made)


def _flat(tree: PyTree, lead: int) -> PyTree:
    def one(x: Array) -> Array:
        x = x.reshape(*x.shape[:lead], -1)
        return x[..., 0] if x.shape[-1] == 1 else x

    return jax.tree.map(one, tree)
