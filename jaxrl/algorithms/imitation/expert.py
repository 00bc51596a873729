"""What the algorithms that learn from an expert share."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config import conditions
from jaxrl.config.fields import Condition, setting
from jaxrl.core.context import Demonstrations
from jaxrl.errors import UsageError

ADD_STARTS = "Add an array episode_starts, which is true on each episode's first step"


def _checksum(given: object) -> str:
    if not isinstance(given, str):
        raise ValueError("the text that a run has stored, or none")
    return given


@dataclass(frozen=True)
class Expert:
    """Which demonstrations are read."""

    title = "Demonstrations"
    expert: str | None = setting(
        None,
        "an .npz file of jaxrl's, of OpenAI Baselines', or with obs and actions; or a local Minari "
        "dataset, by its folder or id",
        metavar="PATH|ID",
        replaces="expert_sha256",
    )
    max_trajectories: int | None = setting(None, "use only its first so many episodes", ge=1)
    expert_time_limit: int | None = setting(
        None,
        "for a file that does not say how its episodes ended: those of fewer steps terminated. "
        "Default: the longest one's steps",
        ge=1,
        needs=Condition("gail with absorbing", lambda s: s.get("absorbing", False)),
    )
    clip_expert: bool = setting(
        False,
        "clip its actions to the env's bounds, in place of refusing them",
        needs=conditions.CONTINUOUS,
    )
    expert_sha256: str | None = setting(
        None,
        "the checksum of its files. A run stores it, to notice a changed file",
        parser=_checksum,
        metavar="HEX",
    )


def require_episodes(expert: Demonstrations, what: str) -> None:
    """Refuses demonstrations that do not say where their episodes end."""
    if expert.obs is not None and expert.terminated is None:
        raise UsageError(f"{what} needs to know where the expert's episodes start. {ADD_STARTS}.")


def draw(key: Array, allowed: Array, shape: tuple[int, ...]) -> Array:
    """Indices that are uniform over those `allowed`, or the last index if there are none."""
    counts = jnp.cumsum(allowed, dtype=jnp.int32)
    ranks = jax.random.randint(key, shape, 0, counts[-1])
    return jnp.minimum(jnp.searchsorted(counts, ranks, "right"), len(allowed) - 1)
