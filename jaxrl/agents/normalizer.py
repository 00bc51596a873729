"""Running statistics that keep observations, rewards and values near unit scale."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.agents import declarations
from jaxrl.networks.inputs import Inputs, as_floats, as_inputs, float_shape
from jaxrl.ops import moments
from jaxrl.ops.moments import Moments
from jaxrl.ops.returns import Transitions, past_returns
from jaxrl.settings import setting
from jaxrl.spaces import Leaf, Space
from jaxrl.spec import EnvSpec
from jaxrl.types import PyTree

OBS_LIMIT = 5.0  # in deviations


class Statistics(NamedTuple):
    """Each is None where its normalisation is off."""

    obs: PyTree  # `Moments` of a lone array, or else a list with those or None for each part
    returns: Moments | None
    value: Moments | None

    def inputs(self, spec: EnvSpec, obs: PyTree) -> Inputs:
        """What the network sees of a batch of raw observations."""
        x = as_inputs(spec, obs)
        for path, seen in zip(spaces.leaves(spec.observation), self._by_part(), strict=False):
            if seen is not None:
                x.parts[path] = jnp.clip(seen.standardize(x.parts[path]), -OBS_LIMIT, OBS_LIMIT)
        return x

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

    def see_observations(self, space: Space, obs: PyTree, valid: Array) -> "Statistics":
        """Counts the valid rows of `obs`, which is `[T or more, N, ...]`."""
        if self.obs is None:
            return self
        parts = spaces.leaves(space).values(), self._by_part(), spaces.values(space, obs)
        seen = list(map(functools.partial(_see, valid), *parts))
        return self._replace(obs=seen[0] if isinstance(space, Leaf) else seen)

    def see_rewards(
        self, moves: Transitions, running: Array, first: Array
    ) -> tuple["Statistics", Array]:
        """Counts the returns so far. `running`, `[N]`, carries them between rollouts.

        `first` says which envs begin this rollout with a new episode.
        """
        if self.returns is None:
            return self, running
        running, returns = past_returns(moves, jnp.where(first, 0.0, running))
        seen = moments.of(returns, moves.valid)
        return self._replace(returns=moments.merge(self.returns, seen)), running

    def see_targets(self, targets: Array, valid: Array) -> "Statistics":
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


@dataclass(frozen=True)
class Normalizer:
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
        )
