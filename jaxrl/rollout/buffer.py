"""The device's half of collecting from host envs, as pure functions of one member.

T is the length of a rollout, N the number of envs, and n the number of envs in one group.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.core import keys
from jaxrl.core.algorithm import Act
from jaxrl.core.keys import Purpose
from jaxrl.core.timestep import Players, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.runtime.mesh import BY_ENV, BY_TIMESTEP, shapes
from jaxrl.spaces.env_spec import EnvSpec

# The scalar fields of `TimeStep` with their dtypes. Stored checksums depend on this order.
_SIGNALS = {
    "reward": "float32",
    "terminated": "bool",
    "truncated": "bool",
    "first": "bool",
    "episode_first": "bool",
    "episode_last": "bool",
    "episode_return": "float32",
    "length": "int32",
}


class PackedSteps(NamedTuple):
    """Timesteps whose scalar fields share one array, since each array costs a transfer."""

    obs: Any
    signals: Any  # [..., 8 + info keys]: the scalar fields and then the info, as float32
    players: Any = None  # [..., agents, 3]: the fields of `Players`, as float32

    @classmethod
    def pack(cls, step: TimeStep) -> "PackedSteps":
        """Packs timesteps with one leading axis, in NumPy or JAX arrays."""
        xp = step.reward.__array_namespace__()
        signals = [getattr(step, name) for name in _SIGNALS]
        if step.info is not None:
            signals.extend(step.info.T)
        players = xp.stack(step.players, axis=-1, dtype=np.float32) if step.players else None
        return cls(step.obs, xp.stack(signals, axis=-1, dtype=np.float32), players)

    def unpack(self) -> TimeStep:
        """Returns the timesteps that were packed, with any leading axes."""
        fields = {
            name: self.signals[..., index].astype(dtype)
            for index, (name, dtype) in enumerate(_SIGNALS.items())
        }
        info = self.signals[..., len(_SIGNALS) :]
        step = TimeStep(obs=self.obs, info=info if info.size else None, **fields)
        if self.players is None:
            return step
        players = Players(
            reward=self.players[..., 0],
            terminated=self.players[..., 1] != 0,
            truncated=self.players[..., 2] != 0,
        )
        return step._replace(players=players)


class RolloutBuffer(NamedTuple):
    """A preallocated rollout on the device, which is filled one step at a time."""

    keys: Any  # [T, N]: the key data with which the policy acts
    steps: Any  # [T + 1, N], as `PackedSteps`
    action: PyTree  # [T, N]
    extras: PyTree  # [T, N]
    carry: PyTree  # [N]


BUFFER_SPECS = RolloutBuffer(BY_TIMESTEP, BY_TIMESTEP, BY_TIMESTEP, BY_TIMESTEP, BY_ENV)


@dataclass(frozen=True)
class RolloutWriter:
    """Runs the policy on one group of envs at a time, and writes the results into a buffer.

    A rollout is one call of `begin`, `length * groups` calls of `step` that go round the groups,
    and one call of `finish`. The last two also work on one device's shard of the envs.
    """

    spec: EnvSpec
    act: Act
    initial_carry: PyTree
    num_envs: int
    groups: int
    length: int
    info_size: int

    def group_shapes(self) -> PackedSteps:
        """Returns the shapes of one group's timesteps, `[n]`."""
        return shapes(self._timestep_shapes(), self.num_envs // self.groups)

    def buffer_shapes(self, params: PyTree) -> RolloutBuffer:
        """Returns the shapes of the buffer for a policy whose parameters are like `params`."""

        def act_once(params: PyTree, packed: PackedSteps) -> PyTree:
            key = jax.random.key(0)
            acted = self.act(params, key, self.initial_carry, packed.unpack())
            return jax.random.key_data(key), acted

        key, (action, carry, extras) = jax.eval_shape(act_once, params, self._timestep_shapes())
        return RolloutBuffer(
            keys=shapes(key, self.length, self.num_envs),
            steps=shapes(self._timestep_shapes(), self.length + 1, self.num_envs),
            action=shapes(action, self.length, self.num_envs),
            extras=shapes(extras, self.length, self.num_envs),
            carry=shapes(carry, self.num_envs),
        )

    def begin(
        self, buffer: RolloutBuffer, carry: PyTree, root: Array, iteration: Array
    ) -> tuple[RolloutBuffer, Array]:
        """Returns the buffer with a new rollout's keys and carry, and a call count of 0."""
        key = keys.derive(jax.random.wrap_key_data(root), Purpose.ACT, iteration)
        step_keys = jax.random.key_data(keys.per_step(key, self.length, self.num_envs))
        return buffer._replace(keys=step_keys, carry=carry), jnp.zeros((), jnp.int32)

    def step(
        self, buffer: RolloutBuffer, calls: Array, params: PyTree, steps: PackedSteps
    ) -> tuple[RolloutBuffer, Array, PyTree]:
        """Acts on the timesteps of the next group.

        Args:
            buffer: The rollout so far.
            calls: The number of calls since `begin`, which decides the time and the group.
            params: The policy's parameters.
            steps: The group's latest timesteps, `[n]`.

        Returns:
            The new buffer, the new count of calls, and the actions for the group's envs, `[n]`.
        """
        size = len(steps.signals)
        t = calls // self.groups
        start = calls % self.groups * size

        def read(whole: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(whole, start, size)

        def write(whole: Array, part: Array) -> Array:
            corner = (t, start, *[jnp.zeros_like(t)] * (part.ndim - 1))
            return jax.lax.dynamic_update_slice(whole, part[None], corner)

        def write_carry(whole: Array, part: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        step_keys = read(buffer.keys[t])
        carry = jax.tree.map(read, buffer.carry)
        action, carry, extras = jax.vmap(self.act, (None, 0, 0, 0))(
            params, jax.random.wrap_key_data(step_keys), carry, steps.unpack()
        )
        buffer = buffer._replace(
            steps=jax.tree.map(write, buffer.steps, steps),
            action=jax.tree.map(write, buffer.action, action),
            extras=jax.tree.map(write, buffer.extras, extras),
            carry=jax.tree.map(write_carry, buffer.carry, carry),
        )
        return buffer, calls + 1, self.to_env(action)

    def to_env(self, action: Any) -> Any:
        """Converts the policy's actions into the env's, with zero in place of a NaN or infinity.

        The buffer keeps such a value, so that it is reported. The envs must not get it, since
        their pool also serves other members.
        """

        def convert(leaf: spaces.Leaf, x: Any) -> Any:
            xp = x.__array_namespace__()
            return leaf.to_env(xp.where(xp.isfinite(x), x, 0))

        return spaces.apply(convert, self.spec.action, action)

    def finish(
        self, buffer: RolloutBuffer, last_steps: Sequence[PackedSteps]
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        """Completes the rollout with each group's last timesteps.

        Returns:
            The buffer, its unpacked timesteps without their observations, `[T + 1, N]`, and the
            next carry, `[N]`. The carry is a separate result because the buffer is donated when
            another batch of members trains.
        """
        last = jax.tree.map(lambda *groups: jnp.concatenate(groups), *last_steps)
        steps = jax.tree.map(lambda x, y: x.at[-1].set(y), buffer.steps, last)
        return buffer._replace(steps=steps), steps._replace(obs=None).unpack(), buffer.carry

    def _timestep_shapes(self) -> PackedSteps:
        agents = self.spec.agent_shape
        obs = shapes(spaces.zeros(self.spec.observation, np, *agents))
        signals = jax.ShapeDtypeStruct((len(_SIGNALS) + self.info_size,), "float32")
        if not agents:
            return PackedSteps(obs, signals)
        players = jax.ShapeDtypeStruct((*agents, len(Players._fields)), "float32")
        return PackedSteps(obs, signals, players)
