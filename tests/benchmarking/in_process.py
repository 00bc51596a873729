"""Stands in for a benchmark's child processes, each of which takes seconds to start."""

import contextlib
import json
from pathlib import Path

import pytest

from jaxrl.benchmarking import plan, scheduler
from jaxrl.benchmarking.child import ChildError
from tests.support import rows, untimed_metrics


@contextlib.contextmanager
def children():
    """Makes each call in this process, when asked for its end. Yields those that were runs."""
    started, running = [], []

    class Child(contextlib.AbstractContextManager):
        def __init__(self, call, log=None, variables=None, cores=()):
            self.call, self.variables, self.cores = call, variables, list(cores)
            running.append(self)
            self.at_once = len(running)
            if log:
                self.name = Path(log.name).with_suffix("").as_posix().partition("/")[2]
                started.append(self)

        def __exit__(self, *_):
            running.remove(self)

        def has_ended(self):
            try:
                self.value = self.call()
            except Exception as error:
                self.value = ChildError(str(error))
            return True

        def result(self):
            if not hasattr(self, "value"):
                self.has_ended()
            if isinstance(self.value, ChildError):
                raise self.value
            return self.value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "Child", Child)
        patch.setattr(scheduler, "Child", Child)
        patch.setattr(scheduler, "_POLL_SECONDS", 0)
        yield started


def entries(out):
    return json.loads(Path(out, "benchmark.json").read_text())["runs"]


def results(out):
    """Returns all that must repeat in each run, by its folder."""
    paths = {x["folder"]: Path(out, x["folder"]) for x in entries(out)}
    return {
        folder: (
            json.loads((path / "summary.json").read_text())["members"],
            rows(path / "evaluations.csv"),
            untimed_metrics(path),
        )
        for folder, path in paths.items()
    }
