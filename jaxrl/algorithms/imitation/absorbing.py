"""GAIL's absorbing state, which follows a termination (Kostrikov et al. 2019, arXiv:1809.02925).

It is a single state, so the best discriminator's log-odds for it can be computed directly: they are
the log of the ratio of the expert's discounted time in it to the policy's. An episode that
terminates after T steps spends a share of γ^T there. So if the expert fails only late, failing
earns almost no reward.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import Scalar
from jaxrl.data.fitting import Demonstrations

_DECAY = 0.98  # the policy's sums are multiplied by this for each episode that ends
# These are added to the shares. While neither the expert nor the policy has terminated, they make
# a termination count as unlike the expert.
_EXPERT_FLOOR = 1e-6
_POLICY_FLOOR = 1e-2
_LONGEST_HORIZON = 1000.0  # the state's value is infinite at gamma = 1


class Endings(NamedTuple):
    """Decaying sums of how the policy's latest episodes ended."""

    shares: Array  # the sum of gamma^T over the episodes that terminated
    episodes: Array  # the number of episodes that ended in any way
    time: Array  # [N]: the steps so far of each env's running episode

    @classmethod
    def none(cls, num_envs: int) -> "Endings":
        """Returns the state before any episode has ended."""
        zero = jnp.zeros((), jnp.float32)
        return cls(zero, zero, jnp.zeros(num_envs, jnp.int32))

    def update(self, steps: TimeStep, gamma: Scalar) -> "Endings":
        """Adds the episodes that end in a rollout's timesteps, `[T + 1, N]`."""
        time = _episode_time(steps.first, self.time)
        shares, episodes = _sum_endings(time[1:], steps.last[1:], steps.terminated[1:], gamma)
        decay = _DECAY**episodes
        return Endings(decay * self.shares + shares, decay * self.episodes + episodes, time[-1])

    def logit(self, expert: Demonstrations, gamma: Scalar) -> Array:
        """Returns the log-odds that a step in the absorbing state is the expert's."""
        time = _episode_time(expert.first, jnp.zeros((), jnp.int32))
        shares, episodes = _sum_endings(time, expert.last, expert.terminated, gamma)
        policy_share = self.shares / jnp.maximum(self.episodes, 1)
        return jnp.log(shares / episodes + _EXPERT_FLOOR) - jnp.log(policy_share + _POLICY_FLOOR)


def horizon(gamma: Scalar) -> Array:
    """Returns γ + γ² + ..., the discounted number of absorbing steps after a termination."""
    return gamma / jnp.maximum(1 - gamma, 1 / _LONGEST_HORIZON)


def _episode_time(first: Array, start: Array) -> Array:
    """Returns each timestep's step in its episode. The first has `start`, unless it begins one."""
    index = jax.lax.broadcasted_iota(jnp.int32, first.shape, 0)
    return index - jax.lax.cummax(jnp.where(first, index, -start[None]))


def _sum_endings(time: Array, last: Array, terminated: Array, gamma: Scalar) -> tuple[Array, Array]:
    """Returns the sum of γ^T over the terminations, and the number of episodes that ended."""
    shares = jnp.where(terminated, gamma ** time.astype(jnp.float32), 0.0)
    return shares.sum(), last.sum(dtype=jnp.float32)
