"""Drawing slots in proportion to their weights, in a few steps however many there are.

A tree is a list of levels, from the slots up. A node is always summed anew from its children, so
no error builds up, and a draw descends only into a child above 0, so it never finds an empty slot.
"""

import jax
import jax.numpy as jnp
from jax import Array

Tree = list[Array]  # each level is [nodes above, _CHILDREN]
_CHILDREN = 16


def init(slots: int) -> Tree:
    nodes = -(-slots // _CHILDREN)
    return [jnp.zeros((nodes, _CHILDREN), jnp.float32), *(init(nodes) if nodes > 1 else [])]


def get(tree: Tree, slots: Array) -> Array:
    return tree[0][jnp.divmod(slots, _CHILDREN)]


def put(tree: Tree, slots: Array, weights: Array) -> Tree:
    """A slot that is named several times gets the largest of its weights."""
    place = jnp.divmod(slots, _CHILDREN)
    levels = [tree[0].at[place].set(0.0).at[place].max(weights)]
    for level in tree[1:]:
        sums, place = levels[-1][place[0]].sum(-1), jnp.divmod(place[0], _CHILDREN)
        levels.append(level.at[place].set(sums))
    return levels


def draw(tree: Tree, key: Array, size: int) -> Array:
    """`size` slots, or slot 0 if all are empty.

    Each level has a random number of its own: one float32 could not tell a million slots apart.
    """
    node, numbers = jnp.zeros(size, jnp.int32), jax.random.uniform(key, (len(tree), size, 1))
    order = jnp.arange(_CHILDREN)[None]
    for level, number in zip(reversed(tree), numbers, strict=True):
        children = level[node]
        before = children.cumsum(-1) - children
        reached = (children > 0) & (before <= number * children.sum(-1, keepdims=True))
        node = node * _CHILDREN + jnp.where(reached, order, 0).max(-1)
    return node
