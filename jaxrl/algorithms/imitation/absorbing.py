"""The state that follows a termination for ever (Kostrikov et al. 2019, arXiv:1809.02925).

It is one state, so the best discriminator's log-odds for it need no network: they are the log of
the ratio of the expert's discounted time in it to the policy's. An episode that terminates after T
steps spends a share of γ^T there. An expert that fails late thus lends failure next to no reward.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import Scalar
from jaxrl.data.fitting import Demonstrations

_MEMORY = 0.98  # what the policy's tally keeps of itself for each episode that ends
# Added to the shares. Where neither side terminates, a termination is unlike the expert.
_EXPERT_FLOOR, _POLICY_FLOOR = 1e-6, 1e-2
_LONGEST_HORIZON = 1000.0  # the state's value is infinite at gamma = 1


class Endings(NamedTuple):
    """The policy's latest episodes."""

    shares: Array  # the sum of their gamma^T, or 0 for one that was cut short
    episodes: Array
    time: Array  # [N]: the steps so far of those that go on

    @classmethod
    def none(cls, num_envs: int) -> "Endings":
        zero = jnp.zeros((), jnp.float32)
        return cls(zero, zero, jnp.zeros(num_envs, jnp.int32))

    def update(self, steps: TimeStep, gamma: Scalar) -> "Endings":
        time = _time(steps.first, self.time)
        shares, episodes = _tally(time[1:], steps.last[1:], steps.terminated[1:], gamma)
        kept = _MEMORY**episodes
        return Endings(kept * self.shares + shares, kept * self.episodes + episodes, time[-1])

    def logit(self, expert: Demonstrations, gamma: Scalar) -> Array:
        time = _time(expert.first, jnp.zeros((), jnp.int32))
        shares, episodes = _tally(time, expert.last, expert.terminated, gamma)
        ours = self.shares / jnp.maximum(self.episodes, 1)
        return jnp.log(shares / episodes + _EXPERT_FLOOR) - jnp.log(ours + _POLICY_FLOOR)


def horizon(gamma: Scalar) -> Array:
    """γ + γ² + ...: how many of the state's rewards a termination is worth."""
    return gamma / jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON)


def _time(first: Array, start: Array) -> Array:
    """The steps since each row's episode began. The first row has `start`, unless it begins one."""
    row = jax.lax.broadcasted_iota(jnp.int32, first.shape, 0)
    return row - jax.lax.cummax(jnp.where(first, row, -start[None]))


def _tally(time: Array, last: Array, terminated: Array, gamma: Scalar) -> tuple[Array, Array]:
    shares = jnp.where(terminated, gamma ** time.astype(jnp.float32), 0.0)
    return shares.sum(), last.sum(dtype=jnp.float32)
