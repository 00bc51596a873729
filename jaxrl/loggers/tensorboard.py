"""Writes TensorBoard's event files."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary

from jaxrl.loggers.base import PREFIXES, Columns, Logger, Progress, RunInfo, Table

_MAX_CURVES = 32  # With more, TensorBoard is slow to write and to read.


class TensorBoardLogger(Logger):
    """Writes a curve for each choice of the swept settings, as the mean over its seeds."""

    def __init__(self) -> None:
        self._files: list[EventFile] = []
        self._unflushed: set[int] = set()

    def start(self, run: RunInfo) -> None:
        labels = [member.label for member in run.members]
        shown = list(dict.fromkeys(labels))[:_MAX_CURVES]
        curve_of_label = {label: curve for curve, label in enumerate(shown)}
        self._curve_of_member = np.array([curve_of_label.get(label, -1) for label in labels])
        for curve, label in enumerate(shown):
            name = f"{curve}_{re.sub(r'[^A-Za-z0-9_=.+-]+', ',', label)[:100]}" if label else ""
            step = run.members[labels.index(label)].start_step
            self._files.append(EventFile(run.path / "tensorboard" / name, step))

    def write(self, table: Table, step: int, members: np.ndarray, columns: Columns) -> None:
        if table not in PREFIXES:
            return
        tags = [PREFIXES[table] + name for name in columns]
        rows = np.stack(list(columns.values()), axis=1)
        curves = self._curve_of_member[members]
        for curve in np.unique(curves[curves >= 0]).tolist():
            seeds = rows[curves == curve]
            totals = np.nansum(seeds, axis=0).tolist()
            counts = (~np.isnan(seeds)).sum(axis=0).tolist()
            sums = zip(tags, totals, counts, strict=True)
            self._files[curve].write(step, {tag: total / n for tag, total, n in sums if n})
            self._unflushed.add(curve)

    def progress(self, progress: Progress) -> None:
        self.flush()  # It is too slow to do for every row.

    def flush(self) -> None:
        while self._unflushed:
            self._files[self._unflushed.pop()].flush()

    def close(self) -> None:
        for file in self._files:
            file.close()


class EventFile:
    """One file of events, in which each row is a single event.

    `SummaryWriter` would send an event for each number through a queue to a thread, which costs a
    small run a tenth of its speed.
    """

    def __init__(self, folder: Path, step: int) -> None:
        resumed = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = EventsWriter(str(folder.absolute() / "events"), f".{os.getpid()}.{step}")
        if resumed:  # This makes TensorBoard drop what earlier files hold after `step`.
            self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Adds a scalar for each tag."""
        scalars = [Summary.Value(tag=tag, simple_value=x) for tag, x in values.items()]
        self._add(step, summary=Summary(value=scalars))

    def flush(self) -> None:
        """Waits for the disk, so that TensorBoard sees the events so far."""
        self._file.flush()

    def close(self) -> None:
        """Flushes and closes the file."""
        self._file.close()

    def _add(self, step: int, **content: Any) -> None:
        self._file.write_event(Event(wall_time=time.time(), step=step, **content))
