"""How the driver knows a replay buffer in an agent's state, to size it and to leave it unsaved."""

import dataclasses
from dataclasses import dataclass, field

import jax

from jaxrl.types import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experience:
    """A part of a state that an agent can gather again. Unless `saved`, a resume starts it anew."""

    contents: PyTree
    saved: bool = field(metadata={"static": True})


def within(state: PyTree) -> list[Experience]:
    return list(filter(_is_one, jax.tree.leaves(state, _is_one)))


def lasting(state: PyTree) -> PyTree:
    """What a checkpoint holds of a state."""

    def kept(x: PyTree) -> PyTree:
        return dataclasses.replace(x, contents=None) if _is_unsaved(x) else x

    return jax.tree.map(kept, state, is_leaf=_is_one)


def completed(state: PyTree, fresh: PyTree) -> PyTree:
    """A `lasting` state, with what it lacks from a `fresh` one."""
    return jax.tree.map(lambda x, new: new if _is_unsaved(x) else x, state, fresh, is_leaf=_is_one)


def _is_one(x: PyTree) -> bool:
    return isinstance(x, Experience)


def _is_unsaved(x: PyTree) -> bool:
    return _is_one(x) and not x.saved
