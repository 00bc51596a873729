"""How much a replay buffer holds, when learning from it starts, and whether it is saved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.errors import UsageError
from jaxrl.replay.experience import Experience
from jaxrl.replay.ring import Ring, Stored
from jaxrl.settings import Needs, setting
from jaxrl.types import Job, PyTree

MOST_STEPS = 2**30  # so that slots and counts of steps fit in int32
_REPLAYS = Needs(
    "replay_ratio above 0, if the algorithm is ACER", lambda s: s.get("replay_ratio") != 0
)


def _too_late(s: Mapping[str, Any]) -> str | None:
    if s["learning_starts"] < s["steps"]:
        return None
    return (
        f"learning_starts = {s['learning_starts']:,} is not below the budget of {s['steps']:,} "
        "steps, so nothing will be replayed."
    )


class Contents(NamedTuple):
    stored: Stored
    ranked: PyTree  # any priorities
    owed: Array  # steps that no gradient step has answered yet; below 0 until learning starts


@dataclass(frozen=True)
class Storage:
    """The settings that every replay buffer has."""

    title = "Replay buffer"
    buffer_size: int = setting(
        100_000, "steps that it holds, of all envs", least=1, most=MOST_STEPS, needs=_REPLAYS
    )
    learning_starts: int = setting(
        1000,
        "steps that it takes in before the first replay",
        least=0,
        most=MOST_STEPS,
        needs=_REPLAYS,
        caveat=_too_late,
    )
    save_replay: bool = setting(
        True, "keep it in checkpoints, without which a resume refills it", needs=_REPLAYS
    )

    def ring(self, job: Job) -> Ring:
        return Ring(job.spec, job.num_envs, -(-self.buffer_size // job.num_envs), job.frames)

    def check(self, job: Job, rollout_length: int) -> None:
        if self.ring(job).length <= rollout_length:
            raise UsageError(
                f"buffer_size = {self.buffer_size} must be above one rollout, num_envs * "
                f"rollout_length = {job.num_envs} * {rollout_length}. Raise it."
            )

    def init(self, job: Job, extras: PyTree = (), ranked: PyTree = None) -> Experience:
        owed = jnp.array(-self.learning_starts, jnp.int32)
        return Experience(Contents(self.ring(job).init(extras), ranked, owed), self.save_replay)
