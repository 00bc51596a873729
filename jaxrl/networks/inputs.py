"""Converts raw observations to the floats that a network takes."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.core.types import PyTree
from jaxrl.networks import kernels
from jaxrl.spaces import Box, Discrete, Leaf, MultiDiscrete, Space
from jaxrl.spaces.env_spec import EnvSpec, under
from jaxrl.spaces.preprocessing import MASK


class Inputs(NamedTuple):
    """A batch of observations, as floats."""

    parts: dict[str, Array]  # by the paths of the leaves
    mask: Array | None  # [B, choices]: which actions are allowed
    plain: dict[str, Array]  # `parts` before any normalisation


def as_inputs(spec: EnvSpec, obs: PyTree) -> Inputs:
    """Converts a batch of raw observations to floats, and extracts any action mask."""
    parts = {}
    masks = []
    leaves = spaces.leaves(spec.observation)
    for (path, leaf), x in zip(leaves.items(), spaces.values(spec.observation, obs), strict=True):
        if spec.seen_by(path):
            parts[path] = as_floats(leaf, x)
        if spec.mask and under(path, MASK):
            masks.append(x.reshape(len(x), -1) != 0)
    return Inputs(parts, jnp.concatenate(masks, 1) if masks else None, dict(parts))


def flatten_observation(spec: EnvSpec, obs: PyTree) -> Array:
    """Turns raw observations into vectors of floats, for a small network of your own.

    Discrete parts become one-hot, pixels are scaled to [0, 1], and the parts of a Dict are joined.

    Args:
        spec: The env's spaces, as in `self.context.spec`.
        obs: Observations with any leading axes, such as `[B]` or `[T, N]`.

    Returns:
        An array with the same leading axes, and one more for the features.
    """
    leaves = spaces.leaves(spec.observation)
    parts = []
    for (path, leaf), x in zip(leaves.items(), spaces.values(spec.observation, obs), strict=True):
        if spec.seen_by(path):
            parts.append(as_floats(leaf, x).reshape(*x.shape[: x.ndim - len(leaf.shape)], -1))
    return jnp.concatenate(parts, -1)


def blank(spec: EnvSpec) -> Inputs:
    """Returns one env's inputs for an all-zero observation, from which to infer shapes."""
    return as_inputs(spec, spaces.zeros(spec.observation, jnp, math.prod(spec.agent_shape)))


def as_floats(space: Leaf, obs: Array) -> Array:
    """Returns raw observations as float32: one-hot if discrete, and pixels scaled to [0, 1]."""
    if isinstance(space, Discrete):
        return jax.nn.one_hot(obs - space.start, space.n, dtype=jnp.float32)
    if isinstance(space, MultiDiscrete):
        flat = obs.reshape(*obs.shape[: obs.ndim - len(space.shape)], -1)
        owners = np.repeat(np.arange(len(space.counts)), space.counts)
        values = np.concatenate(list(map(np.arange, space.counts))) + np.array(space.starts)[owners]
        spread = flat[..., owners]
        return (spread == jnp.broadcast_to(values, spread.shape)).astype(jnp.float32)
    is_table = len(space.shape) > 1 and not getattr(space, "layout", None)
    if is_table and obs.dtype != jnp.float32 and kernels.in_cpu_gradient():
        # XLA converts one number at a time there, unless the array's last axis is long.
        flat = obs.reshape(*obs.shape[: obs.ndim - len(space.shape)], -1)
        return jax.lax.optimization_barrier(flat).astype(jnp.float32).reshape(obs.shape)
    white = white_level(space)
    return obs.astype(jnp.float32) * (1 / white) if white != 1 else obs.astype(jnp.float32)


def white_level(space: Leaf) -> float:
    """Returns the raw value that becomes 1 as an input. It is 1 for all but images."""
    if not isinstance(space, Box) or not space.layout:
        return 1.0
    return 255 if space.dtype == "uint8" and not space.scaled else space.white


def action_features(space: Space, action: PyTree) -> Array:
    """Returns a batch of env actions as vectors: one-hot, or scaled by their bounds."""
    parts = zip(spaces.leaves(space).values(), spaces.values(space, action), strict=True)
    floats = (leaf.as_unit(x) if isinstance(leaf, Box) else as_floats(leaf, x) for leaf, x in parts)
    return flattened(floats)


def flattened(parts: Iterable[Array]) -> Array:
    """Flattens each array to `[B, -1]`, and concatenates them along the last axis."""
    return jnp.concatenate([x.reshape(len(x), -1) for x in parts], 1)


def for_actor(spec: EnvSpec, parts: dict[str, Array]) -> dict[str, Array]:
    """Returns the parts that the actor may see, which leaves out the `critic_keys`."""
    return {path: x for path, x in parts.items() if spec.seen_by(path) == "both"}


def float_shape(space: Leaf) -> tuple[int, ...]:
    """Returns the shape of one observation after `as_floats`."""
    return (sum(space.counts),) if isinstance(space, Discrete | MultiDiscrete) else space.shape


def as_frames(image: Box, x: Array) -> Array:
    """Returns a batch of images of any layout as `[B, H, W, S, C]`, for stacks of S frames."""
    assert image.layout
    layout = "".join(axis for axis in "SC" if axis not in image.layout) + image.layout
    x = x.reshape(len(x), *map(image.axis_size, layout))
    return x.transpose(0, *(1 + layout.index(axis) for axis in "HWSC"))


def channels_last(image: Box, x: Array) -> Array:
    """Returns a batch of images as `[B, H, W, C]`, with stacked frames as further channels."""
    x = as_frames(image, x)
    return x.reshape(*x.shape[:3], math.prod(x.shape[3:]))
