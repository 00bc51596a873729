"""What a run shows: a progress bar on a terminal, and plain lines elsewhere."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta

import rich.console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_SECONDS_BETWEEN_LINES = 10
_SECONDS_OF_SILENCE = 2.0


class Console:
    """Writes to standard error. A quiet one shows only warnings, and a silent one nothing.

    Output that cannot be written never stops a run: Ctrl-C on `jaxrl train | tee` ends `tee`
    before the run has saved.
    """

    def __init__(self, quiet: bool, silent: bool = False) -> None:
        self._quiet, self._silent = quiet or silent, silent
        self._bar: Progress | None = None
        self._next_line, self._said_end = 0.0, False

    def say(self, text: str) -> None:
        if not self._quiet:
            self._write(text)

    def warn(self, text: str) -> None:
        if not self._silent:
            self._write(f"warning: {text}")

    def progress(
        self,
        step: int,
        total: int | None,
        rate: float | None,
        score: float | None,
        members: int = 1,
        note: str = "",
    ) -> None:
        """`step` and `total` are one member's, and `rate` is that of all together."""
        parts = [f"{step:,}/{total:,} steps" if total else f"{step:,} steps"]
        if rate:
            parts.append(f"{rate:,.0f} steps/s" if rate >= 10 else f"{rate:.2g} steps/s")
            name = "return" if members == 1 else "median return"
            parts.append("no episode yet" if score is None else f"{name} {score:.7g}")
        if note:
            parts.append(note)
        if rate and total:
            parts.append(f"{timedelta(seconds=math.ceil((total - step) * members / rate))} left")
        text = "  ".join(parts)
        if self._quiet:
            return
        if sys.stderr.isatty():
            bar = self._bar or self._start_bar(total)
            bar.update(bar.task_ids[0], completed=step, total=total, description=text)
        elif rate and not self._said_end:
            self._said_end = step == total
            self.now_and_then(text, always=self._said_end)

    @contextlib.contextmanager
    def explaining(self, text: str) -> Iterator[None]:
        """Says `text` if the block takes long enough for the user to wonder."""
        timer = threading.Timer(_SECONDS_OF_SILENCE, self.say, [text])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def now_and_then(self, text: str, always: bool = False) -> None:
        """Says `text`, unless another such line has just been said."""
        if always or time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            self.say(text)

    def close(self) -> None:
        """Ends the progress bar."""
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None

    def _start_bar(self, total: int | None) -> Progress:
        self._bar = Progress(
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.description}", markup=False, table_column=Column()),  # it wraps
            console=rich.console.Console(stderr=True),
            refresh_per_second=2,
            expand=True,
        )
        self._bar.add_task("", total=total)
        self._bar.start()
        return self._bar

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.console.out(text, highlight=False)
            else:
                print(text, file=sys.stderr, flush=True)
