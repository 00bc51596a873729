"""Decides by the clock how long a chunk of iterations is, and when a run saves."""

import time

CHUNK_SECONDS = 0.5
CHECKPOINT_SECONDS = 300
TRAINING_PER_SAVING = 20  # Seconds of training for each second of saving, which so takes under 5%.
_MAX_STEPS_PER_CHUNK = 2**31  # The device counts transitions modulo 2^32.


def next_chunk_size(iterations: int, seconds: float, steps_per_iteration: int) -> int:
    """Returns how many iterations fit in a chunk, given that `iterations` took `seconds`."""
    fitting = int(iterations * CHUNK_SECONDS / max(seconds, 1e-6))
    return max(1, min(fitting, _MAX_STEPS_PER_CHUNK // steps_per_iteration))


class SaveTimer:
    """Says when a save is due that is not tied to a step, and keeps slow saves far apart.

    Args:
        periodic: Whether to save every few minutes.
    """

    def __init__(self, periodic: bool) -> None:
        self._periodic = periodic
        self._last_save = time.monotonic()
        self._least_interval = 0.0
        self._requested = False

    def request(self) -> None:
        """Asks for a save as soon as it would not take too large a share of the time."""
        self._requested = True

    def is_due(self) -> bool:
        """Returns whether the run should save now."""
        elapsed = time.monotonic() - self._last_save
        overdue = self._periodic and elapsed > CHECKPOINT_SECONDS
        return (overdue or self._requested) and elapsed >= self._least_interval

    def saved(self, seconds: float) -> None:
        """Notes that a save has just ended, and took `seconds`."""
        self._last_save = time.monotonic()
        self._least_interval = seconds * TRAINING_PER_SAVING
        self._requested = False
