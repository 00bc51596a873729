"""How the driver knows a replay buffer in an agent's state, to size it and to leave it unsaved."""

import dataclasses
from dataclasses import dataclass, field

import jax

from jaxrl.core.types import PyTree


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ReplayState:
    """A part of a state that an agent can gather again. Unless `saved`, a resume starts it anew."""

    contents: PyTree
    saved: bool = field(metadata={"static": True})


def within(state: PyTree) -> list[ReplayState]:
    return list(filter(_is_one, jax.tree.leaves(state, _is_one)))


def checkpointed_part(state: PyTree) -> PyTree:
    """What a checkpoint holds of a state."""
    return jax.tree.map(
        lambda x: emptied(x) if _is_one(x) and not x.saved else x, state, is_leaf=_is_one
    )


def emptied(state: PyTree) -> PyTree:
    """A state without the contents of its buffers."""
    return jax.tree.map(
        lambda x: dataclasses.replace(x, contents=None) if _is_one(x) else x, state, is_leaf=_is_one
    )


def saved_buffers(state: PyTree) -> PyTree:
    """What `lasting` has and `emptied` lacks, under the same paths."""
    return jax.tree.map(lambda x: x if _is_one(x) and x.saved else None, state, is_leaf=_is_one)


def is_complete(state: PyTree) -> bool:
    return all(own.contents is not None for own in within(state))


def completed(state: PyTree, fresh: PyTree) -> PyTree:
    """A state whose emptied buffers have the contents of a `fresh` one."""
    return jax.tree.map(lambda x, new: x if is_complete(x) else new, state, fresh, is_leaf=_is_one)


def _is_one(x: PyTree) -> bool:
    return isinstance(x, ReplayState)
