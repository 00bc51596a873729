"""`metrics.csv`, `monitor.csv` and TensorBoard's event files."""

import csv
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TextIO

from tensorboardX import SummaryWriter

from jaxrl.collect.host import Game

METRICS = "metrics.csv"
MONITOR = "monitor.csv"


class Logs:
    """Appends to a run's logs, after cutting them back to what `sizes` says a checkpoint saw."""

    def __init__(self, folder: Path, sizes: Mapping[str, int], step: int) -> None:
        self._folder, self._sizes = folder, sizes
        self._files: dict[str, TextIO] = {}
        self._open(METRICS)
        self._columns = next(csv.reader([self._first_line(METRICS)]))
        resumed = (folder / "tensorboard").exists()
        self._events = SummaryWriter(
            str(folder / "tensorboard"),
            purge_step=step + 1 if resumed else None,
            filename_suffix=f".{os.getpid()}.{step}",
        )

    def start_monitor(self, env: str, started: float) -> None:
        """Opens Stable-Baselines' Monitor format. `started` is when `t` was 0."""
        file = self._open(MONITOR)
        self._started = started
        if not file.tell():
            file.write(f"#{json.dumps({'t_start': started, 'env_id': env})}\nr,l,t\n")
            file.flush()

    def games(self, games: Iterable[Game]) -> None:
        for score, length, time in games:
            self._files[MONITOR].write(f"{round(score, 6)},{length},{time - self._started:.3f}\n")

    def metrics(self, step: int, values: Mapping[str, float | None]) -> None:
        """One row. None leaves the cell empty."""
        writer = csv.writer(self._files[METRICS], lineterminator="\n")
        if not self._columns:
            self._columns = ["step", "member", *values]
            writer.writerow(self._columns)
        cells = (values.get(name) for name in self._columns[2:])
        writer.writerow([step, 0, *("" if x is None else f"{x:.8g}" for x in cells)])
        for name, value in values.items():
            if value is not None:
                self._events.add_scalar(name, value, step)

    def flush(self) -> dict[str, int]:
        """Writes everything out, and returns the size of each file."""
        for file in self._files.values():
            file.flush()
        self._events.flush()
        return {name: file.tell() for name, file in self._files.items()}

    def close(self) -> None:
        self._events.close()
        for file in self._files.values():
            file.close()

    def _open(self, name: str) -> TextIO:
        file = self._files[name] = (self._folder / name).open("a", encoding="utf-8", newline="")
        file.seek(file.truncate(min(file.tell(), self._sizes.get(name, 0))))
        return file

    def _first_line(self, name: str) -> str:
        with (self._folder / name).open(encoding="utf-8") as file:
            return file.readline()
