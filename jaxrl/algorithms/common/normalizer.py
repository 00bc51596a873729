"""Running statistics that keep observations, rewards and values near unit scale."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import declarations, scaling_v1
from jaxrl.algorithms.common.largest_return import LargestReturn
from jaxrl.algorithms.common.reward_offset import RewardOffset
from jaxrl.algorithms.common.running import ENOUGH_SAMPLES, Running, is_constant
from jaxrl.config.fields import setting
from jaxrl.config.settings import Settings
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree, Scalar
from jaxrl.networks.inputs import Inputs, as_floats, as_inputs, float_shape
from jaxrl.networks.network_settings import SCALAR_VALUES
from jaxrl.ops import moments
from jaxrl.ops.moments import Moments
from jaxrl.ops.returns import Transitions, past_returns, transitions
from jaxrl.runtime import xla
from jaxrl.spaces import Leaf, Space
from jaxrl.spaces.env_spec import EnvSpec

_LINEAR_RANGE = 10.0  # Beyond so many deviations, an input grows only with the logarithm.
_OUTLIER = 20.0  # A value beyond so many deviations counts in the statistics as if it lay there.
_FARTHEST = 1e30  # This keeps the input finite for an infinite observation.
_CONSTANT_SCALE = 1e3  # An entry that has never varied is divided by so many times its size.


class Statistics(NamedTuple):
    """The running statistics of a `Normalizer`. Each is None if its normalisation is off.

    They are part of an algorithm's state. The `update_*` methods return new statistics.

    Attributes:
        obs: The `Running` moments of an observation that is one array. For any other observation,
            it is a list with those of each part, or None for a part that is not normalised.
        returns: The moments of the discounted returns, by whose spread rewards are divided.
        value: The moments of the critic's targets.
        offset: The constant that `center_rewards` subtracts from the rewards.
        largest: With `value_bins`, what scales the rewards, in place of `returns` and `value`.
    """

    obs: PyTree
    returns: Running | None
    value: Running | None
    offset: RewardOffset | scaling_v1.FixedOffset | None = None
    largest: LargestReturn | None = None

    def inputs(self, spec: EnvSpec, obs: PyTree) -> Inputs:
        """Converts observations to the network's inputs.

        Args:
            spec: The env's spaces.
            obs: A batch of unnormalised observations, `[B, ...]`.

        Returns:
            The observations as floats. Normalised parts are standardised, with a soft limit.
        """
        x = as_inputs(spec, obs)
        leaves = spaces.leaves(spec.observation).items()
        for (path, leaf), stats in zip(leaves, self.by_part(), strict=False):
            if stats is not None and spec.scaling_version == 1:
                x.parts[path] = scaling_v1.standardized(leaf, stats.moments, x.parts[path])
            elif stats is not None:
                x.parts[path] = standardized(leaf, stats, x.parts[path])
        return x

    def scaled(self, batch: Transitions) -> Transitions:
        """Centres and scales rewards, to give those that the critic learns from.

        Args:
            batch: Transitions of any shape, with the env's rewards.

        Returns:
            The same transitions, with only `reward` changed.
        """
        batch = self._centered(batch)
        return batch._replace(reward=batch.reward / self._reward_scale())

    def unscaled(self, value: Array, spec: EnvSpec, obs: PyTree) -> Array:
        """Converts a value from the units of `scaled` rewards to those of the env's rewards.

        Args:
            value: The value of one env's observation, with an axis for any players.
            spec: The env's spaces.
            obs: That observation.

        Returns:
            An array of the same shape.
        """
        value = value * self._reward_scale()
        return value + self.offset.per_value(spec, obs) if self.offset else value

    def inherited(self, weight: float) -> "Statistics":
        """Returns the statistics with which another run starts from this policy.

        Args:
            weight: As how many of that run's samples they count at most.
        """

        def is_whole(x: PyTree) -> bool:
            return isinstance(x, Running)

        offset = self.offset and self.offset.inherited()
        others = self._replace(offset=None, largest=None)
        others = jax.tree.map(lambda x: x.inherited(weight), others, is_leaf=is_whole)
        return others._replace(offset=offset, largest=jax.tree.map(jnp.zeros_like, self.largest))

    def _centered(self, batch: Transitions) -> Transitions:
        if not self.offset:
            return batch
        return batch._replace(reward=batch.reward - batch.valid * self.offset.per_step)

    def _reward_scale(self) -> Array | float:
        if self.largest:
            return self.largest.reward_scale
        if self.returns is None:
            return 1.0
        # Returns that barely vary would otherwise be scaled up without limit.
        scale = jnp.hypot(self.returns.std, 0.1 * self.returns.mean)
        if not isinstance(self.offset, RewardOffset):
            return scale
        # Just after the returns have restarted, they may lack a rare reward that is still replayed.
        return jnp.maximum(scale, jnp.sqrt(self.offset.rewards.var))

    def to_output(self, value: Array) -> Array:
        """Standardises values, to give the critic's targets. It undoes `from_output`.

        Args:
            value: Values of any shape, in the units of `scaled` rewards.

        Returns:
            The critic's outputs that stand for those values, in the same shape.
        """
        return value if self.value is None else self.value.moments.standardize(value)

    def from_output(self, output: Array) -> Array:
        """Converts the critic's standardised outputs to values.

        Args:
            output: The critic's outputs, of any shape.

        Returns:
            Values of the same shape, in the units of `scaled` rewards.
        """
        return output if self.value is None else self.value.moments.restore(output)

    def update_obs_stats(self, space: Space, obs: PyTree, valid: Array) -> "Statistics":
        """Adds a rollout's observations to the statistics.

        Args:
            space: The observation space.
            obs: The observations, `[T or more, N, ...]`. Only the first T timesteps count.
            valid: Which observations count, `[T, N]`.

        Returns:
            The new statistics.
        """
        if self.obs is None:
            return self
        parts = spaces.leaves(space).values(), self.by_part(), spaces.values(space, obs)
        stats = list(map(functools.partial(_update_part_stats, valid), *parts))
        return self._replace(obs=stats[0] if isinstance(space, Leaf) else stats)

    def update_reward_stats(
        self, spec: EnvSpec, steps: TimeStep, gamma: Scalar, running: Array, memory: int = 0
    ) -> tuple["Statistics", Array]:
        """Adds a rollout's rewards, and its discounted returns so far, to the statistics.

        Args:
            spec: The env's spaces.
            steps: The rollout's timesteps, `[T + 1, N]`.
            gamma: The discount factor.
            running: Each env's discounted return so far, `[N]`, or `[N, players]` for a team. Start
                with zeros, and then pass what the previous call returned.
            memory: For how many steps the algorithm replays a reward.

        Returns:
            The new statistics, and `running` for the next call.
        """
        batch = transitions(steps.per_agent, gamma)
        new, is_outdated = self, jnp.array(False)
        if self.offset:
            offset, is_outdated = self.offset.update(spec, steps, batch, gamma, memory)
            new = self._replace(offset=offset)
        if self.value and isinstance(self.offset, RewardOffset):
            new = new._replace(value=self.value.restarted(is_outdated))
        if self.largest:
            largest, running = self.largest.add(new._centered(batch), running, is_outdated)
            return new._replace(largest=largest), running
        if self.returns is None:
            return new, running
        restarts = is_outdated | (steps.first[0, :, None] if steps.players else steps.first[0])
        running, returns = past_returns(new._centered(batch), jnp.where(restarts, 0.0, running))
        merged = self.returns.restarted(is_outdated).add(returns, batch.valid)
        return new._replace(returns=merged), running

    def unless_outdated(self, values: Array, old: "Statistics") -> Array:
        """Returns the critic's values, or zeros if the rewards have just changed beyond them.

        Bootstrapping from such values would take most of a run to forget them.

        Args:
            values: Values of any shape, which the critic has given under the `old` statistics.
            old: The statistics before `update_reward_stats` returned these.

        Returns:
            An array of the same shape.
        """
        if not (self.value and old.value and isinstance(self.offset, RewardOffset)):
            return values
        return jnp.where(self.value.count < old.value.count, 0.0, values)

    def update_value_stats(self, targets: Array, valid: Array) -> "Statistics":
        """Adds the critic's targets to the statistics.

        Args:
            targets: The targets, such as `[T, N]`, in the units of `scaled` rewards.
            valid: Which targets count, in the same shape.

        Returns:
            The new statistics.
        """
        if self.value is None:
            return self
        return self._replace(value=self.value.add(targets, valid))

    def by_part(self) -> list[Running | None]:
        """Returns the moments of each part of the observation, or None where it has none."""
        return self.obs if isinstance(self.obs, list) else [self.obs]


def standardized(leaf: Leaf, seen: Running, x: Array) -> Array:
    """Standardises observations, and compresses far values so that they still differ."""
    z = (x - jnp.broadcast_to(seen.mean, x.shape)) * jnp.broadcast_to(1 / _scale(seen), x.shape)
    if spaces.images(leaf):  # Pixels are bounded, and a fourth root is much faster than a log.
        limit = jnp.sqrt(jnp.sqrt(jnp.maximum(jnp.abs(z), _LINEAR_RANGE) * _LINEAR_RANGE**3))
    else:
        limit = _LINEAR_RANGE + jnp.log(jnp.clip(jnp.abs(z) - (_LINEAR_RANGE - 1), 1, _FARTHEST))
    return jnp.clip(z, -limit, limit)


def _scale(seen: Running) -> Array:
    """Returns what each entry is divided by, which for most is their standard deviation.

    An entry that rarely leaves its usual value has a tiny standard deviation. However rare its
    other values are, its variance over its mean absolute deviation is half their size. A quarter of
    that as its scale puts them at 8, which is inside the linear range.

    An entry that has never varied has untrained weights, so it is given next to no effect.
    """
    scale = jnp.sqrt(seen.var)
    if seen.deviation is not None:
        scale = jnp.maximum(scale, seen.var / (4 * seen.deviation))
    of_constant = _CONSTANT_SCALE * jnp.maximum(jnp.abs(seen.mean), 1)
    return jnp.where(is_constant(seen.moments), of_constant, scale)


def _without_outliers(own: Running, x: Array) -> Array:
    """One wild value would otherwise shrink all others, and undo what the policy has learnt."""
    reach = jnp.where(own.count >= ENOUGH_SAMPLES, _OUTLIER * _scale(own), jnp.inf)
    return jnp.clip(x, *(jnp.broadcast_to(own.mean + y, x.shape) for y in (-reach, reach)))


def _update_part_stats(
    valid: Array, leaf: Leaf, so_far: Running | None, obs: Array
) -> Running | None:
    if so_far is None:
        return None
    if not spaces.images(leaf):
        x = as_floats(leaf, obs[: len(valid)])
        return so_far.add(_without_outliers(so_far.own, x) if so_far.own else x, valid)
    # Without the barrier, a GPU would give the whole rollout the layout that suits the network.
    pixels = jax.lax.optimization_barrier(obs.reshape(*obs.shape[: valid.ndim], -1))
    # A rollout can be a gigabyte in floats. An accelerator sums the pixels as it converts them, but
    # a CPU would store them first, so it takes one timestep at a time.
    at_once = 1 if xla.platform() == "cpu" else len(valid)

    def add(total: Moments, t: Array) -> tuple[Moments, None]:
        x, counted = (jax.lax.dynamic_slice_in_dim(y, t, at_once) for y in (pixels, valid))
        new = moments.of(as_floats(leaf, x), counted)
        return moments.merge(total, jax.tree.map(lambda x, y: x.reshape(y.shape), new, total)), None

    return Running(*jax.lax.scan(add, so_far.moments, jnp.arange(0, len(valid), at_once))[0])


class Normalizer(Settings):
    """The settings that choose which quantities are normalised.

    `init` makes the `Statistics`, whose methods do the normalising.

    Attributes:
        normalize_obs: Whether observations are standardised by their running moments.
        normalize_reward: Whether rewards are divided by the standard deviation of the returns.
        center_rewards: Whether a large constant is subtracted from the rewards.
    """

    title = "Normalisation"
    normalize_obs: bool = declarations.normalize_obs()
    normalize_reward: bool = setting(
        False,
        "divide rewards by the standard deviation of the discounted returns",
        shapes_policy=True,
        condition=SCALAR_VALUES,
    )
    center_rewards: bool = setting(
        False,
        "subtract from the rewards a large constant that would drown their differences",
        shapes_policy=True,
    )

    def init(self, spec: EnvSpec, stays_raw: Callable[[str], bool], values: bool) -> Statistics:
        """Returns statistics that have seen no data yet.

        Args:
            spec: The env's spaces.
            stays_raw: Takes the path of a part of the observation, and returns whether that part is
                left unnormalised.
            values: Whether the critic's targets are normalised.

        Returns:
            The `Statistics`, with None for each quantity that is not normalised.
        """
        is_latest = spec.scaling_version > 1
        parts = [
            Running.empty(float_shape(leaf), is_latest and not spaces.images(leaf))
            if spec.seen_by(path) and not stays_raw(path)
            else None
            for path, leaf in spaces.leaves(spec.observation).items()
        ]
        obs = parts[0] if isinstance(spec.observation, Leaf) else parts
        offset = RewardOffset.none(spec) if is_latest else scaling_v1.FixedOffset.none()
        return Statistics(
            obs=obs if self.normalize_obs else None,
            returns=Running.empty((), is_latest) if self.normalize_reward else None,
            value=Running.empty((), is_latest) if values else None,
            offset=offset if self.center_rewards else None,
        )
