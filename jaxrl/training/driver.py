"""Trains in chunks of iterations, and between them logs, evaluates and saves.

It names no algorithm.
"""

import contextlib
import functools
import math
import operator
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.collect.host import Game
from jaxrl.errors import DivergenceError, EnvError
from jaxrl.imports import Code
from jaxrl.replay import experience
from jaxrl.runs import files, folder
from jaxrl.runs.folder import Run
from jaxrl.runs.logs import EVALUATIONS, METRICS, Columns, Logs
from jaxrl.runs.policy import Policy
from jaxrl.training import hardware, ranking, results, saving
from jaxrl.training.callbacks import Caller
from jaxrl.training.cohort import Cohort
from jaxrl.training.console import Console
from jaxrl.training.hosts import Hosts
from jaxrl.training.interrupts import Abandoned, Guard
from jaxrl.training.iteration import describe_fault
from jaxrl.training.monitor import Monitor
from jaxrl.training.placement import Site
from jaxrl.training.population import Population, label
from jaxrl.training.rescue import Rescue
from jaxrl.types import DeviceEnv, info_columns
from jaxrl.workers import generators
from jaxrl.workers.fleet import Fleet

_CHUNK_SECONDS = 0.5
CHECKPOINT_SECONDS = 300
TRAINING_PER_SAVING = 20  # seconds for each second, so that saves take under 5% of the time
_MOST_STEPS_PER_CHUNK = 2**31  # the device counts transitions modulo 2^32
_PROFILED_ITERATIONS = 3
_MOST_NAMED = 8


