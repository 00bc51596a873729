"""What follows every rollout, wherever it came from: learning, tallies and a check for NaN."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config import schedules
from jaxrl.core.context import Agent
from jaxrl.core.convention import valid_steps
from jaxrl.core.keys import Purpose, derive
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.replay import replay_state
from jaxrl.rollout import episode_stats

_CAUSES = (
    "env {env} gave a NaN or infinite reward",
    "env {env} gave a NaN or infinite observation",
    "the loss or the parameters became NaN or infinite. Try a lower lr, or normalize_obs and "
    "normalize_reward",
)
HALTED = len(_CAUSES)  # in place of a cause: the member has reached its goal, and stands still too


class MetricSums(NamedTuple):
    """Sums since the last row of metrics."""

    iterations: Array
    episodes: episode_stats.EpisodeStats
    metrics: Metrics


class TrainStats(NamedTuple):
    """The few numbers that the host reads after a chunk of iterations."""

    iteration: Array  # how many are done; it stands still from a fault on
    transitions: Array  # modulo 2^32: the host adds up the differences
    recent: Array
    sums: MetricSums
    status: Array  # an index into _CAUSES or HALTED, and the env at fault, or -1 and -1


class TrainState(NamedTuple):
    """All that a checkpoint holds."""

    algorithm: PyTree
    params: PyTree  # the latest finite result of `agent.acting`
    collector: PyTree  # on the host only the carries, since its envs cannot be saved
    stats: TrainStats


def begin(algorithm: Agent, key: Array, collector: PyTree, rollout: Rollout) -> TrainState:
    """The state before the first iteration. Of `rollout`, only the shapes count."""
    zero = jnp.zeros((), jnp.int32)
    state = algorithm.init(derive(key, Purpose.INIT))
    metrics = jax.eval_shape(update, algorithm, state, key, rollout, zero)[1]
    sums = MetricSums(zero, jax.eval_shape(episode_stats.sum_episodes, rollout.steps), metrics)
    sums = jax.tree.map(jnp.zeros_like, sums)
    status = jnp.full(2, -1, jnp.int32)
    stats = TrainStats(zero, zero.astype(jnp.uint32), episode_stats.empty_recent(), sums, status)
    return TrainState(state, _scheduled(algorithm, zero).policy_params(state), collector, stats)


def train_step(
    algorithm: Agent, key: Array, old: TrainState, rollout: Rollout, iteration: Array
) -> TrainState:
    """Learns from a rollout. After a fault, `params` and the report stay as they were."""
    learn_key = derive(key, Purpose.LEARN, iteration)
    state, metrics = update(algorithm, old.algorithm, learn_key, rollout, iteration)
    params = _scheduled(algorithm, iteration + 1).policy_params(state)

    games, stats = episode_stats.sum_episodes(rollout.steps), old.stats
    added = MetricSums(jnp.ones((), jnp.int32), games, metrics)
    stats = stats._replace(
        iteration=iteration + 1,
        transitions=stats.transitions + valid_steps(rollout.steps).sum(dtype=jnp.uint32),
        recent=episode_stats.add_recent(stats.recent, games),
        sums=jax.tree.map(jnp.add, stats.sums, added),
    )
    found = _find_fault(rollout, (params, metrics), replays=bool(replay_state.within(state)))
    status = jnp.where(stats.status[0] < 0, found, stats.status)
    # With `where`, XLA would compile the search for a fault once for each array.
    params, stats = jax.lax.cond(
        status[0] < 0, lambda: (params, stats), lambda: (old.params, old.stats)
    )
    return TrainState(state, params, old.collector, stats._replace(status=status))


def describe_fault(status: Any) -> str | None:
    """What one member's `TrainStats.fault`, read back to the host, says went wrong."""
    cause, env = status
    return _CAUSES[cause].format(env=env) if 0 <= cause < HALTED else None


@jax.jit  # so that `begin` and `absorb` share one trace
def update(
    algorithm: Agent, state: PyTree, key: Array, rollout: Rollout, iteration: Array
) -> tuple[PyTree, Metrics]:
    """`agent.learn`, with the values that the schedules give its settings in this iteration."""
    with jax.named_scope("learn"):
        return _scheduled(algorithm, iteration).update(state, key, rollout)


def _scheduled(algorithm: Agent, iteration: Array) -> Agent:
    batch = algorithm.context.num_envs * algorithm.rollout_length
    return schedules.applied(algorithm, iteration, algorithm.context.iterations, batch)


def _find_fault(rollout: Rollout, learnt: PyTree, replays: bool) -> Array:
    num_envs = rollout.steps.episode_return.shape[1]

    def by_env(tree: PyTree) -> Any:
        bad = [(~jnp.isfinite(x)).any((0, *range(2, x.ndim))) for x in _floats(tree)]
        return jnp.stack([jnp.zeros(num_envs, bool), *bad]).any(0)

    finite = jnp.isfinite(jnp.concatenate([x.ravel() for x in _floats(learnt)])).all()
    # A pass over the observations is slow, and a bad one that matters shows in what was learnt,
    # unless it waits in a replay buffer.
    obs = jax.lax.cond(
        finite & (not replays), lambda: by_env(()), lambda: by_env(rollout.steps.obs)
    )
    bad = jnp.stack([by_env(rollout.steps.episode_return), obs, jnp.full(num_envs, ~finite)])
    where = jnp.stack(jnp.divmod(bad.argmax(), num_envs)).astype(jnp.int32)
    return jnp.where(bad.any(), where, -1)


def _floats(tree: PyTree) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
