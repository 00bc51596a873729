"""Takes a large constant out of the rewards, where that changes no policy's rank.

Rewards of 1,000 and 1,001 teach far less than rewards of 0 and 1, because the critic's errors grow
with the constant. It adds the same to every return as long as no episode terminates sooner than
another. Once one does, the constant is a reward for staying alive, and so it is put back.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import Scalar
from jaxrl.ops import moments
from jaxrl.ops.moments import Moments
from jaxrl.ops.returns import Transitions

_FIRST_REWARDS = 1000  # the offset is the mean of at least this many rewards, and is then fixed
_LARGE = 2.0  # a mean counts as an offset if it exceeds this many standard deviations
_ROUNDING = 1e-7  # rewards that vary by a smaller share of their mean are constant
_NEVER = 2**31 - 1
_LONGEST_HORIZON = 1e4


class RewardOffset(NamedTuple):
    """The statistics that decide which constant, if any, is subtracted from the rewards."""

    first: Moments  # of the first rewards
    shortest: Array  # the fewest steps after which an episode has terminated
    longest: Array  # the most steps that any episode has lasted
    horizon: Array  # the discounted steps that an episode has left, on average

    @classmethod
    def none(cls) -> "RewardOffset":
        """Returns the state before any reward has been seen."""
        return cls(moments.init(), jnp.int32(_NEVER), jnp.int32(0), jnp.float32(0))

    @property
    def per_step(self) -> Array:
        """The constant that is subtracted from each reward."""
        is_large = jnp.abs(self.first.mean) > _LARGE * self.first.std
        is_harmless = self.shortest >= self.longest
        return jnp.where(self._varies & is_large & is_harmless, self.first.mean, 0.0)

    @property
    def per_value(self) -> Array:
        """The amount by which subtracting `per_step` lowers a value."""
        return self.per_step * self.horizon

    def update(self, steps: TimeStep, transitions: Transitions, gamma: Scalar) -> "RewardOffset":
        """Adds a rollout, given as its timesteps, `[T + 1, N]`, and its transitions, `[T, N]`."""
        is_fixed = (self.first.count >= _FIRST_REWARDS) & self._varies
        first = moments.merge(
            self.first, moments.of(transitions.reward, transitions.valid & ~is_fixed)
        )

        length = steps.length[1:, :, None] if steps.players else steps.length[1:]
        terminated = steps.per_agent.terminated[1:] & transitions.valid
        shortest = jnp.minimum(self.shortest, jnp.where(terminated, length, _NEVER).min())
        longest = jnp.maximum(self.longest, length.max())
        return RewardOffset(first, shortest, longest, _mean_horizon(shortest, gamma))

    @property
    def _varies(self) -> Array:
        return jnp.sqrt(self.first.var) > _ROUNDING * jnp.abs(self.first.mean)


def _mean_horizon(length: Array, gamma: Scalar) -> Array:
    """Returns the mean of 1 + γ + ... + γ^(n-1) over all n from 1 to `length`."""
    rate = jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON)
    steps = length.astype(jnp.float32)
    from_the_start = -jnp.expm1(steps * jnp.log1p(-rate)) / rate
    return (1 - (1 - rate) * from_the_start / steps) / rate
