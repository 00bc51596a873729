"""TensorBoard's event files."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary


class EventFile:
    """Writes a row as one event.

    `SummaryWriter` sends an event for each number through a queue to a thread, which costs a small
    run a tenth of its speed.
    """

    def __init__(self, folder: Path, step: int) -> None:
        resumed = folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        self._file = EventsWriter(str(folder.absolute() / "events"), f".{os.getpid()}.{step}")
        if resumed:  # has TensorBoard drop what an earlier sitting wrote after `step`
            self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=name, simple_value=x) for name, x in values.items()]
        self._add(step, summary=Summary(value=scalars))

    def flush(self) -> None:
        """Lets TensorBoard see the rows so far. It waits for the disk, so it is slow."""
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _add(self, step: int, **content: Any) -> None:
        self._file.write_event(Event(wall_time=time.time(), step=step, **content))
