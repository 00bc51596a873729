"""Proportional prioritised replay (Schaul et al. 2016, arXiv:1511.05952)."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.ops import schedules
from jaxrl.replay import sum_tree
from jaxrl.replay.ring import Places, Ring, Stored
from jaxrl.settings import Needs, pytree, setting

_ON = Needs("prioritized", lambda s: s["prioritized"])
_LEAST = 1e-6  # added to an error, so that every transition can be drawn again


class Ranked(NamedTuple):
    tree: sum_tree.Tree  # each row's priority to the power alpha, or 0 where it is not usable
    highest: Array  # of those so far, which new rows get


@pytree
@dataclass(frozen=True)
class Priorities:
    """Draws a transition in proportion to a power of its latest error."""

    title = "Prioritised replay"
    prioritized: bool = setting(False, "replay transitions with large errors more often")
    priority_alpha: float = setting(
        0.6, "the power of the error: 0 is uniform", least=0, most=1, needs=_ON
    )
    priority_beta: float = setting(
        0.4, "how far weights undo the bias of those draws: 1 is fully", least=0, most=1, needs=_ON
    )
    priority_beta_schedule: str = schedules.of("priority_beta", _ON, "linear:1")

    def init(self, ring: Ring) -> Ranked:
        return Ranked(sum_tree.init(ring.rows * ring.num_envs), jnp.ones((), jnp.float32))

    def add(self, ring: Ring, stored: Stored, ranked: Ranked, length: int) -> Ranked:
        """Follows `Ring.add` of `length` steps, which also ends the rows on either side of them."""
        places = ring.near_head(stored, -length - 1, ring.frames)
        slots = ring.slots(places)
        weights = (
            jnp.full(slots.shape, ranked.highest).at[0].set(sum_tree.get(ranked.tree, slots[0]))
        )
        weights = jnp.where(ring.usable(stored, places), weights, 0.0)
        return ranked._replace(tree=sum_tree.put(ranked.tree, slots.ravel(), weights.ravel()))

    def draw(self, ring: Ring, ranked: Ranked, key: Array, size: int) -> tuple[Places, Array]:
        """With importance weights, of which the batch's largest is 1. With no transition, all 0."""
        slots = sum_tree.draw(ranked.tree, key, size)
        chances = sum_tree.get(ranked.tree, slots)
        weights = jnp.where(chances > 0, (chances.min() / chances) ** self.priority_beta, 0.0)
        return Places(*jnp.divmod(slots, ring.num_envs)), weights

    def update(self, ring: Ring, ranked: Ranked, places: Places, errors: Array) -> Ranked:
        slots = ring.slots(places)
        weights = (jnp.abs(errors) + _LEAST) ** self.priority_alpha
        weights = jnp.where(sum_tree.get(ranked.tree, slots) > 0, weights, 0.0)
        highest = jnp.maximum(ranked.highest, weights.max())
        return Ranked(sum_tree.put(ranked.tree, slots, weights), highest)
