"""What follows every rollout, wherever it came from: the update, statistics and a check for NaN."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config import schedules
from jaxrl.core import combinations, contract
from jaxrl.core.algorithm import Algorithm, with_actors_carry
from jaxrl.core.context import at_iteration
from jaxrl.core.keys import Purpose, derive
from jaxrl.core.timestep import Rollout, valid_steps
from jaxrl.core.types import Mean, Metrics, PyTree
from jaxrl.engine import divergence, env_params, reward_transforms
from jaxrl.engine.env_params import EnvParamState
from jaxrl.errors import UsageError
from jaxrl.networks import kernels
from jaxrl.rollout import episode_stats
from jaxrl.runtime import xla

_OWN_COLUMNS = {"step", "member", "seconds", "steps_per_second"}
_OWN_COLUMNS |= {"episodes", "episode_return", "episode_length"}


class MetricSums(NamedTuple):
    """The sums since the last row of the logs."""

    iterations: Array
    episodes: episode_stats.EpisodeStats
    metrics: Metrics


class TrainStats(NamedTuple):
    """The few numbers that the host reads after a chunk of iterations.

    Attributes:
        iteration: How many iterations are done. It stops when the member does.
        transitions: The transitions so far, modulo 2^32. The host adds up the differences.
        recent: The returns of the latest episodes.
        sums: The sums for the next row of the logs.
        status: Two numbers, which are -1 while the member trains. Afterwards they are a
            `divergence.Cause` and its detail.
    """

    iteration: Array
    transitions: Array
    recent: Array
    sums: MetricSums
    status: Array


class LearningState(NamedTuple):
    """The state of the algorithm, and of each of the user's reward transforms."""

    algorithm: PyTree
    reward_transforms: PyTree


class TrainState(NamedTuple):
    """All that a checkpoint holds of one member.

    Attributes:
        algorithm: The algorithm's own state.
        reward_transforms: The states of the user's reward transforms.
        params: The latest finite result of `Algorithm.policy_params`, which acts.
        collector: The state of device envs and the carries. Host envs leave only the carries.
        stats: What the host reads.
        env_params: The env's parameters and the curricula, if the run has any as data.
    """

    algorithm: PyTree
    reward_transforms: PyTree
    params: PyTree
    collector: PyTree
    stats: TrainStats
    env_params: EnvParamState | None = None


def init(algorithm: Algorithm, key: Array) -> LearningState:
    """Initialises the algorithm and its reward transforms from a member's root key."""
    learner = combinations.as_learner(algorithm)
    state = contract.arrays(algorithm, "init", learner.init(derive(key, Purpose.INIT)))
    return LearningState(state, reward_transforms.init(algorithm, key))


def begin(
    algorithm: Algorithm,
    key: Array,
    collector: PyTree,
    rollout: Rollout,
    env_state: EnvParamState | None = None,
) -> TrainState:
    """Returns the state before the first iteration. Only the shapes of `rollout` count."""
    zero = jnp.zeros((), jnp.int32)
    state = init(algorithm, key)
    _, metrics, _ = jax.eval_shape(_run_update, algorithm, state, key, rollout, zero, False)
    env_metrics = env_params.metric_shapes(algorithm, key, env_state, rollout)
    metrics = contract.merged_metrics(algorithm, env_metrics, metrics)
    sums = MetricSums(zero, jax.eval_shape(episode_stats.sum_episodes, rollout.steps), metrics)
    sums = jax.tree.map(jnp.zeros_like, sums)
    status = jnp.full(2, -1, jnp.int32)
    stats = TrainStats(zero, zero.astype(jnp.uint32), episode_stats.empty_recent(), sums, status)
    params = acting_params(algorithm, state.algorithm, zero)
    return TrainState(state.algorithm, state.reward_transforms, params, collector, stats, env_state)


def train_step(
    algorithm: Algorithm,
    key: Array,
    old: TrainState,
    rollout: Rollout,
    iteration: Array,
    env_metrics: Metrics | None = None,
) -> TrainState:
    """Learns from a rollout. A member that has diverged keeps its `params` and `stats`."""
    learn_key = derive(key, Purpose.LEARN, iteration)
    before = LearningState(old.algorithm, old.reward_transforms)
    is_alive = old.stats.status[0] < 0
    state, metrics, losses = _run_update(algorithm, before, learn_key, rollout, iteration, is_alive)
    params = acting_params(algorithm, state.algorithm, iteration + 1)

    episodes = episode_stats.sum_episodes(rollout.steps)
    added = MetricSums(jnp.ones((), jnp.int32), episodes, metrics | (env_metrics or {}))
    stats = old.stats._replace(
        iteration=iteration + 1,
        transitions=old.stats.transitions + valid_steps(rollout.steps).sum(dtype=jnp.uint32),
        recent=episode_stats.add_recent(old.stats.recent, episodes),
        sums=jax.tree.map(jnp.add, old.stats.sums, added),
    )
    checked = dict.fromkeys(added.metrics) | metrics  # A status counts the env's metrics too.
    suspects = divergence.suspects(params, state.algorithm, checked, losses)
    found = divergence.find(rollout, state.algorithm, suspects)
    status = jnp.where(is_alive, found, stats.status)
    params, stats = xla.either(status[0] < 0, (params, stats), (old.params, old.stats))
    stats = stats._replace(status=status)
    return old._replace(**state._asdict(), params=params, stats=stats)


