"""The loggers `wandb` and `mlflow`, which pass a run's rows to the process that sends them."""

import contextlib
import json
import math
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import IO, Any, ClassVar

import numpy as np

from jaxrl.config import extras
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError
from jaxrl.loggers.base import PREFIXES, Columns, Logger, RunInfo, Table
from jaxrl.loggers.console import Console
from jaxrl.loggers.csv import FILES, read_table
from jaxrl.loggers.trackers import consent

MAX_MEMBERS = 256


class Tracker(Logger):
    """Gives each member a tracked run. No call waits for the tracker, except `close`.

    On a resume it passes on all rows in the run's folder, and the client skips those that the
    tracker has. So a resume also makes up for a time when the tracker was down.
    """

    name: ClassVar[str]

    def __init__(self, console: Console, members: int) -> None:
        extras.require(self.name, f"the logger {self.name}", self.name)
        if members > MAX_MEMBERS:
            raise UsageError(
                f"{self.name} gets a run for each member, up to {MAX_MEMBERS}, and this population "
                f"has {members:,}. Split it, or leave the logger out."
            )
        self._console = console
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._sender: subprocess.Popen[str] | None = None

    def start(self, run: RunInfo) -> None:
        self._path = run.path
        consent.remember(run.path, self.name)
        self._messages.put(["start", _describe(run)])
        if run.resumed_at is not None:
            self._repeat_stored_rows()
        self._sender = subprocess.Popen(
            [sys.executable, "-P", "-m", "jaxrl.loggers.trackers.sender", self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # It outlives Ctrl-C, to send the last rows.
        )
        _in_background(self._pass_on, self._sender.stdin)
        self._listener = _in_background(self._show_replies, self._sender.stdout)

    def write(self, table: Table, step: int, members: np.ndarray, columns: Columns) -> None:
        if table not in PREFIXES:
            return
        for index, member in enumerate(members.tolist()):
            values = {PREFIXES[table] + name: float(x[index]) for name, x in columns.items()}
            finite = {name: x for name, x in values.items() if math.isfinite(x)}
            self._messages.put(["row", [member, table, step, finite]])

    def state(self) -> bool:
        """Tells a resume that this tracker has been given the rows up to the checkpoint."""
        return True

    def finish(self, summary: dict[str, Any]) -> None:
        shared = {name: x for name, x in summary.items() if name not in ("members", "ranking")}
        self._messages.put(["summaries", [shared | member for member in summary["members"]]])

    def close(self) -> None:
        """Waits for the sender, which gives up by itself if the tracker does not answer."""
        sender, self._sender = self._sender, None
        if not sender:
            return
        self._messages.put(None)
        with self._console.explaining(f"sending the last rows to {self.name}"):
            status = sender.wait()
        self._listener.join()
        if status:
            self._console.warn(
                f"{self.name} does not have all of the run. Its folder is whole, and `jaxrl resume "
                f"{self._path}` sends the rest."
            )

    def _repeat_stored_rows(self) -> None:
        for table, name in FILES.items():
            columns = read_table(self._path / name)
            steps = columns.pop("step", np.zeros(0))
            members = columns.pop("member", np.zeros(0)).astype(int)
            for step in np.unique(steps):
                rows = {name: x[steps == step] for name, x in columns.items()}
                self.write(table, int(step), members[steps == step], rows)

    def _pass_on(self, pipe: IO[str]) -> None:
        with contextlib.suppress(OSError), pipe:  # `close` reports a sender that has ended early.
            for message in iter(self._messages.get, None):
                print(json.dumps(message), file=pipe, flush=True)

    def _show_replies(self, pipe: IO[str]) -> None:
        with pipe:
            for is_warning, text in map(json.loads, pipe):
                (self._console.warn if is_warning else self._console.say)(f"{self.name}: {text}")


class WandB(Tracker):
    name = "wandb"


class MLflow(Tracker):
    name = "mlflow"


TRACKERS = {tracker.name: tracker for tracker in (WandB, MLflow)}


def _in_background(function: Callable[[Any], None], pipe: IO[str] | None) -> threading.Thread:
    thread = threading.Thread(target=function, args=(pipe,), daemon=True)
    thread.start()
    return thread


def _describe(run: RunInfo) -> dict[str, Any]:
    """Returns the fields of a `TrackedRun`."""
    name = run.path.resolve().name
    shared = {key: x for key, x in run.config.items() if key not in ("seeds", "sweep")}
    shared |= {key: ObjectRef(shared[key]).short_name for key in ("algo", "env")}
    is_population = len(run.members) > 1
    members = [
        {
            "name": " ".join(filter(None, [name, x.label, f"seed={x.seed}" * is_population])),
            "config": shared | x.settings | {"seed": x.seed},
            "sent_before": x.start_step if run.state else 0,
        }
        for x in run.members
    ]
    return {"id": consent.run_id(run.path), "name": name, "members": members}
