"""Trains in chunks of iterations, and between them logs and saves. It names no algorithm."""

import contextlib
import dataclasses
import functools
import time
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np

from jaxrl.collect import scores
from jaxrl.errors import DivergenceError, UsageError
from jaxrl.runs import checkpoints, folder, policy
from jaxrl.runs.folder import Run
from jaxrl.runs.logs import Logs
from jaxrl.training import hardware, interrupts
from jaxrl.training.console import Console
from jaxrl.training.iteration import Report, raise_fault
from jaxrl.training.loops import make_loop
from jaxrl.training.plan import Plan
from jaxrl.types import DeviceEnv

_CHUNK_SECONDS = 0.5
_CHECKPOINT_SECONDS = 300
_MOST_STEPS_PER_CHUNK = 2**31  # the device counts transitions modulo 2^32


@dataclass
class Totals:
    """What the host counts, in Python's integers. A checkpoint's record holds these."""

    iteration: int = 0
    transitions: int = 0
    seconds: float = 0.0  # of training, without start-up
    log_sizes: dict[str, int] = field(default_factory=dict)


class Driver:
    """One sitting of a run: from its start or a checkpoint, until it ends or is stopped."""

    def __init__(self, plan: Plan, console: Console, launched: float) -> None:
        self._plan, self._console, self._launched = plan, console, launched
        self._loop = make_loop(plan.agent, plan.env, jax.random.key(plan.run.seed))
        self._totals = Totals()

    def start(self, checkpoint: Path | None) -> None:
        """Starts the envs and compiles. Nothing is written yet."""
        restore = None
        if checkpoint:
            self._totals = Totals(**checkpoints.read_record(checkpoint))
            restore = functools.partial(checkpoints.read_state, checkpoint)
            if self._totals.iteration > self._plan.iterations:
                raise UsageError(
                    f"steps = {self._plan.run.steps}, but the run has taken {self._step:,} already."
                )
            self._console.say(f"resuming from step {self._step:,}")
            if not isinstance(self._plan.env, DeviceEnv):
                self._console.say("these envs cannot be saved, so they start new episodes")
        self._loop.start(self._totals.iteration, restore)
        self._report: Report = jax.device_get(self._loop.state.report)

    def close(self) -> None:
        self._loop.close()

    def run(self, path: Path) -> Run:
        totals, self._path = self._totals, path
        self._startup_seconds = time.monotonic() - self._launched
        self._logs = Logs(path, totals.log_sizes, self._step)
        if not isinstance(self._plan.env, DeviceEnv):
            self._logs.start_monitor(self._plan.config.env, time.time() - totals.seconds)
        with interrupts.deferred() as signals, contextlib.closing(self._logs):
            try:
                self._train(signals)
            except DivergenceError as error:
                self._read_report()
                self._save_results()
                raise DivergenceError(
                    f"training stopped after step {self._step:,}: {error}. "
                    f"The last finite policy is in {path}."
                ) from None
            finally:
                self._console.end_progress()
            run = self._save()
            done = totals.iteration == self._plan.iterations
            more = "" if done else f"; carry on with `jaxrl resume {path}`"
            self._console.say(f"saved {self._step:,} steps in {path}{more}")
        return run

    @property
    def _step(self) -> int:
        return self._totals.iteration * self._plan.batch

    def _train(self, signals: list[int]) -> None:
        """The clock decides only where chunks end, which changes no result."""
        plan, totals = self._plan, self._totals
        saved = time.monotonic()
        clock_zero, chunk = saved - totals.seconds, 1
        self._show_progress()
        while totals.iteration < plan.iterations and not signals:
            first, began = totals.iteration, time.monotonic()
            log_at, save_at = map(self._next, (plan.run.log_every, plan.run.checkpoint_every))
            self._loop.advance(first, min(first + chunk, log_at, save_at))
            self._read_report()
            now = time.monotonic()
            totals.seconds = now - clock_zero
            raise_fault(self._report)

            if totals.iteration == log_at:
                self._log()
            self._show_progress()
            overdue = not plan.run.checkpoint_every and now - saved > _CHECKPOINT_SECONDS
            if (totals.iteration == save_at or overdue) and totals.iteration < plan.iterations:
                self._save()
                saved = now
            fits = (totals.iteration - first) * _CHUNK_SECONDS / max(now - began, 1e-6)
            chunk = max(1, min(int(fits), _MOST_STEPS_PER_CHUNK // plan.batch))

    def _next(self, every: int | None) -> int:
        """The iteration that reaches the next multiple of `every` steps, or else the last one."""
        if every is None:
            return self._plan.iterations
        due = (self._step // every + 1) * every
        return min(-(-due // self._plan.batch), self._plan.iterations)

    def _read_report(self) -> None:
        before, self._report = self._report, jax.device_get(self._loop.state.report)
        self._totals.iteration = int(self._report.iteration)
        self._totals.transitions += (
            int(self._report.transitions) - int(before.transitions)
        ) % 2**32
        self._logs.games(self._loop.finished_games())

    def _log(self) -> None:
        iterations, (games, score, length), metrics = window = self._report.window
        row = {
            "episode_return": float(score / games) if games else None,
            "episode_length": float(length / games) if games else None,
            "episodes": float(games),
            **{name: float(total / iterations) for name, total in metrics.items()},
            "seconds": round(self._totals.seconds, 3),
            "steps_per_second": self._rate(),
        }
        self._logs.metrics(self._step, row)
        self._logs.flush()
        state = self._loop.state
        empty = jax.device_put(jax.tree.map(np.zeros_like, window), may_alias=False)
        self._loop.state = state._replace(report=state.report._replace(window=empty))

    def _show_progress(self) -> None:
        total = self._plan.iterations * self._plan.batch
        self._console.progress(self._step, total, self._rate(), self._mean_return())

    def _rate(self) -> float | None:
        seconds = self._totals.seconds
        return round(self._totals.transitions / seconds, 1) if seconds else None

    def _mean_return(self) -> float | None:
        recent = self._report.recent
        return float(scores.recent_mean(recent)) if recent.any() else None

    def _save(self) -> Run:
        self._totals.log_sizes = self._logs.flush()
        record = dataclasses.asdict(self._totals)
        checkpoints.save(self._path / folder.CHECKPOINTS, self._step, self._loop.state, record)
        return self._save_results()

    def _save_results(self) -> Run:
        plan = self._plan
        trained = policy.Policy(self._loop.state.params, plan.description)
        member = {
            "seed": plan.run.seed,
            "settings": {},
            "mean_return": self._mean_return(),
            "params_sha256": policy.save(trained, self._path / policy.FILE_NAME),
        }
        summary = {
            "steps": self._step,
            "transitions": self._totals.transitions,
            "seconds": round(self._totals.seconds, 3),
            "startup_seconds": round(self._startup_seconds, 3),
            "steps_per_second": self._rate(),
            "versions": hardware.versions(plan.env_id.backend),
            "devices": [hardware.device()],
            "members": [member],
        }
        return Run(self._path, folder.write_summary(self._path, summary), trained)
