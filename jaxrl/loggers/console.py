"""Notices and warnings for the user."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_LINES = 10
_SECONDS_OF_SILENCE = 2.0


class Console:
    """Writes messages to standard error.

    A message that cannot be written never stops a run. For example, Ctrl-C on `jaxrl train | tee`
    ends `tee` before the run has saved.

    Args:
        quiet: Whether to show only warnings.
        silent: Whether to show nothing at all, as all processes but the first do.
    """

    def __init__(self, quiet: bool, silent: bool = False) -> None:
        self.quiet = quiet or silent
        self._silent = silent
        self._next_line = 0.0

    def say(self, text: str) -> None:
        """Shows a notice."""
        if not self.quiet:
            _write(text)

    def warn(self, text: str) -> None:
        """Shows a warning."""
        if not self._silent:
            _write(f"warning: {text}")

    @contextlib.contextmanager
    def explaining(self, text: str) -> Iterator[None]:
        """Shows `text` if the block takes long enough for the user to wonder."""
        timer = threading.Timer(_SECONDS_OF_SILENCE, self.say, [text])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def now_and_then(self, text: str, always: bool = False) -> None:
        """Shows `text`, unless this method has shown a line in the last ten seconds."""
        if always or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(text)


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)
