"""The scale of rewards that keeps values within the bins of a categorical head."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.ops import value_bins
from jaxrl.ops.returns import Transitions, past_returns

_SCALED_SIZE = 0.8 * value_bins.LIMIT  # The rest is for values beyond any return so far.
_FORGETTING = 4  # A return fades with this power of the number of steps so far.
_MOST_UNUSED = 4.0  # The size stays within this factor of the recent returns.


class LargestReturn(NamedTuple):
    """The largest absolute reward or discounted sum of rewards, unless it lies far in the past.

    A change of scale outdates all values, so the size shrinks only if few bins would be in use.

    Attributes:
        size: The return that is scaled to fit the bins.
        recent: The largest return after each has faded.
        count: The number of steps so far.
    """

    size: Array
    recent: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.

    @classmethod
    def none(cls) -> "LargestReturn":
        return cls(*(jnp.zeros((), jnp.float32) for _ in cls._fields))

    @property
    def reward_scale(self) -> Array:
        """What rewards are divided by."""
        return jnp.where(self.size > 0, self.size / _SCALED_SIZE, 1.0)

    def add(
        self, batch: Transitions, running: Array, is_outdated: Array
    ) -> tuple["LargestReturn", Array]:
        """Counts a rollout, and returns each env's `running` sum for the next one.

        A value reaches past a time limit, so the sums go on there, and only a termination ends
        them. If the rewards so far are outdated, everything starts again.
        """
        unbroken = batch._replace(
            discount=jnp.where(batch.valid, batch.discount, 1.0),
            continues=jnp.ones_like(batch.continues),
        )
        running, sums = past_returns(unbroken, jnp.where(is_outdated, 0.0, running))
        largest = jnp.maximum(jnp.abs(sums), jnp.abs(batch.reward)).max()
        old = LargestReturn(*(jnp.where(is_outdated, 0.0, x) for x in self))
        count = old.count + batch.valid.sum(dtype=jnp.float32)
        # Without rewards, nothing shows that a smaller scale would do.
        kept = jnp.where(batch.reward.any(), old.count / jnp.maximum(count, 1), 1.0) ** _FORGETTING
        recent = jnp.maximum(largest, kept * old.recent)
        size = jnp.clip(old.size, largest, _MOST_UNUSED * recent)
        return LargestReturn(size, recent, count), running
