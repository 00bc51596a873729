"""The process that sends a run to a tracker, and tries again for as long as training goes on.

It reads lines of JSON from the trainer, and answers with notices and warnings. It exits with status
0 once the tracker has everything.
"""

import contextlib
import importlib
import json
import os
import queue
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Any, NoReturn, TypeVar

from jaxrl.loggers.trackers.client import Client, Row, TrackedRun

T = TypeVar("T")

PATIENCE_SECONDS = 30.0  # After training, no single call may take longer.
_RETRY_SECONDS = 5.0
_GATHER_SECONDS = 1.0
_ROWS_AT_ONCE = 50
_LOGIN = re.compile(r"(?<=://)[^/\s]*@")


class Sender:
    """Delivers the trainer's messages to a client, in their order."""

    def __init__(self, requests: IO[str], replies: IO[str]) -> None:
        self._replies = replies
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._training_over = threading.Event()
        self._deadline = float("inf")
        self._has_warned = False
        threading.Thread(target=self._read_and_watch, args=(requests,), daemon=True).start()

    def run(self, tracker: str) -> None:
        """Returns once all is sent."""
        _, described = self._messages.get()
        run = TrackedRun(**described)
        module = self._retrying(importlib.import_module, f"jaxrl.loggers.trackers.{tracker}")
        client: Client = self._retrying(module.Client, run)
        last_steps = [self._retrying(client.open, member) for member in range(len(run.members))]
        self._reply(False, self._retrying(client.location))
        summaries = [None] * len(run.members)
        is_last = False
        while not is_last:
            is_last = self._training_over.wait(_GATHER_SECONDS)
            rows: dict[int, list[Row]] = {}
            while not self._messages.empty():
                kind, content = self._messages.get()
                if kind == "summaries":
                    summaries = content
                elif (row := Row(*content)).step > last_steps[row.member][row.table]:
                    rows.setdefault(row.member, []).append(row)
            for member, own in rows.items():
                for first in range(0, len(own), _ROWS_AT_ONCE):
                    self._retrying(client.send, member, own[first : first + _ROWS_AT_ONCE])
        for member, summary in enumerate(summaries):
            self._retrying(client.close, member, summary)

    def _retrying(self, function: Callable[..., T], *arguments: Any) -> T:
        while True:
            is_last_try = self._training_over.is_set()
            try:
                result = function(*arguments)
            except Exception as error:  # Each client has errors of its own, and its HTTP library's.
                if not self._has_warned:
                    cause = " ".join(f"{type(error).__name__}: {error}".split())
                    self._reply(True, f"training goes on, and it will be tried again. {cause:.400}")
                self._has_warned = True
                if is_last_try:
                    _give_up()
                self._training_over.wait(_RETRY_SECONDS)
            else:
                self._deadline = time.monotonic() + PATIENCE_SECONDS
                return result

    def _read_and_watch(self, requests: IO[str]) -> None:
        for line in requests:
            if line.endswith("\n"):  # A kill may have cut the last line short.
                self._messages.put(json.loads(line))
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._training_over.set()
        while time.monotonic() < self._deadline:
            time.sleep(0.2)
        _give_up()

    def _reply(self, is_warning: bool, text: str) -> None:
        with contextlib.suppress(OSError):  # The trainer may have been killed.
            print(json.dumps([is_warning, _LOGIN.sub("", text)]), file=self._replies, flush=True)


def _give_up() -> NoReturn:
    """Ends this process, and any that the client has started."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit(1)


def main(tracker: str) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a client prints is no reply.
    requests = os.fdopen(os.dup(sys.stdin.fileno()))
    Sender(requests, replies).run(tracker)


if __name__ == "__main__":
    main(sys.argv[1])
