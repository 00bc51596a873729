"""The scale of rewards that keeps values within the bins of a categorical head."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.ops import value_bins
from jaxrl.ops.returns import Transitions, past_returns

_SCALED_SIZE = 0.8 * value_bins.LIMIT  # The rest is for values beyond any return so far.


class LargestReturn(NamedTuple):
    """The largest absolute reward or discounted sum of rewards that a run has seen."""

    size: Array

    @classmethod
    def none(cls) -> "LargestReturn":
        return cls(jnp.zeros((), jnp.float32))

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
        size = jnp.maximum(jnp.abs(sums), jnp.abs(batch.reward)).max()
        return LargestReturn(jnp.maximum(size, jnp.where(is_outdated, 0.0, self.size))), running
