"""Greyscale, resizing and frame stacking, for envs and for saved policies alike.

The functions take NumPy or JAX arrays with any batch axes. uint8 images are worked on in integers,
so both give the same bits.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.errors import UsageError
from jaxrl.spaces import Box, Leaf, MultiBinary, MultiDiscrete, Space

MASK = "action_mask"
_LUMA = (77, 150, 29)  # ITU-R BT.601, in 256ths
_STACKED = {"HW": "CHW", "CHW": "SCHW", "HWC": "SHWC"}


@dataclass(frozen=True)
class Preprocessing:
    """From an env's own observations, of the space `raw`, to those of an agent."""

    raw: Space
    greyscale: bool = False
    resize: tuple[int, ...] = ()  # height and width
    frame_stack: int = 1
    action_repeat: int = 1

    @functools.cached_property
    def frame_space(self) -> Space:
        """That of `frame`'s results."""

        def one(path: str, leaf: Leaf) -> Leaf:
            if not isinstance(leaf, Box) or not leaf.layout:
                return leaf
            sides = dict(zip(leaf.layout, leaf.shape, strict=True))
            sides |= dict(zip("HW", self.resize, strict=False))
            if self._greys(leaf):
                del sides["C"]
            layout = "".join(sides).replace("SHW", "CHW") if "C" not in sides else leaf.layout
            return dataclasses.replace(leaf, shape=tuple(sides.values()), layout=layout)

        if self.greyscale and not any(map(self._greys, spaces.images(self.raw))):
            raise UsageError("greyscale would have no effect: it needs images with 3 channels.")
        return spaces.changed(one, self.raw)

    @functools.cached_property
    def space(self) -> Space:
        """That of `stacked`'s results."""
        return spaces.changed(self._stacked_leaf, self.frame_space)

    def frame(self, obs: Any) -> Any:
        """One raw observation, greyed and resized."""
        return spaces.apply(self.frame_part, self.raw, obs)

    def frame_part(self, leaf: Leaf, x: Any) -> Any:
        if not isinstance(leaf, Box) or not leaf.layout:
            return x
        layout = leaf.layout
        if self._greys(leaf):
            picks, weights = np.arange(3)[None], np.array([_LUMA])
            axis, layout = layout.index("C") - len(layout), layout.replace("C", "")
            x = _blend(x, axis, picks, weights).squeeze(axis)
        for side, size in zip("HW", self.resize, strict=False):
            if size != leaf.side(side):
                x = _blend(x, layout.index(side) - len(layout), *_areas(leaf.side(side), size))
        return x

    def stacked(self, frame: Any, previous: Any = None, first: Any = True) -> Any:
        """The latest frames, newest last. An episode starts with copies of its first."""
        if self.frame_stack == 1:
            return frame
        space, made = self.frame_space, []
        parts = list(spaces.values(space, frame))
        olds = parts if previous is None else spaces.values(space, previous)
        for (path, leaf), new, old in zip(spaces.leaves(space).items(), parts, olds, strict=True):
            if _is_mask(path):
                made.append(new)
                continue
            xp, axis = new.__array_namespace__(), new.ndim - len(leaf.shape)
            new = xp.expand_dims(new, axis)
            if previous is None:
                made.append(xp.repeat(new, self.frame_stack, axis=axis))
                continue
            later = xp.concatenate([old[(slice(None),) * axis + (slice(1, None),)], new], axis=axis)
            fresh = xp.reshape(first, np.shape(first) + (1,) * (new.ndim - np.ndim(first)))
            made.append(xp.where(fresh, new, later))
        return spaces.assemble(space, made)

    def _greys(self, image: Box) -> bool:
        return self.greyscale and image.side("C") == len(_LUMA)

    def _stacked_leaf(self, path: str, leaf: Leaf) -> Leaf:
        if self.frame_stack == 1 or _is_mask(path):
            return leaf
        shape = (self.frame_stack, *leaf.shape)
        if isinstance(leaf, MultiBinary):
            return MultiBinary(shape)
        if not isinstance(leaf, Box):
            counts = np.broadcast_to(np.reshape(leaf.counts, leaf.shape), shape)
            return MultiDiscrete.of(counts, leaf.lowest)
        if leaf.layout and leaf.layout not in _STACKED:
            raise UsageError(
                f"frame_stack = {self.frame_stack}, but the env's images, of shape {leaf.shape}, "
                "are stacks already. Leave it out."
            )
        return dataclasses.replace(leaf, shape=shape, layout=_STACKED.get(leaf.layout or ""))


def _is_mask(path: str) -> bool:
    return path.partition(".")[0] == MASK


@functools.cache
def _areas(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The old pixels under each new one, and how much of each: both `[new, taps]`."""
    edges = np.arange(new + 1)[:, None] * old  # a side is old * new long
    picks = edges[:-1] // new + np.arange(-(-old // new) + 1)
    overlap = np.minimum(edges[1:], (picks + 1) * new) - np.maximum(edges[:-1], picks * new)
    used = (overlap > 0).any(0)
    return picks.clip(max=old - 1)[:, used], overlap.clip(min=0)[:, used]


def _blend(x: Any, axis: int, picks: np.ndarray, weights: np.ndarray) -> Any:
    """Weighted means along a negative `axis`. Each row of `weights` has the same sum."""
    whole, exact = int(weights[0].sum()), x.dtype == np.uint8
    shape = [-1 if n == axis else 1 for n in range(-x.ndim, 0)]
    weights = weights.astype("int32" if exact else "float32")
    total: Any = sum(
        x.take(pick, axis=axis) * weight.reshape(shape)
        for pick, weight in zip(picks.T, weights.T, strict=True)
    )
    return ((total + whole // 2) // whole).astype(np.uint8) if exact else total / whole