class Driver:
    """One sitting of a run: from its start or a checkpoint, until it ends or is stopped.

    Every process of a run has a driver, and all take the same decisions. The first one writes, and
    calls the callbacks.
    """

    def __init__(
        self,
        population: Population,
        callbacks: Sequence[Code],
        fleet: Fleet,
        hosts: Hosts,
        console: Console,
        launched: float,
    ) -> None:
        self._population, self._hosts, self._caller = population, hosts, Caller(callbacks)
        self._console, self._launched, self._fleet = console, launched, fleet
        self._env_failure: str | None = None
        self._cohorts: list[Cohort] = []
        self._monitors: dict[Cohort, Monitor] = {}
        self._logs: Logs | None = None
        self._stopping, self._eval_seconds = False, 0.0
        self._guard = Guard()
        self._signals = self._guard.signals
        self._rescued: Run | Exception | None = None

    def start(self, resumed: Path | None, first: Policy | None) -> None:
        """Compiles, and starts the envs. Nothing is written yet."""
        members, hosts = self._population.members, self._hosts
        self._site = site = Site.find(self._population.run.devices, hosts)
        began = time.monotonic()
        with hosts.together(), self._console.explaining("compiling"):
            for numbers in self._population.cohorts():
                cohort = Cohort(numbers, [members[n] for n in numbers], site, new=not resumed)
                self._cohorts.append(cohort)
                if cohort.plan.eval_env:
                    self._monitors[cohort] = Monitor(cohort, hosts, self._console, self._guard)
            park = site.must_park(
                resting=sum(cohort.resting_bytes() for cohort in self._cohorts),
                saved=sum(cohort.resting_bytes(experience.emptied) for cohort in self._cohorts),
                turns=sum(cohort.turns for cohort in self._cohorts),
            )
        self._compile_seconds = time.monotonic() - began
        self._console.say(site.describe([cohort.turns for cohort in self._cohorts]))
        if not resumed and any(cohort.forgets for cohort in self._cohorts):
            self._console.say("checkpoints leave the replay buffer out, since save_replay is off")
        monitors = list(self._monitors.values())
        self._keeper = saving.Keeper(self._population, self._cohorts, monitors, hosts)
        with self._console.explaining("reading the checkpoint" if resumed else "starting the envs"):
            self._keeper.restore(resumed, first and first.params, park, self._console, self._guard)
        self._totals = self._keeper.totals
        self._rescue = Rescue(self._cohorts, self._keeper, hosts, self._guard)
        self._unlogged = set(self._cohorts)  # those that may have trained since their last row

    def iteration_of(self, member: int) -> int:
        return next(cohort.iteration for cohort in self._cohorts if member in cohort.numbers)

    def close(self) -> None:
        for cohort in self._cohorts:
            cohort.close()

    def run(self, path: Path, profile: bool) -> Run:
        self._path, self._startup_seconds = path, time.monotonic() - self._launched
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._guard.deferring(self._save_last_whole))
            stack.callback(self._fleet.close)  # before a signal ends the process
            stack.enter_context(self._watching_room())
            self._keeper.open(path)
            if self._hosts.first:
                self._logs = stack.enter_context(contextlib.closing(self._open_logs()))
            try:
                run = self._train_and_save(profile)
            except Abandoned:
                if not isinstance(self._rescued, Run):
                    raise self._rescued from None  # type: ignore[misc]
                run = self._rescued
        if self._env_failure:
            raise EnvError(self._env_failure) from self._fleet.failure
        if self._caller.error:
            raise self._caller.error
        return run

    @property
    def _step(self) -> int:
        return max(cohort.step for cohort in self._cohorts)

    @property
    def _on_host(self) -> bool:
        return not isinstance(self._cohorts[0].plan.env, DeviceEnv)

    def _unfinished(self) -> list[Cohort]:
        return [cohort for cohort in self._cohorts if cohort.unfinished]

    def _train_and_save(self, profile: bool) -> Run:
        self._copy_if_wanted()
        with contextlib.closing(self._console):
            self._clock_zero = time.monotonic() - self._totals.seconds
            if any(self._hosts.exchange(profile)):
                self._profile()
            self._train()
        sound = any((cohort.alive | cohort.halted).any() for cohort in self._cohorts)
        run = self._save(checkpoint=sound)
        for cohort in filter(self._unlogged.__contains__, self._cohorts):
            self._unlogged.remove(cohort)
            self._call_back(cohort, *self._log_stop(cohort))
        if not sound:
            raise DivergenceError(self._why_none_is_left(run))
        self._conclude(run)
        return run

    def _train(self, chunks: int = -1) -> None:
        """A cohort's first chunk is one iteration, and the clock sizes the later ones.

        Where chunks end changes no result.
        """
        run, saved = self._population.run, time.monotonic()
        sizes: dict[Cohort, int] = {}
        cohort, shown, pause, halts = None, saved, 0.0, False
        self._catch_up()
        self._show_progress()
        while chunks and not self._stopping and (waiting := self._unfinished()):
            # The one that is due first, so that the order of rows does not depend on the clock.
            before, cohort = cohort, min(waiting, key=lambda cohort: min(cohort.dues()))
            if before and before is not cohort:
                before.loop.release()
            save_due = min(c.due(run.checkpoint_every) for c in waiting)
            first, halted, began = cohort.iteration, cohort.halted.sum(), time.monotonic()
            self._advance(cohort, sizes.get(cohort, 1))
            now, chunks = time.monotonic(), chunks - 1
            if now - shown > _CHUNK_SECONDS / 2:  # frequent rows make chunks much shorter
                self._show_progress()
                shown = now

            fits = (cohort.iteration - first) * _CHUNK_SECONDS / max(now - began, 1e-6)
            size = max(1, min(int(fits), _MOST_STEPS_PER_CHUNK // cohort.plan.batch))
            if cohort.plan.env_id.backend == "gymnasium":  # so that a failure ends the run soon
                size = 1
                self._hear_of_envs()
            wishes = self._caller.requests()
            overdue = not run.checkpoint_every and now - saved > CHECKPOINT_SECONDS
            halts |= bool(cohort.halted.sum() > halted)
            if (overdue or halts) and now - saved >= pause:
                wishes.append("save")
            if self._rescue.wants_copy():
                wishes.append("copy")
            said = self._hosts.exchange([size, wishes, self._signals[:1]])
            sizes[cohort], wishes, _ = said[0]
            signals = [number for *_, caught in said for number in caught]
            self._signals.extend(signals)  # so that every process ends in the same way
            if signals or "stop" in wishes or self._env_failure:
                self._stopping = True
            elif (left := self._unfinished()) and (
                "save" in wishes or all(c.step >= save_due for c in left)
            ):
                self._save()
                saved, halts = time.monotonic(), False
                pause = (saved - now) * TRAINING_PER_SAVING
                self._copy_if_wanted()
            elif left and "copy" in wishes:
                self._rescue.copy(self._logs)
        self._show_progress()

    def _advance(self, cohort: Cohort, most: int) -> None:
        """Trains one chunk of a cohort, and does what is due at its end."""
        was_alive, began = cohort.alive, time.monotonic()
        log_at, eval_at, save_at = map(cohort.reaching, cohort.dues())
        stop = min(cohort.iteration + most, log_at, eval_at, save_at)
        with self._guard.waiting():
            transitions = cohort.advance(stop, clear_window=stop == log_at)
        generators.give_back()  # so that a callback does not draw from the envs' streams
        self._rescue.timed(cohort, time.monotonic() - began)
        self._totals.transitions += transitions
        self._totals.seconds = time.monotonic() - self._clock_zero
        games = self._hosts.exchange(list(cohort.finished_games())) if self._on_host else []
        if self._logs:
            self._logs.games(Game(*game) for own in games for game in own)
        if self._keeper.actions:
            self._keeper.actions.extend(cohort, self._logs)
        if len(self._population.members) > 1:
            self._warn_of_divergence(cohort, np.flatnonzero(was_alive & ~cohort.alive))

        # The row comes first, since a signal during the evaluation may end the run at once.
        self._unlogged.add(cohort)
        logged, arrived = cohort.alive & (stop == log_at), np.zeros_like(was_alive)
        if columns := self._log(cohort, logged):
            self._unlogged.remove(cohort)
        if stop == eval_at and cohort in self._monitors and cohort.alive.any():
            arrived = self._evaluate(cohort)
        cohort.halt(arrived)
        self._call_back(cohort, logged | arrived, columns or self._log(cohort, arrived))

    def _hear_of_envs(self) -> None:
        """Passes on what has happened to the Python envs of all processes."""
        fleet = self._fleet
        said = self._hosts.exchange([fleet.news(), fleet.failure and str(fleet.failure)])
        news = [text for own, _ in said for text in own]
        failures = [failure for _, failure in said if failure]
        for text in news:
            self._console.warn(text.partition("\n")[0])
        if self._logs and (news or failures):
            self._logs.env_news(self._step, news + failures)
        self._env_failure = next(iter(failures), None)

    def _catch_up(self) -> None:
        """Makes the evaluation that a signal cut short in the sitting before."""
        if self._totals.unevaluated is not None and not self._stopping:
            cohort = self._cohorts[self._totals.unevaluated]
            arrived = self._evaluate(cohort)
            self._stopping = self._totals.unevaluated is not None
            self._hear_of_envs()
            cohort.halt(arrived)
            chosen = arrived & (cohort.report.window.iterations > 0)
            self._call_back(cohort, chosen, self._log(cohort, chosen))

    def _evaluate(self, cohort: Cohort) -> np.ndarray:
        """Returns which members have now reached `stop_return`."""
        began, goal = time.monotonic(), cohort.plan.run.monitor.stop_return
        params = cohort.read(lambda state: state.params)
        self._totals.unevaluated = self._cohorts.index(cohort)
        result = self._monitors[cohort].evaluate(
            params, lambda: bool(self._signals or self._fleet.failure)
        )
        if not result:
            return np.zeros_like(cohort.alive)
        self._totals.unevaluated = None
        columns, improved = result
        self._write(EVALUATIONS, cohort, cohort.alive, columns)
        if improved:
            self._keeper.save_best()
        self._eval_seconds += time.monotonic() - began
        self._totals.seconds = time.monotonic() - self._clock_zero
        return cohort.alive & (columns["mean"] >= (math.inf if goal is None else goal))

    def _log(self, cohort: Cohort, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Writes a row of metrics for any chosen members, and returns the columns."""
        if not chosen.any():
            return {}
        times = {"seconds": round(self._totals.seconds, 3), "steps_per_second": self._totals.rate}
        columns = results.window_means(cohort.report.window, info_columns(cohort.plan.env))
        others = {name for own in self._cohorts for name in own.report.window.metrics}
        times |= dict.fromkeys(sorted(others - columns.keys()), math.nan)  # all share one header
        columns |= {name: np.full(len(chosen), x, float) for name, x in times.items()}
        self._write(METRICS, cohort, chosen, columns)
        return columns

    def _log_stop(self, cohort: Cohort) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Writes a row of the steps since the last one, and returns its members and columns.

        It comes after the checkpoint, so a resume cuts it off and logs as an unbroken run does.
        """
        report = cohort.report
        chosen = np.asarray((report.iteration == cohort.iteration) & (report.window.iterations > 0))
        chosen = chosen & ~cohort.halted
        return chosen, self._log(cohort, chosen)

    def _call_back(
        self, cohort: Cohort, chosen: np.ndarray, columns: dict[str, np.ndarray]
    ) -> None:
        if not cohort.plan.run.callbacks or not chosen.any():
            return
        params = cohort.read(lambda state: state.params)
        if cohort in self._monitors:
            columns["eval_mean"], columns["eval_std"] = self._monitors[cohort].standing.latest.T
        for row in np.flatnonzero(chosen) if self._hosts.first else ():
            number = cohort.numbers[row]
            metrics = {"member": number} | {name: float(x[row]) for name, x in columns.items()}
            own = jax.tree.map(operator.itemgetter(row), params)
            policy = self._population.members[number].plan.policy(own)
            with self._guard.waiting():
                self._caller.call(cohort.step, metrics, policy)

    def _write(self, table: str, cohort: Cohort, chosen: np.ndarray, columns: Columns) -> None:
        if self._logs:
            members = np.array(cohort.numbers)[chosen]
            self._logs.rows(table, cohort.step, members, {n: x[chosen] for n, x in columns.items()})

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
        first = f" (the first: {self._fleet.first_nan})" if self._fleet.first_nan else ""
        cause = members[0]["diverged"] + first
        if len(members) > 1:
            return (
                f"every member has diverged. In member 0, {cause}. "
                f"The last finite policies are in {self._path}."
            )
        return (
            f"training stopped after step {self._step:,}: {cause}. "
            f"The last finite policy is in {self._path}."
        )

    def _conclude(self, run: Run) -> None:
        members, say = run.summary["members"], self._console.say
        if len(members) > 1:
            say(ranking.table(run.summary["ranking"]))
        for line in results.describe_evaluations(members, self._population.run.monitor.stop_return):
            say(line)
        left = self._rescued or self._unfinished() or self._totals.unevaluated is not None
        more = f"; carry on with `jaxrl resume {self._path}`" if left else ""
        say(f"saved {run.summary['steps']:,} steps in {self._path}{more}")

    def _show_progress(self) -> None:
        if self._logs:
            self._logs.flush_events()
        cohorts, total = self._cohorts, None
        step = sum(cohort.step for cohort in cohorts) // len(cohorts)
        if self._population.run.steps != math.inf:
            total = sum(c.plan.steps if c.alive.any() else c.step for c in cohorts) // len(cohorts)
        latest = results.median([own.standing.latest[:, 0] for own in self._monitors.values()])
        self._console.progress(
            step,
            total,
            self._totals.rate,
            results.typical_return(cohorts),
            len(self._population.members),
            note="" if latest is None else f"evaluation {latest:.7g}",
        )

    def _open_logs(self) -> Logs:
        labels = [label(member.settings) for member in self._population.members]
        steps = {number: cohort.step for cohort in self._cohorts for number in cohort.numbers}
        logs, plan = Logs(self._path, labels, self._totals.log_sizes, steps), self._cohorts[0].plan
        if self._on_host:
            started = time.time() - self._totals.seconds
            logs.start_monitors(plan.config.env, started, info_columns(plan.env, prefix=""))
        if self._monitors:
            logs.start_table(EVALUATIONS)
        if self._keeper.actions:
            self._keeper.actions.open(logs)
        return logs

    def _copy_if_wanted(self) -> None:
        if self._hosts.exchange(self._rescue.wants_copy())[0] and self._unfinished():
            self._rescue.copy(self._logs)

    def _save(self, checkpoint: bool = True) -> Run:
        self._rescue.forget()
        return self._keeper.save(self._logs, self._about(), checkpoint)

    def _save_last_whole(self) -> bool:
        """Runs in the second thread, while the main one waits. Returns whether the run must end."""
        try:
            with self._watching_room():
                if not self._logs or not (whole := self._rescue.last_whole(self._logs)):
                    return False
                self._rescued = self._keeper.save_alone(whole, self._logs, self._about())
                for cohort, then in zip(self._cohorts, whole.cohorts, strict=True):
                    if cohort in self._unlogged and cohort.iteration == then.iteration:
                        self._log_stop(then)
                self._logs.flush_events()
            self._console.close()
            self._conclude(self._rescued)
        except Exception as error:  # the main thread raises it, if that ever wakes
            self._rescued = error
            self._console.warn(f"the run could not be saved: {error}")
        return True

    def _watching_room(self) -> contextlib.AbstractContextManager[None]:
        return files.watching_room(self._path, functools.partial(saving.advice, self._path))

    def _about(self) -> dict[str, Any]:
        return {
            "eval_seconds": round(self._eval_seconds, 3),
            "startup_seconds": round(self._startup_seconds, 3),
            "compile_seconds": round(self._compile_seconds, 3),
            "versions": hardware.versions(self._cohorts[0].plan.env_id.backend),
            "devices": [hardware.name(device) for device in self._site.devices],
            "processes": self._hosts.count,
        }
