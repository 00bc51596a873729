"""Tallies of finished games, kept on the device."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.timestep import TimeStep

RECENT_GAMES = 100


class EpisodeStats(NamedTuple):
    """Sums over finished games."""

    episodes: Array
    episode_return: Array
    length: Array
    info: Array | None = None
    info_episodes: Array | None = None  # for each key, the games whose info had it


def tally(steps: TimeStep) -> EpisodeStats:
    """The games that end in a rollout. Its first row was counted as the previous one's last."""
    ended = steps.episode_last[1:]
    sums = (jnp.where(ended, x, 0) for x in (1, steps.episode_return[1:], steps.length[1:]))
    games, episode_return, length = (x.sum(dtype=jnp.float32) for x in sums)
    if steps.info is None:
        return EpisodeStats(games, episode_return, length)
    known = ended[..., None] & ~jnp.isnan(steps.info[1:])
    info = jnp.where(known, steps.info[1:], 0).sum((0, 1))
    return EpisodeStats(games, episode_return, length, info, known.sum((0, 1), dtype=jnp.float32))


def mean_of_known(values: Any, axis: int = 0) -> Any:
    """The mean without the NaNs, which stand for missing values. It is NaN if all are missing."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)


def no_recent() -> Array:
    """Games and total score of the latest rollouts in which a game ended, newest first."""
    return jnp.zeros((RECENT_GAMES, 2), jnp.float32)


def remember(recent: Array, new: EpisodeStats) -> Array:
    pushed = jnp.concatenate([jnp.stack([new.episodes, new.episode_return])[None], recent[:-1]])
    return jnp.where(new.episodes > 0, pushed, recent)


def recent_mean(recent: Any) -> Any:
    """The mean score of the latest 100 or more games (all, if fewer), in NumPy or JAX.

    It is NaN if no game has ended. Leading axes are batch axes.
    """
    newer_games = recent[..., 0].cumsum(-1) - recent[..., 0]
    total = (recent * (newer_games < RECENT_GAMES)[..., None]).sum(-2)
    with np.errstate(invalid="ignore"):
        return total[..., 1] / total[..., 0]
