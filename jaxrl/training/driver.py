"""Trains in chunks of iterations, and between them logs and saves. It names no algorithm."""

import contextlib
import dataclasses
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.collect.host import Game
from jaxrl.errors import DivergenceError, UsageError
from jaxrl.runs import checkpoints, folder
from jaxrl.runs.folder import Run
from jaxrl.runs.logs import Logs
from jaxrl.training import hardware, interrupts, ranking, results
from jaxrl.training.cohort import Cohort
from jaxrl.training.console import Console
from jaxrl.training.hosts import Hosts
from jaxrl.training.iteration import describe_fault
from jaxrl.training.placement import Site
from jaxrl.training.population import Population, label
from jaxrl.types import DeviceEnv

_CHUNK_SECONDS = 0.5
_CHECKPOINT_SECONDS = 300
_MOST_STEPS_PER_CHUNK = 2**31  # the device counts transitions modulo 2^32
_PROFILED_ITERATIONS = 3
_MOST_NAMED = 8


@dataclass
class Totals:
    """What the host counts, in Python's integers. A checkpoint's record holds these."""

    iterations: list[int]  # by cohort
    transitions: int = 0
    seconds: float = 0.0  # of training, without start-up
    log_sizes: dict[str, int] = field(default_factory=dict)


class Driver:
    """One sitting of a run: from its start or a checkpoint, until it ends or is stopped.

    Every process of a run has a driver, and all take the same decisions. The first one writes.
    """

    def __init__(
        self, population: Population, hosts: Hosts, console: Console, launched: float
    ) -> None:
        self._population, self._hosts = population, hosts
        self._console, self._launched = console, launched
        self._cohorts: list[Cohort] = []
        self._logs: Logs | None = None
        self._stopping = False

    def start(self, checkpoint: Path | None) -> None:
        """Compiles, and starts the envs. Nothing is written yet."""
        members, hosts = self._population.members, self._hosts
        self._site = site = Site.find(self._population.run.devices, hosts)
        began = time.monotonic()
        with hosts.together():
            for numbers in self._population.cohorts():
                self._cohorts.append(Cohort(numbers, [members[n] for n in numbers], site))
            park = site.must_park(sum(cohort.resting_bytes for cohort in self._cohorts))
        self._compile_seconds = time.monotonic() - began
        self._console.say(site.describe([cohort.turns for cohort in self._cohorts]))

        self._totals, saved = Totals([0] * len(self._cohorts)), [None] * len(self._cohorts)
        if checkpoint:
            self._totals, saved = self._read(checkpoint)
        for cohort, done, state in zip(self._cohorts, self._totals.iterations, saved, strict=True):
            cohort.start(done, state, parks=park)
        if checkpoint:
            self._console.say(f"resuming from step {self._step:,}")
            if self._on_host:
                self._console.say("these envs cannot be saved, so they start new episodes")

    def close(self) -> None:
        for cohort in self._cohorts:
            cohort.close()

    def run(self, path: Path, profile: bool) -> Run:
        self._path, self._startup_seconds = path, time.monotonic() - self._launched
        with interrupts.deferred() as self._signals, contextlib.ExitStack() as stack:
            if self._hosts.first:
                self._logs = stack.enter_context(contextlib.closing(self._open_logs()))
            with contextlib.closing(self._console):
                self._clock_zero = time.monotonic() - self._totals.seconds
                if any(self._hosts.exchange(profile)):
                    self._profile()
                self._train()
            if not any(cohort.alive.any() for cohort in self._cohorts):
                raise DivergenceError(self._why_none_is_left(self._save_results()))
            run = self._save()
            if len(self._population.members) > 1:
                self._console.say(ranking.table(run.summary["ranking"]))
            more = f"; carry on with `jaxrl resume {path}`" if self._unfinished() else ""
            self._console.say(f"saved {self._step:,} steps in {path}{more}")
        return run

    @property
    def _step(self) -> int:
        return max(cohort.step for cohort in self._cohorts)

    @property
    def _on_host(self) -> bool:
        return not isinstance(self._cohorts[0].plan.env, DeviceEnv)

    def _unfinished(self) -> list[Cohort]:
        return [c for c in self._cohorts if c.iteration < c.plan.iterations and c.alive.any()]

    def _train(self, chunks: int = -1) -> None:
        """A cohort's first chunk is one iteration, and the clock sizes the later ones.

        Where chunks end changes no result.
        """
        run, saved = self._population.run, time.monotonic()
        sizes: dict[Cohort, int] = {}
        cohort = None
        self._show_progress()
        while chunks and not self._stopping and (waiting := self._unfinished()):
            # The one that is due first, so that the order of rows does not depend on the clock.
            before, cohort = cohort, min(waiting, key=Cohort.next_due)
            if before and before is not cohort:
                before.loop.release()
            save_due = min(c.due(run.checkpoint_every) for c in waiting)
            first, began = cohort.iteration, time.monotonic()
            self._advance(cohort, sizes.get(cohort, 1))
            now, chunks = time.monotonic(), chunks - 1

            fits = (cohort.iteration - first) * _CHUNK_SECONDS / max(now - began, 1e-6)
            size = max(1, min(int(fits), _MOST_STEPS_PER_CHUNK // cohort.plan.batch))
            overdue = not run.checkpoint_every and now - saved > _CHECKPOINT_SECONDS
            said = self._hosts.exchange([size, overdue, self._signals[:1]])
            sizes[cohort], overdue, _ = said[0]
            if signals := [number for *_, caught in said for number in caught]:
                self._signals.extend(signals)  # so that every process ends in the same way
                self._stopping = True
            elif (left := self._unfinished()) and (
                overdue or all(c.step >= save_due for c in left)
            ):
                self._save()
                saved = now

    def _advance(self, cohort: Cohort, most: int) -> None:
        """Trains one chunk of a cohort, and logs what came of it."""
        run, was_alive = cohort.plan.run, cohort.alive
        log_at, save_at = map(cohort.reaching, (run.log_every, run.checkpoint_every))
        stop = min(cohort.iteration + most, log_at, save_at)
        self._totals.transitions += cohort.advance(stop, clear_window=stop == log_at)
        self._totals.seconds = time.monotonic() - self._clock_zero
        games = self._hosts.exchange(list(cohort.finished_games())) if self._on_host else []
        if self._logs:
            self._logs.games(Game(*game) for own in games for game in own)
        if self._logs and stop == log_at and cohort.alive.any():
            times = {"seconds": round(self._totals.seconds, 3), "steps_per_second": self._rate()}
            columns = results.window_means(cohort.report.window)
            columns |= {name: np.full(len(was_alive), x, float) for name, x in times.items()}
            members = np.array(cohort.numbers)[cohort.alive]
            self._logs.metrics(
                cohort.step, members, {n: x[cohort.alive] for n, x in columns.items()}
            )
        if len(self._population.members) > 1:
            self._warn_of_divergence(cohort, np.flatnonzero(was_alive & ~cohort.alive))
        if self._unfinished() or cohort.alive.any():
            self._show_progress()

    def _profile(self) -> None:
        """Traces some iterations after the first, which pays for warming up."""
        if not self._unfinished():
            self._console.warn("the budget is spent, so there is nothing to profile.")
            return
        if any(c.plan.iterations - c.iteration > 1 for c in self._unfinished()):
            self._train(chunks=1)
        place = self._path / folder.PROFILE
        with jax.profiler.trace(place) if self._hosts.first else contextlib.nullcontext():
            for number in range(_PROFILED_ITERATIONS):
                with jax.profiler.StepTraceAnnotation("iteration", step_num=number):
                    self._train(chunks=1)
        self._clock_zero = time.monotonic() - self._totals.seconds  # writing it is no training
        self._console.say(f"wrote a trace to {place}")

    def _warn_of_divergence(self, cohort: Cohort, rows: np.ndarray) -> None:
        for row in rows[:_MOST_NAMED]:
            member = self._population.members[cohort.numbers[row]]
            who = f"seed={member.seed} {label(member.settings)}".strip()
            cause = describe_fault(cohort.report.fault[row])
            self._console.warn(f"member {cohort.numbers[row]} ({who}) has stopped: {cause}.")
        if len(rows) > _MOST_NAMED:
            self._console.warn(f"so have {len(rows) - _MOST_NAMED:,} more; see summary.json.")

    def _why_none_is_left(self, run: Run) -> str:
        members = run.summary["members"]
        cause = members[0]["diverged"]
        if len(members) > 1:
            return (
                f"every member has diverged. In member 0, {cause}. "
                f"The last finite policies are in {self._path}."
            )
        return (
            f"training stopped after step {self._step:,}: {cause}. "
            f"The last finite policy is in {self._path}."
        )

    def _show_progress(self) -> None:
        budgets = [cohort.plan.steps for cohort in self._cohorts]
        left = sum(cohort.plan.steps - cohort.step for cohort in self._unfinished())
        step, total = (sum(budgets) - left) // len(budgets), sum(budgets) // len(budgets)
        score, members = results.typical_return(self._cohorts), len(self._population.members)
        self._console.progress(step, total, self._rate(), score, members)

    def _rate(self) -> float | None:
        seconds = self._totals.seconds
        return round(self._totals.transitions / seconds, 1) if seconds else None

    def _open_logs(self) -> Logs:
        labels = [label(member.settings) for member in self._population.members]
        steps = {number: cohort.step for cohort in self._cohorts for number in cohort.numbers}
        logs = Logs(self._path, labels, self._totals.log_sizes, steps)
        if self._on_host:
            logs.start_monitors(self._population.config.env, time.time() - self._totals.seconds)
        return logs

    def _read(self, checkpoint: Path) -> tuple[Totals, list[Any]]:
        hosts, like = self._hosts, [cohort.state_shapes for cohort in self._cohorts]
        totals = Totals(**hosts.from_first(lambda: checkpoints.read_record(checkpoint)))
        with hosts.together():
            saved = checkpoints.read_state(checkpoint, like) if hosts.first else None
        for cohort, iteration in zip(self._cohorts, totals.iterations, strict=True):
            if iteration > cohort.plan.iterations:
                raise UsageError(
                    f"steps = {cohort.plan.run.steps}, but the run has taken "
                    f"{iteration * cohort.plan.batch:,} already."
                )
        return totals, hosts.broadcast(saved, like)

    def _save(self) -> Run:
        states = [cohort.read(lambda state: state) for cohort in self._cohorts]
        if self._logs:
            self._totals.iterations = [cohort.iteration for cohort in self._cohorts]
            self._totals.log_sizes = self._logs.sizes()
            record = dataclasses.asdict(self._totals)
            mean_step = sum(cohort.step for cohort in self._cohorts) // len(self._cohorts)
            checkpoints.save(self._path / folder.CHECKPOINTS, mean_step, states, record)
        return self._save_results()

    def _save_results(self) -> Run:
        reached = results.Results(self._population, self._cohorts, self._step)
        spent: Counter[str] = sum((Counter(c.loop.seconds) for c in self._cohorts), Counter())
        summary = {
            "steps": self._step,
            "transitions": self._totals.transitions,
            "seconds": round(self._totals.seconds, 3),
            "startup_seconds": round(self._startup_seconds, 3),
            "compile_seconds": round(self._compile_seconds, 3),
            "steps_per_second": self._rate(),
            "seconds_in": {name: round(seconds, 3) for name, seconds in spent.items()},
            "versions": hardware.versions(self._cohorts[0].plan.env_id.backend),
            "devices": [hardware.name(device) for device in self._site.devices],
            "processes": self._hosts.count,
            "members": reached.members,
            "ranking": reached.ranking,
        }

        def write() -> dict[str, Any]:
            reached.save_policies(self._path)
            return folder.write_summary(self._path, summary)

        return Run(self._path, self._hosts.from_first(write), reached.best_policy())
