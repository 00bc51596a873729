"""Finds the last whole iteration of a run that must stop in the middle of another."""

import time
from collections.abc import Sequence

from jaxrl.loggers.logs import Logs
from jaxrl.runtime.interrupts import Guard
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.training.checkpointing import CheckpointManager, Snapshot
from jaxrl.training.member_group import MemberGroup

_SLOW_SECONDS = 2.0  # a chunk that takes longer may not end soon enough after a signal
_COPYING_SHARE = 0.01  # of the time


class Rescue:
    """An update writes over the training state. Where that may take long, this keeps a copy.

    Most runs need none: their chunks are short, and an env that hangs does so before the update.
    """

    def __init__(
        self,
        groups: Sequence[MemberGroup],
        checkpoint_manager: CheckpointManager,
        process_group: ProcessGroup,
        guard: Guard,
    ) -> None:
        self._checkpoint_manager, self._process_group, self._guard = (
            checkpoint_manager,
            process_group,
            guard,
        )
        self._copy: Snapshot | None = None
        self._next_copy = 0.0
        self._slow = set(groups)  # until they have shown otherwise
        experiment, alone = groups[0].experiment, process_group.count == 1
        # A Python env may hang after other batches or processes have gone on to their updates.
        in_turns = not alone or any(group.turns > 1 for group in groups)
        in_turns &= experiment.env.can_fail
        # envpool's ViZDoom waits for other processes, with the update queued behind it.
        self._may_hang = in_turns or experiment.env_id.family == "vizdoom"
        # A replay buffer is too large to copy. Saved as it stands, it holds some later steps too.
        self._replays = any(group.saves_buffers for group in groups)
        self._can_copy = not self._replays or (
            in_turns and alone and not experiment.run.exact_resume
        )

    def timed(self, group: MemberGroup, seconds: float) -> None:
        if seconds > _SLOW_SECONDS and group.unfinished:
            self._slow.add(group)
        else:
            self._slow.discard(group)

    def wants_copy(self) -> bool:
        if not self._can_copy or not (self._slow or self._may_hang):
            self.forget()
            return False
        return time.monotonic() >= self._next_copy

    def copy(self, logs: Logs | None) -> None:
        """Every process must make the same call."""
        began = time.monotonic()
        self._copy = self._checkpoint_manager.snapshot(logs)
        self._next_copy = began + (time.monotonic() - began) / _COPYING_SHARE

    def forget(self) -> None:
        """Drops the copy, which must never be older than the latest checkpoint."""
        self._copy, self._next_copy = None, 0.0

    def last_whole(self, logs: Logs) -> Snapshot | None:
        """For the second thread, which cannot talk to other processes."""
        if self._process_group.count == 1 and not self._guard.changed:
            return self._checkpoint_manager.snapshot(logs)
        return None if self._replays and self._guard.calls else self._copy
