"""How much a replay buffer holds, when learning from it starts, and whether it is saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.config.fields import Condition, setting
from jaxrl.config.settings import Settings
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.replay.circular import BufferState, CircularBuffer
from jaxrl.replay.replay_state import ReplayState

MAX_STEPS = 2**30  # so that slots and counts of steps fit in int32
_REPLAYS = Condition(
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
    buffer: BufferState
    priority_state: PyTree  # any priorities
    pending_steps: (
        Array  # steps that no gradient step has answered yet; below 0 until learning starts
    )


class Storage(Settings):
    """The settings that every replay buffer has."""

    title = "Replay buffer"
    buffer_size: int = setting(
        100_000,
        "steps that it holds, of all envs",
        ge=1,
        le=MAX_STEPS,
        needs=_REPLAYS,
        affects_memory=True,
    )
    learning_starts: int = setting(
        1000,
        "steps that it takes in before the first replay",
        ge=0,
        le=MAX_STEPS,
        needs=_REPLAYS,
        caveat=_too_late,
    )
    save_replay: bool = setting(
        True, "keep it in checkpoints, without which a resume refills it", needs=_REPLAYS
    )

    def buffer(self, context: AlgorithmContext) -> CircularBuffer:
        return CircularBuffer(
            context.spec, context.num_envs, -(-self.buffer_size // context.num_envs), context.frames
        )

    def check(self, context: AlgorithmContext, rollout_length: int) -> None:
        if self.buffer(context).length <= rollout_length:
            raise UsageError(
                f"buffer_size = {self.buffer_size} must be above one rollout, num_envs * "
                f"rollout_length = {context.num_envs} * {rollout_length}. Raise it."
            )

    def init(
        self, context: AlgorithmContext, extras: PyTree = (), priority_state: PyTree = None
    ) -> ReplayState:
        pending_steps = jnp.array(-self.learning_starts, jnp.int32)
        return ReplayState(
            Contents(self.buffer(context).init(extras), priority_state, pending_steps),
            self.save_replay,
        )
