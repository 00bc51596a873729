"""Statistics of finished episodes, which are kept on the device."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.timestep import TimeStep

RECENT_EPISODES = 100


class EpisodeStats(NamedTuple):
    """Sums over finished episodes, in float32. A checkpoint stores these fields by name."""

    episodes: Array  # The number of episodes.
    episode_return: Array
    length: Array
    info: Array | None = None  # [info keys]
    info_episodes: Array | None = None  # [info keys]: how many episodes reported each key


def sum_episodes(steps: TimeStep) -> EpisodeStats:
    """Sums the episodes that end in a rollout's timesteps, `[T + 1, N]`.

    The first timestep is skipped, since it was counted as the last of the previous rollout.
    """
    ended = steps.episode_last[1:]

    def total(x: Any) -> Array:
        return jnp.where(ended, x, 0).sum(dtype=jnp.float32)

    stats = EpisodeStats(total(1), total(steps.episode_return[1:]), total(steps.length[1:]))
    if steps.info is None:
        return stats
    reported = ended[..., None] & ~jnp.isnan(steps.info[1:])
    return stats._replace(
        info=jnp.where(reported, steps.info[1:], 0).sum((0, 1)),
        info_episodes=reported.sum((0, 1), dtype=jnp.float32),
    )


def mean_of_known(values: Any, axis: int = 0) -> Any:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)


def empty_recent() -> Array:
    """Returns an empty history of recent episodes, `[100, 2]`.

    Each entry holds the number of episodes that ended in one rollout and the sum of their returns.
    The newest comes first, and a rollout in which none ended gets no entry.
    """
    return jnp.zeros((RECENT_EPISODES, 2), jnp.float32)


def add_recent(recent: Array, new: EpisodeStats) -> Array:
    """Returns the history of recent episodes with one more rollout's episodes in it."""
    pushed = jnp.concatenate([jnp.stack([new.episodes, new.episode_return])[None], recent[:-1]])
    return jnp.where(new.episodes > 0, pushed, recent)


def recent_mean(recent: Any) -> Any:
    """Returns the mean return of the latest 100 or more episodes, or of all if there are fewer.

    Args:
        recent: A history, `[..., 100, 2]`, in NumPy or JAX.

    Returns:
        The means, `[...]`, with NaN where no episode has ended.
    """
    counts = recent[..., 0]
    newer_episodes = counts.cumsum(-1) - counts
    total = (recent * (newer_episodes < RECENT_EPISODES)[..., None]).sum(-2)
    with np.errstate(invalid="ignore"):
        return total[..., 1] / total[..., 0]
