"""Trains a benchmark's runs in child processes, as many at once as this machine holds."""

import contextlib
import functools
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import filelock

from jaxrl.benchmarking.child import Child, ChildError
from jaxrl.benchmarking.plan import NO_PREALLOCATION, Plan
from jaxrl.benchmarking.run import BenchmarkRun
from jaxrl.benchmarking.settings import BenchmarkSettings
from jaxrl.errors import UsageError
from jaxrl.loggers.console import Console
from jaxrl.runtime import process_memory, xla
from jaxrl.runtime.interrupts import Guard

_POLL_SECONDS = 0.05
_SECONDS_BETWEEN_CLAIMS = 2.0
_MEMORY_SHARE = 0.8
# LAPACK makes orthogonal weights, and rounds them by its number of threads.
_BLAS_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class _Job(NamedTuple):
    child: Child
    cores: list[int]
    gpu: str | None
    log_start: int  # The size of the log before this try.
    closing: contextlib.ExitStack  # Ends the child, and then gives up the claim.


class Scheduler:
    """Goes through runs that other launches may be going through too.

    Attributes:
        waiting: The runs that this launch has not started, and that have not ended.
        failures: The cause for each run that has failed.
    """

    def __init__(
        self, runs: Sequence[BenchmarkRun], plan: Plan, options: BenchmarkSettings, console: Console
    ) -> None:
        self.waiting = list(runs)
        self.failures: dict[BenchmarkRun, str] = {}
        self._total = len(runs)
        self._plan = plan
        self._options = options
        self._console = console
        self._jobs: dict[BenchmarkRun, _Job] = {}
        self._memory = _MEMORY_SHARE * process_memory.available()
        has_affinity = hasattr(os, "sched_getaffinity")
        self._cores = sorted(os.sched_getaffinity(0) if has_affinity else range(xla.cores()))
        usual = len(self._cores) // options.threads if plan.platform == "cpu" else len(plan.gpus)
        self._max_jobs = options.jobs or max(1, usual)

    def train(self) -> None:
        """Trains until no run is left. A signal is raised once every child has saved."""
        for run in [run for run in self.waiting if run.has_ended]:
            self._note_end(run)
        self._console.say(f"{len(self.waiting):,} of {self._total:,} runs are left to train")
        guard = Guard()
        next_claim = 0.0
        is_waiting = False
        with guard.deferring(rescue=lambda: False), contextlib.ExitStack() as stack:
            while self._jobs or (self.waiting and not guard.signals):
                for run, job in list(self._jobs.items()):
                    if guard.signals:
                        job.child.stop()
                    if job.child.has_ended():
                        self._collect(run, is_stopping=bool(guard.signals))
                        next_claim = 0.0
                if time.monotonic() >= next_claim and not guard.signals:
                    self._start_what_fits(stack)
                    next_claim = time.monotonic() + _SECONDS_BETWEEN_CLAIMS
                was_waiting, is_waiting = is_waiting, bool(self.waiting and not self._jobs)
                if is_waiting and not was_waiting and not guard.signals:
                    self._console.say(f"other launches have the {len(self.waiting):,} runs left")
                if is_waiting and not self._options.wait:
                    self.waiting.clear()
                time.sleep(_POLL_SECONDS)

    def _start_what_fits(self, stack: contextlib.ExitStack) -> None:
        for run in list(self.waiting):
            room = (self._memory - sum(other.memory for other in self._jobs)) // run.memory
            room = self._options.jobs or int(room)  # The user may know better than an estimate.
            at_once = min(self._max_jobs - len(self._jobs), len(self.waiting), room)
            if self._jobs and at_once < 1:
                continue
            try:
                with contextlib.ExitStack() as closing:
                    closing.enter_context(run.claimed())
                    if run.has_ended:
                        self._note_end(run)
                        continue
                    self._jobs[run] = self._start(run, max(1, at_once), closing)
                    stack.push(self._jobs[run].closing)
            except filelock.Timeout:
                continue
            except (OSError, UsageError) as error:
                self._fail(run, f"it cannot start: {error}")
            self.waiting.remove(run)

    def _start(self, run: BenchmarkRun, at_once: int, closing: contextlib.ExitStack) -> _Job:
        """Starts a child with its share of the idle cores, of which `at_once` runs need one."""
        threads, gpus = self._options.threads, self._plan.gpus
        busy = {core for job in self._jobs.values() for core in job.cores}
        idle = [core for core in self._cores if core not in busy]
        cores = idle[: max(threads, len(idle) // at_once)]
        gpu = min(gpus, key=[job.gpu for job in self._jobs.values()].count, default=None)
        variables = dict.fromkeys(_BLAS_THREADS, "1")
        if self._plan.platform == "cpu":  # XLA would take a thread for each core.
            variables["PJRT_NPROC"] = str(threads)
        if gpu is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpu
            variables |= NO_PREALLOCATION if self._max_jobs > len(gpus) else {}
        with run.log.open("ab") as log:
            log_start = log.tell()
            child = Child(functools.partial(run.train, threads), log, variables, cores)
        closing.enter_context(child)
        self._console.say(f"{'resuming' if run.has_begun else 'starting'} {run.path}")
        return _Job(child, cores, gpu, log_start, closing.pop_all())

    def _collect(self, run: BenchmarkRun, is_stopping: bool) -> None:
        """Shows the warnings and the outcome of a child that has ended."""
        job = self._jobs.pop(run)
        with job.closing:
            with contextlib.suppress(OSError):
                lines = run.log.read_bytes()[job.log_start :].decode(errors="replace").splitlines()
                for line in (line for line in lines if line.startswith("warning: ")):
                    self._console.warn(f"{run.path}: {line.removeprefix('warning: ')}")
            try:
                job.child.result()
            except ChildError as error:
                if is_stopping:
                    self.waiting.append(run)
                else:
                    self._fail(run, str(error).partition("\n")[0])
                    with contextlib.suppress(OSError), run.log.open("a") as log:
                        print(f"error: {error}", file=log)
                return
        self._note_end(run)
        if run not in self.failures:
            left = len(self.waiting) + len(self._jobs)
            self._console.say(f"finished {run.path}; {left:,} of {self._total:,} runs are left")

    def _note_end(self, run: BenchmarkRun) -> None:
        if run in self.waiting:
            self.waiting.remove(run)
        if run.has_diverged:
            self._fail(run, "every seed has diverged.")

    def _fail(self, run: BenchmarkRun, cause: str) -> None:
        self.failures[run] = cause
        self._console.warn(f"{run.path} has failed: {cause}")
