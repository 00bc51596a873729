"""Running statistics that keep observations, rewards and values near unit scale."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.networks.encoders import as_floats, float_shape
from jaxrl.ops import moments
from jaxrl.ops.moments import Moments
from jaxrl.ops.returns import Transitions, past_returns
from jaxrl.settings import setting
from jaxrl.spaces import Space

OBS_LIMIT = 5.0  # in deviations


class Statistics(NamedTuple):
    """Each is None where its normalisation is off."""

    obs: Moments | None
    returns: Moments | None
    value: Moments | None

    def inputs(self, space: Space, obs: Array) -> Array:
        """What the network sees of raw observations."""
        x = as_floats(space, obs)
        return x if self.obs is None else jnp.clip(self.obs.standardize(x), -OBS_LIMIT, OBS_LIMIT)

    def reward_scale(self) -> Array | float:
        """What rewards are divided by."""
        if self.returns is None:
            return 1.0
        # Returns that barely vary would otherwise be scaled up without limit.
        return jnp.hypot(self.returns.std, 0.1 * self.returns.mean)

    def to_output(self, value: Array) -> Array:
        """The critic's output that stands for `value`, in scaled rewards."""
        return value if self.value is None else self.value.standardize(value)

    def from_output(self, output: Array) -> Array:
        return output if self.value is None else self.value.restore(output)

    def see_observations(self, space: Space, obs: Array, valid: Array) -> "Statistics":
        """Counts the valid rows of `obs`, which is `[T or more, N, ...]`."""
        if self.obs is None:
            return self

        def add(total: Moments, t: Array | slice) -> tuple[Moments, None]:
            return moments.merge(total, moments.of(as_floats(space, obs[t]), valid[t])), None

        if getattr(space, "layout", None):  # a rollout of images is a gigabyte in floats
            return self._replace(obs=jax.lax.scan(add, self.obs, jnp.arange(len(valid)))[0])
        return self._replace(obs=add(self.obs, slice(len(valid)))[0])

    def see_rewards(self, moves: Transitions, running: Array) -> tuple["Statistics", Array]:
        """Counts the returns so far. `running`, `[N]`, carries them between rollouts."""
        if self.returns is None:
            return self, running
        running, returns = past_returns(moves, running)
        seen = moments.of(returns, moves.valid)
        return self._replace(returns=moments.merge(self.returns, seen)), running

    def see_targets(self, targets: Array, valid: Array) -> "Statistics":
        if self.value is None:
            return self
        return self._replace(value=moments.merge(self.value, moments.of(targets, valid)))


@dataclass(frozen=True)
class Normalizer:
    """Which quantities are normalised."""

    title = "Normalisation"
    normalize_obs: bool = setting(
        False, "standardise each entry of the observation", shapes_policy=True
    )
    normalize_reward: bool = setting(
        False, "divide rewards by the deviation of returns", shapes_policy=True
    )
    normalize_value: bool = setting(
        False, "have the critic predict standardised returns", shapes_policy=True
    )
    normalize_advantage: bool = setting(True, "standardise advantages over each rollout")

    def init(self, space: Space) -> Statistics:
        return Statistics(
            obs=moments.init(float_shape(space)) if self.normalize_obs else None,
            returns=moments.init() if self.normalize_reward else None,
            value=moments.init() if self.normalize_value else None,
        )

    def advantages(self, advantage: Array, valid: Array) -> Array:
        if self.normalize_advantage:
            return moments.of(advantage, valid).standardize(advantage)
        return advantage
