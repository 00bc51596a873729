"""The latest rows of every env's stream, with each observation and each frame stored once."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.ops.returns import blank_fillers
from jaxrl.preprocessing import MASK
from jaxrl.spaces import Space
from jaxrl.spec import EnvSpec, under
from jaxrl.types import PyTree, Rollout, TimeStep

_DRAWS = 6  # at most every other row is a filler, so all of these are one once in 64


class Stored(NamedTuple):
    """Arrays are `[rows * N]`. The row at `head` is the newest, and has no action yet.

    Observations and actions are flat: around an axis of size 1, XLA may copy the whole array, and
    a TPU would pad every frame.
    """

    steps: TimeStep  # of a stack of frames, only the newest
    action: PyTree
    extras: PyTree
    head: Array
    size: Array  # the rows behind it


class Places(NamedTuple):
    """Rows of envs. A row's number may run past the ring's ends."""

    row: Array
    env: Array

    def later(self, rows: Any) -> "Places":
        return Places(self.row + rows, self.env)

    def spans(self, offsets: Array) -> "Places":
        """With a further, leading axis."""
        rows = self.row[None] + jnp.expand_dims(offsets, range(1, self.row.ndim + 1))
        return Places(rows, jnp.broadcast_to(self.env, rows.shape))


@dataclass(frozen=True)
class Ring:
    """Holds `length` steps of each env. Observations are stacks of `frames`."""

    spec: EnvSpec
    num_envs: int
    length: int
    frames: int

    @property
    def rows(self) -> int:
        """With the newest row, and with those that hold the oldest stack's earlier frames."""
        return self.length + self.frames

    def init(self, extras: PyTree = ()) -> Stored:
        """`extras` has the shapes of one row's."""
        no, zero = jnp.zeros((), bool), jnp.zeros((), jnp.int32)
        obs = _flat(self._newest(spaces.zeros(self.spec.observation, jnp)), 0)
        step = TimeStep(obs, zero.astype(jnp.float32), no, no, no, no, None, None, zero)
        one = step, _flat(spaces.zeros(self.spec.action, jnp), 0), extras
        lead = (self.rows * self.num_envs,)
        steps, action, extras = jax.tree.map(lambda x: jnp.zeros(lead + x.shape, x.dtype), one)
        return Stored(steps, action, extras, head=zero, size=zero)

    def add(self, stored: Stored, rollout: Rollout, extras: PyTree = ()) -> Stored:
        """The rollout's first row replaces the head, which it repeats unless the envs are new."""
        steps, length = rollout.steps, len(rollout.steps.reward) - 1
        slots, valid = self.slots(self.near_head(stored, -1, length + 1)), ~steps.last[:-1]
        new = steps._replace(
            obs=_flat(self._newest(steps.obs), 2),
            reward=jnp.where(steps.first, 0.0, steps.reward),
            game_last=None,
            score=None,
            info=None,
        )

        def write(whole: Array, part: Array) -> Array:
            return whole.at[slots[1 : 1 + len(part)]].set(part, unique_indices=True)

        parts = new, *blank_fillers((_flat(rollout.action, 2), extras), valid)
        kept, action, extras = jax.tree.map(write, stored[:3], parts)
        # New envs cut the episodes that were going on, which then end a row earlier.
        cut = kept.truncated.at[slots[0]].max(steps.first[0])
        size = jnp.minimum(stored.size + length, self.rows - 1)
        head = (stored.head + length) % self.rows
        return Stored(kept._replace(truncated=cut), action, extras, head, size)

    def near_head(self, stored: Stored, start: int, stop: int) -> Places:
        """Those rows of every env, counted from the head: `[stop - start, N]`."""
        heads = Places(jnp.full(self.num_envs, stored.head), jnp.arange(self.num_envs))
        return heads.spans(jnp.arange(start, stop))

    def slots(self, places: Places) -> Array:
        return places.row % self.rows * self.num_envs + places.env

    def take(self, tree: PyTree, places: Places) -> PyTree:
        """From arrays of `Stored`."""
        slots = self.slots(places)
        return jax.tree.map(lambda x: x.at[slots].get(mode="promise_in_bounds"), tree)

    def actions(self, stored: Stored, places: Places) -> PyTree:
        def shaped(leaf: spaces.Leaf, x: Array) -> Array:
            return x.reshape(*places.row.shape, *leaf.shape)

        return spaces.apply(shaped, self.spec.action, self.take(stored.action, places))

    def age(self, stored: Stored, places: Places) -> Array:
        """How many rows are newer."""
        return (stored.head - places.row) % self.rows

    def reach(self, stored: Stored) -> Array:
        """The greatest age of a row whose frames are all there."""
        return stored.size - (self.frames - 1)

    def usable(self, stored: Stored, places: Places) -> Array:
        """Whether a transition starts there."""
        age = self.age(stored, places)
        return (age > 0) & (age <= self.reach(stored)) & ~self.signals(stored, places).last

    def signals(self, stored: Stored, places: Places) -> TimeStep:
        """Rows without their observations. The head is cut short, since nothing follows it."""
        steps: TimeStep = self.take(stored.steps._replace(obs=None), places)
        return steps._replace(truncated=steps.truncated | (self.age(stored, places) == 0))

    def observations(self, stored: Stored, places: Places) -> PyTree:
        """A stack goes back no further than its game's first frame, which fills the rest."""
        rows = [places.row]
        for _ in range(1, self.frames):
            begins = self.take(stored.steps.game_first, Places(rows[0], places.env))
            rows.insert(0, jnp.where(begins, rows[0], rows[0] - 1))
        stacks = Places(jnp.stack(rows, -1), places.env[..., None])

        def part(stacked: bool, leaf: Any, x: Array) -> Array:
            taken = self.take(x, stacks if stacked else places)
            return taken.reshape(*places.row.shape, *leaf.shape)

        return self._by_part(part, stored.steps.obs)

    def draw(self, stored: Stored, key: Array, shape: tuple[int, ...], youngest: int = 1) -> Places:
        """Uniform over the rows from an age of `youngest` up."""
        count = jnp.maximum(self.reach(stored) - youngest + 1, 1) * self.num_envs
        age, env = jnp.divmod(jax.random.randint(key, shape, 0, count), self.num_envs)
        return Places(stored.head - youngest - age, env)

    def draw_usable(self, stored: Stored, key: Array, size: int) -> tuple[Places, Array]:
        """Uniform over the transitions, and whether each draw has found one."""
        places = self.draw(stored, key, (_DRAWS, size))
        usable = self.usable(stored, places)
        chosen = usable.argmax(0)[None]
        return Places(*(jnp.take_along_axis(x, chosen, 0)[0] for x in places)), usable.any(0)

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