def learn(
    algorithm: Algorithm, state: LearningState, key: Array, rollout: Rollout, iteration: Array
) -> tuple[LearningState, Metrics]:
    """Transforms the rewards and updates the algorithm, with this iteration's settings."""
    return _update(algorithm, state, key, rollout, iteration)[:2]


def _update(
    algorithm: Algorithm, state: LearningState, key: Array, rollout: Rollout, iteration: Array
) -> tuple[LearningState, Metrics, Metrics]:
    """Does what `learn` does, and also returns the losses, which serve to explain a divergence."""
    steps = algorithm.context.num_envs * algorithm.rollout_length
    algorithm = at_iteration(_scheduled(algorithm, iteration), iteration, steps)
    with (
        jax.named_scope("learn"),
        kernels.for_gradients(algorithm.context.platform),
        contract.explaining_tracers(),
    ):
        transforms, rollout, own_metrics = reward_transforms.apply(
            algorithm, state.reward_transforms, key, rollout
        )
        learner = combinations.as_learner(algorithm)
        rollout = combinations.numbered(rollout, learner.context.spec.action)
        rollout = with_actors_carry(algorithm, rollout)
        with contract.expecting_calls(algorithm, algorithm.context.loss_terms):
            result = learner.update(state.algorithm, key, rollout)
    new, metrics = contract.unpack(algorithm, "update", result, "state", "metrics")
    new = contract.same_state(algorithm, "update", state.algorithm, new)
    metrics = contract.scalars(algorithm, "update", metrics)
    for transform, own in own_metrics:
        metrics = contract.merged_metrics(transform, metrics, own)
    for name in sorted(metrics.keys() & _OWN_COLUMNS):
        raise UsageError(f"the metric {name} is one of jaxrl's own columns. Rename it.")
    losses = {name: metrics.pop(name) for name in list(metrics) if contract.LOSS_PREFIX in name}
    return LearningState(new, transforms), metrics, losses


_jitted_update = jax.jit(_update)  # With this, `begin` and `train_step` share one trace.


def _run_update(
    algorithm: Algorithm,
    state: LearningState,
    key: Array,
    rollout: Rollout,
    iteration: Array,
    is_alive: Any,
) -> tuple[LearningState, Metrics, Metrics]:
    """Calls `_update` in the way that the run is debugged, if it is."""

    def watch(result: tuple[LearningState, Metrics, Metrics]) -> list[tuple[str, Array]]:
        new, metrics, losses = result
        params = acting_params(algorithm, new.algorithm, iteration + 1)
        suspects = divergence.suspects(params, new.algorithm, metrics, losses) if is_alive else []
        return [(divergence.name(x.cause, x.detail, params, metrics), x.array) for x in suspects]

    arguments = (algorithm, state, key, rollout, iteration)
    return algorithm.context.debugging.run("update", _jitted_update, arguments, watch)


def describe_divergence(
    algorithm: Algorithm, stats: TrainStats, member: int | np.integer
) -> str | None:
    """Returns why a member has diverged, if it has, given the statistics of all members."""
    return divergence.describe(stats.status[member], algorithm, stats.sums.metrics)


def acting_params(algorithm: Algorithm, state: PyTree, iteration: Array) -> PyTree:
    """Returns the parameters that collect an iteration's rollout, given the algorithm's state."""
    return _scheduled(algorithm, iteration).policy_params(state)


def means(sums: MetricSums, info_names: Sequence[str]) -> dict[str, Any]:
    """Turns sums, in NumPy or JAX, into the columns of the logs. A mean of nothing is NaN."""
    sums = jax.tree.map(lambda x: x.astype(np.float32), sums)
    stats: Any = sums.episodes
    with np.errstate(invalid="ignore"):
        columns = {
            "episode_return": stats.episode_return / stats.episodes,
            "episode_length": stats.length / stats.episodes,
            "episodes": stats.episodes,
        }
        for name, x in sums.metrics.items():
            total, count = x if isinstance(x, Mean) else (x, sums.iterations)
            columns[name] = total / count
        if stats.info is not None:
            columns.update(zip(info_names, (stats.info / stats.info_episodes).T, strict=True))
    return columns


def _scheduled(algorithm: Algorithm, iteration: Array) -> Algorithm:
    steps = algorithm.context.num_envs * algorithm.rollout_length
    return schedules.applied(algorithm, iteration, algorithm.context.iterations, steps)
