"""Calls envpool's `send` and `recv` from inside a compiled program.

The timesteps have the same bits as those that NumPy computes in the stepwise loop. That takes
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

_SCALARS = 3  # `episode_last`, `episode_return` and `length` come before the info.
# XLA's CPU arithmetic takes a float32 below `_MIN_NORMAL` for zero, and NumPy's does not.
_MIN_NORMAL = 2.0**-126
_MIN_SUBNORMAL = 2.0**-149
_SIGN = np.uint32(2**31)


def find_obstacle(spec: EnvSpec, states: dict[str, Any]) -> str | None:
    """Returns the reason why a compiled program cannot step a pool, or None if it can.

    Args:
        spec: jaxrl's spec of the env.
        states: envpool's `state_array_spec` of the env.
    """
    if sys.platform != "linux":
        return "envpool can be called from a compiled program only on Linux"
    if xla.platform() not in ("cpu", "gpu"):
        return f"envpool cannot be called from a compiled program on a {xla.platform().upper()}"
    if xla.is_gpu_without_cuda():
        return "envpool can be called from a compiled program on CUDA, and not on ROCm or oneAPI"
    if spec.players:
        return "envpool cannot step an env with several players from a compiled program"
    if any(x.dtype == object or -1 in x.shape[1:] for x in states.values()):
        return "envpool cannot pass this env's arrays of varying size to a compiled program"
    resamples = spec.preprocessor.resize or spec.preprocessor.greyscale
    if resamples and any(image.dtype != "uint8" for image in spaces.images(spec.preprocessor.raw)):
        return "a compiled program would round this env's float images differently"
    return None


class TracedPools:
    """Implements `TracedEnvs`.

    `next_timestep` takes a timestep and the next result of `recv`. `latest` is the list in which
    the pools' `RunningEnvs` keep each group's latest timesteps.
    """

    def __init__(
        self,
        pools: Sequence[Any],
        spec: EnvSpec,
        info_size: int,
        next_timestep: Callable[[TimeStep, Any], TimeStep],
        latest: list[TimeStep],
    ) -> None:
        with jax.enable_x64():  # Otherwise envpool writes float64s into float32 buffers.
            handles, self._recv, self._send, _ = zip(*(pool.xla() for pool in pools), strict=True)
        # A call knows its pool without a handle, which only orders the calls. One orders them all.
        self.token = handles[0]
        self._spec = spec
        self._latest = latest
        self._next_timestep = next_timestep
        self._action_specs = pools[0].spec.action_array_spec
        self.stats_shape = jax.ShapeDtypeStruct(
            (len(pools[0]), _SCALARS + info_size, 2), jnp.uint32
        )

    def send(self, group: int, token: Array, action: PyTree) -> Array:
        action = spaces.apply(_safe_action, self._spec.action, action)
        with jax.enable_x64():
            dtype = list(self._action_specs.values())[-1].dtype
            return self._send[group](token, action.astype(dtype))

    def recv(
        self, group: int, token: Array, previous: TimeStep, stats: Array
    ) -> tuple[Array, TimeStep, Array]:
        with jax.enable_x64():
            previous = _with_stats(previous, lax.bitcast_convert_type(stats, jnp.float64))
            token, (obs, *others) = self._recv[group](token)
            result = jax.tree.map(_narrowed, obs), *jax.tree.map(_widened, others)
            step = self._next_timestep(previous, result)
            stats = lax.bitcast_convert_type(_stats_table(step), jnp.uint32)
            return token, jax.tree.map(_narrowed, step), stats

    def take_over(self) -> list[np.ndarray]:
        return [_stats_table(step)[..., None].view(np.uint32) for step in self._latest]

    def hand_back(self, steps: list[TimeStep], stats: list[np.ndarray]) -> None:
        for group, step in enumerate(steps):
            self._latest[group] = _with_stats(step, stats[group].view(np.float64)[..., 0])

    @staticmethod
    def unpack_stats(stats: np.ndarray) -> tuple[np.ndarray, ...]:
        return _stats_columns(stats.view(np.float64)[..., 0])


def _safe_action(space: Leaf, action: Array) -> Array:
    """Replaces a bad action with a valid one, since it could kill the process."""
    if isinstance(space, Box):
        return jnp.where(jnp.isfinite(action), action, np.clip(0, *space.bounds(action.shape)))
    low, high = (np.broadcast_to(x, action.shape) for x in (space.lowest, space.highest))
    return action.clip(low, high)


def _stats_table(step: TimeStep) -> Any:
    """Returns the exact episode statistics of N envs, `[N, 3 + info]` in float64."""
    xp = step.episode_return.__array_namespace__()
    columns = [x[:, None] for x in (step.episode_last, step.episode_return, step.length)]
    if step.info is not None:
        columns.append(step.info)
    return xp.concatenate([x.astype("float64") for x in columns], axis=1)


def _with_stats(step: TimeStep, table: Any) -> TimeStep:
    """Returns the timestep with the exact statistics of `_stats_table` in place of its own."""
    _, returns, length, info = _stats_columns(table)
    info = None if step.info is None else info
    return step._replace(episode_return=returns, length=length.astype("int32"), info=info)


def _stats_columns(table: Any) -> tuple[Any, ...]:
    return table[..., 0], table[..., 1], table[..., 2], table[..., _SCALARS:]


def _narrowed(x: Array) -> Array:
    """Casts float64 to float32 as NumPy does, keeping subnormal numbers."""
    if x.dtype != jnp.float64:
        return x
    sign = jnp.where(jnp.signbit(x), _SIGN, np.uint32(0))
    subnormal = jnp.round(jnp.abs(x) / _MIN_SUBNORMAL).astype(jnp.uint32) | sign
    normal = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    bits = jnp.where(jnp.abs(x) < _MIN_NORMAL, subnormal, normal)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _widened(x: Array) -> Array:
    """Casts float32 to float64 as NumPy does, keeping subnormal numbers."""
    if x.dtype != jnp.float32:
        return x
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    normal = x.astype(jnp.float64)
    unit = jnp.where(bits >= _SIGN, -_MIN_SUBNORMAL, _MIN_SUBNORMAL)
    subnormal = (bits & ~_SIGN).astype(jnp.float64) * unit
    return jnp.where(jnp.abs(normal) < _MIN_NORMAL, subnormal, normal)
