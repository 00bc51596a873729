"""Where arrays live: on a grid of devices, with members down one axis and envs along the other.

Code above this module is written for one member on one device. `DeviceMesh.lower` maps it over the
members and spreads it over the grid, so agents hold no collectives.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as Spec
from jax.stages import Lowered

from jaxrl.runtime import xla

SHARED = Spec()  # the same for all members, with no member axis
BY_MEMBER = Spec("members")  # [M, ...]
BY_ENV = Spec("members", "envs")  # [M, N, ...]
BY_ROW = Spec("members", None, "envs")  # [M, T, N, ...]


class DeviceMesh:
    """`devices` in rows of `env_shards`. Each process's devices must form a rectangle."""

    def __init__(self, devices: Sequence[Any], env_shards: int = 1) -> None:
        grid = np.array(devices).reshape(-1, env_shards)
        self.size, (self.member_shards, self.env_shards) = grid.size, grid.shape
        self._mesh = Mesh(grid, ("members", "envs"))
        self._mine = np.vectorize(lambda device: device.process_index == jax.process_index())(grid)
        self._one_process = bool(self._mine.all())
        self._shardings: dict[Spec, Sharding] = {
            spec: NamedSharding(self._mesh, spec)
            if grid.size > 1
            else SingleDeviceSharding(*devices)
            for spec in (SHARED, BY_MEMBER, BY_ENV, BY_ROW)
        }

    def lower(
        self,
        function: Callable[..., tuple[Any, ...]],
        *arguments: tuple[Any, Any],
        out: tuple[Any, ...],
        donate: int | tuple[int, ...] = (),
        envs_interact: bool = True,
    ) -> Lowered:
        """`function` of one member, for all. Each argument is an example and its specs.

        Where envs interact, XLA partitions the function and adds what communication it needs.
        Otherwise each device runs it on its own part, and never waits for another.
        """
        examples, specs = zip(*arguments, strict=True)
        mapped = over_members(function, specs, out)
        if self.size > 1 and (self.env_shards == 1 or not envs_interact):
            mapped = jax.shard_map(
                mapped, mesh=self._mesh, in_specs=specs, out_specs=out, check_vma=False
            )
        return xla.lower(
            mapped,
            *shapes(examples),
            in_shardings=self._sharding(specs),
            out_shardings=self._sharding(out),
            donate_argnums=donate,
        )

    def lower_whole(self, function: Callable[..., Any], *examples: Any, donate: int) -> Lowered:
        """`function` of all members at once, for a layout of one device."""
        device = self._shardings[SHARED]
        return xla.lower(
            function,
            *shapes(examples),
            in_shardings=device,
            out_shardings=device,
            donate_argnums=donate,
        )

    def share(self, members: int) -> int:
        """How many of `members` fall to one device."""
        return -(-members // self.member_shards)

    def local(self, members: int, envs: int) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of this process's members, and of its envs as `[shard, env]`."""
        own_members = np.arange(members).reshape(self.member_shards, -1)[self._mine.any(1)]
        return own_members.ravel(), np.arange(envs).reshape(self.env_shards, -1)[self._mine.any(0)]

    def put(self, tree: Any, specs: Any) -> Any:
        """Copies to the devices NumPy arrays of which every process holds the whole."""
        if self._one_process:
            return jax.device_put(tree, self._sharding(specs), may_alias=False)

        def spread(x: np.ndarray, sharding: Sharding) -> jax.Array:
            return jax.make_array_from_callback(x.shape, sharding, lambda part: np.array(x[part]))

        return jax.tree.map(spread, tree, jax.tree.broadcast(self._sharding(specs), tree))

    def put_local(self, tree: Any, spec: Spec = BY_ENV) -> Any:
        """Joins each process's own part of arrays, which it must not write to again."""
        sharding = self._shardings[spec]
        if self._one_process:
            return jax.device_put(tree, sharding)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)

    def hand_over(self, tree: Any, spec: Spec) -> Any:
        """`put_local` for the arguments of one call, which on one device does it faster."""
        return tree if self.size == 1 else self.put_local(tree, spec)

    def get(self, tree: Any) -> Any:
        """Whole arrays in NumPy. Every process must make the same call."""
        if self._one_process:
            return jax.device_get(tree)
        return multihost_utils.process_allgather(tree, tiled=True)

    def get_local(self, tree: Any) -> Any:
        """This process's own part of `BY_ENV` arrays."""
        if not self._one_process:
            return jax.tree.map(self._own_part, tree)
        # `device_get` starts all copies at once, which for a lone array only costs time.
        return np.asarray(tree) if isinstance(tree, jax.Array) else jax.device_get(tree)

    def _own_part(self, x: jax.Array) -> np.ndarray:
        parts = {shard.device: shard.data for shard in x.addressable_shards}
        grid = self._mesh.devices[np.ix_(self._mine.any(1), self._mine.any(0))]
        return np.concatenate([np.concatenate([parts[d] for d in row], 1) for row in grid])

    def _sharding(self, specs: Any) -> Any:
        return jax.tree.map(self._shardings.__getitem__, specs)


def shapes(tree: Any, *lead: int) -> Any:
    """The shapes and dtypes of a pytree, behind further leading axes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype), tree)


def size_in_bytes(tree: Any, on_one_device: bool = False) -> int:
    def size(x: Any) -> int:
        return math.prod(x.sharding.shard_shape(x.shape) if on_one_device else x.shape)

    return sum(size(x) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def over_members(
    function: Callable[..., tuple[Any, ...]], specs: tuple[Any, ...], out: tuple[Any, ...]
) -> Callable[..., tuple[Any, ...]]:
    """`function` of one member, for arrays that have a member axis unless they are `SHARED`."""
    in_axes, out_axes = (tuple(None if s is SHARED else 0 for s in side) for side in (specs, out))

    def where_mapped(change: Any, trees: tuple[Any, ...], axes: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(trees, axes, strict=True)
        return tuple(x if axis is None else jax.tree.map(change, x) for x, axis in pairs)

    def mapped(*arguments: Any) -> tuple[Any, ...]:
        own = [x for x, axis in zip(arguments, in_axes, strict=True) if axis == 0]
        if len(jax.tree.leaves(own)[0]) > 1:
            return jax.vmap(function, in_axes, out_axes)(*arguments)
        # Under vmap a condition runs both branches, and convolutions become grouped ones.
        results = function(*where_mapped(lambda x: x.squeeze(0), arguments, in_axes))
        return where_mapped(lambda x: x[None], results, out_axes)

    mapped.__name__ = getattr(function, "__name__", "mapped")  # what a profile shows
    return mapped
