"""Running statistics that keep observations, rewards and values near unit scale."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.reward_offset import RewardOffset
from jaxrl.config.fields import setting
from jaxrl.config.settings import Settings
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree, Scalar
from jaxrl.networks.inputs import Inputs, as_floats, as_inputs, float_shape
from jaxrl.ops import moments
from jaxrl.ops.moments import Moments
from jaxrl.ops.returns import Transitions, past_returns, transitions
from jaxrl.spaces import Leaf, Space
from jaxrl.spaces.env_spec import EnvSpec

OBS_LIMIT = 5.0  # in deviations


class Statistics(NamedTuple):
    """Each is None where its normalisation is off."""

    obs: PyTree  # `Moments` of a lone array, or else a list with those or None for each part
    returns: Moments | None
    value: Moments | None
    offset: RewardOffset | None = None

    def inputs(self, spec: EnvSpec, obs: PyTree) -> Inputs:
        """What the network sees of a batch of raw observations."""
        x = as_inputs(spec, obs)
        for path, seen in zip(spaces.leaves(spec.observation), self._by_part(), strict=False):
            if seen is not None:
                x.parts[path] = jnp.clip(seen.standardize(x.parts[path]), -OBS_LIMIT, OBS_LIMIT)
        return x

    def scaled(self, moves: Transitions) -> Transitions:
        """With the rewards that the critic learns from."""
        moves = self._centered(moves)
        return moves._replace(reward=moves.reward / self._reward_scale())

    def unscaled(self, value: Array) -> Array:
        """A value of such rewards, in the env's own."""
        value = value * self._reward_scale()
        return value + self.offset.per_value if self.offset else value

    def _centered(self, moves: Transitions) -> Transitions:
        if not self.offset:
            return moves
        return moves._replace(reward=moves.reward - moves.valid * self.offset.per_step)

    def _reward_scale(self) -> Array | float:
        if self.returns is None:
            return 1.0
        # Returns that barely vary would otherwise be scaled up without limit.
        return jnp.hypot(self.returns.std, 0.1 * self.returns.mean)

    def to_output(self, value: Array) -> Array:
        """The critic's output that stands for `value`, in scaled rewards."""
        return value if self.value is None else self.value.standardize(value)

    def from_output(self, output: Array) -> Array:
        return output if self.value is None else self.value.restore(output)

    def update_obs_stats(self, space: Space, obs: PyTree, valid: Array) -> "Statistics":
        """Counts the valid rows of `obs`, which is `[T or more, N, ...]`."""
        if self.obs is None:
            return self
        parts = spaces.leaves(space).values(), self._by_part(), spaces.values(space, obs)
        seen = list(map(functools.partial(_see, valid), *parts))
        return self._replace(obs=seen[0] if isinstance(space, Leaf) else seen)

    def update_reward_stats(
        self, steps: TimeStep, gamma: Scalar, running: Array
    ) -> tuple["Statistics", Array]:
        """Counts a rollout's returns so far. `running`, `[N]`, carries them between rollouts."""
        moves = transitions(steps.per_agent, gamma)
        new = self._replace(offset=self.offset and self.offset.update(steps, moves, gamma))
        if self.returns is None:
            return new, running
        so_far, restarts = (
            self.returns,
            steps.first[0, :, None] if steps.players else steps.first[0],
        )
        if self.offset and new.offset:  # returns under another offset no longer count
            moved = new.offset.per_step != self.offset.per_step
            so_far, restarts = so_far._replace(count=so_far.count * ~moved), restarts | moved
        running, returns = past_returns(new._centered(moves), jnp.where(restarts, 0.0, running))
        return new._replace(
            returns=moments.merge(so_far, moments.of(returns, moves.valid))
        ), running

    def update_value_stats(self, targets: Array, valid: Array) -> "Statistics":
        if self.value is None:
            return self
        return self._replace(value=moments.merge(self.value, moments.of(targets, valid)))

    def _by_part(self) -> list[Moments | None]:
        return self.obs if isinstance(self.obs, list) else [self.obs]


def _see(valid: Array, leaf: Leaf, so_far: Moments | None, obs: Array) -> Moments | None:
    def add(total: Moments, t: Array | slice) -> tuple[Moments, None]:
        return moments.merge(total, moments.of(as_floats(leaf, obs[t]), valid[t])), None

    if so_far is None:
        return None
    if spaces.images(leaf):  # a rollout of images is a gigabyte in floats
        return jax.lax.scan(add, so_far, jnp.arange(len(valid)))[0]
    return add(so_far, slice(len(valid)))[0]


class Normalizer(Settings):
    """Which quantities are normalised."""

    title = "Normalisation"
    normalize_obs: bool = declarations.normalize_obs()
    normalize_reward: bool = setting(
        False, "divide rewards by the deviation of returns", shapes_policy=True
    )
    center_rewards: bool = setting(
        False,
        "subtract an offset that would drown the differences between rewards",
        shapes_policy=True,
    )

    def init(self, spec: EnvSpec, stays_raw: Callable[[str], bool], values: bool) -> Statistics:
        """`stays_raw` takes the path of a part of the observation. `values` normalises those."""
        parts = [
            moments.init(float_shape(leaf)) if spec.seen_by(path) and not stays_raw(path) else None
            for path, leaf in spaces.leaves(spec.observation).items()
        ]
        obs = parts[0] if isinstance(spec.observation, Leaf) else parts
        return Statistics(
            obs=obs if self.normalize_obs else None,
            returns=moments.init() if self.normalize_reward else None,
            value=moments.init() if values else None,
            offset=RewardOffset.none() if self.center_rewards else None,
        )
