"""envpool's `send` and `recv` as operations of a compiled program.

Their rows have the same bits as those that NumPy makes of the pool's Python calls. That takes
float64, which is turned on for these few operations alone.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl import spaces
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.runtime import xla
from jaxrl.spaces import Box, Leaf
from jaxrl.spaces.env_spec import EnvSpec

_SCALARS = 3  # `episode_last`, `score` and `length` come before the info
# XLA's CPU arithmetic takes a float32 below `_LEAST_NORMAL` for zero, and NumPy's does not.
_LEAST_NORMAL, _LEAST = 2.0**-126, 2.0**-149
_SIGN = np.uint32(2**31)


def obstacle(spec: EnvSpec, states: dict[str, Any]) -> str | None:
    """Why a compiled program cannot step such a pool, if it cannot. `states` are envpool's."""
    if sys.platform != "linux":
        return "envpool can be called from a compiled program only on Linux"
    if xla.platform() not in ("cpu", "gpu"):
        return f"envpool cannot be called from a compiled program on a {xla.platform().upper()}"
    if spec.players:
        return "envpool cannot step an env with several players from a compiled program"
    if any(x.dtype == object or -1 in x.shape[1:] for x in states.values()):
        return "envpool cannot pass this env's arrays of varying size to a compiled program"
    resamples = spec.steps.resize or spec.steps.greyscale
    if resamples and any(image.dtype != "uint8" for image in spaces.images(spec.steps.raw)):
        return "a compiled program would round this env's float images differently"
    return None


class TracedPools:
    """The `TracedEnvs` of some pools. `next_row` takes a row and the next result of `recv`."""

    def __init__(
        self,
        pools: Sequence[Any],
        spec: EnvSpec,
        info_size: int,
        next_timestep: Callable[[TimeStep, Any], TimeStep],
    ) -> None:
        with jax.enable_x64():  # or envpool would write float64s into buffers of half their size
            handles, self._recv, self._send, _ = zip(*(pool.xla() for pool in pools), strict=True)
        # A call knows its pool without a handle, which only orders the calls. One orders them all.
        self.token = handles[0]
        self._spec, self._next_row = spec, next_timestep
        self._action_specs = pools[0].spec.action_array_spec
        self.game_shapes = jax.ShapeDtypeStruct(
            (len(pools[0]), _SCALARS + info_size, 2), jnp.uint32
        )

    def send(self, group: int, token: Array, action: PyTree) -> Array:
        action = spaces.apply(_playable, self._spec.action, action)
        with jax.enable_x64():
            dtype = list(self._action_specs.values())[-1].dtype
            return self._send[group](token, action.astype(dtype))

    def recv(
        self, group: int, token: Array, previous: TimeStep, games: Array
    ) -> tuple[Array, TimeStep, Array]:
        with jax.enable_x64():
            _, score, length, _ = _columns(lax.bitcast_convert_type(games, jnp.float64))
            previous = previous._replace(episode_return=score, length=length.astype(jnp.int32))
            token, (obs, *others) = self._recv[group](token)
            result = jax.tree.map(_narrowed, obs), *jax.tree.map(_widened, others)
            step = self._next_row(previous, result)
            games = lax.bitcast_convert_type(_table(step), jnp.uint32)
            return token, jax.tree.map(_narrowed, step), games

    @staticmethod
    def games(step: TimeStep) -> np.ndarray:
        return _table(step)[..., None].view(np.uint32)

    @staticmethod
    def read(games: np.ndarray) -> tuple[np.ndarray, ...]:
        return _columns(games.view(np.float64)[..., 0])


def _playable(space: Leaf, action: Array) -> Array:
    """Nothing checks an action on its way to the pool, and a bad one can kill the process."""
    if isinstance(space, Box):
        return jnp.where(jnp.isfinite(action), action, np.clip(0, *space.bounds(action.shape)))
    low, high = (np.broadcast_to(x, action.shape) for x in (space.lowest, space.highest))
    return action.clip(low, high)


def _table(step: TimeStep) -> Any:
    xp = step.episode_return.__array_namespace__()
    columns = [x[:, None] for x in (step.episode_last, step.episode_return, step.length)]
    columns += [] if step.info is None else [step.info]
    return xp.concatenate([x.astype("float64") for x in columns], axis=1)


def _columns(table: Any) -> tuple[Any, ...]:
    return table[..., 0], table[..., 1], table[..., 2], table[..., _SCALARS:]


def _narrowed(x: Array) -> Array:
    """A float64 as NumPy's float32."""
    if x.dtype != jnp.float64:
        return x
    tiny = jnp.round(jnp.abs(x) / _LEAST).astype(jnp.uint32) | jnp.signbit(x) * _SIGN
    usual = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    return lax.bitcast_convert_type(jnp.where(jnp.abs(x) < _LEAST_NORMAL, tiny, usual), jnp.float32)


def _widened(x: Array) -> Array:
    """A float32 as NumPy's float64."""
    if x.dtype != jnp.float32:
        return x
    bits, usual = lax.bitcast_convert_type(x, jnp.uint32), x.astype(jnp.float64)
    tiny = (bits & ~_SIGN).astype(jnp.float64) * jnp.where(bits >= _SIGN, -_LEAST, _LEAST)
    return jnp.where(jnp.abs(usual) < _LEAST_NORMAL, tiny, usual)
