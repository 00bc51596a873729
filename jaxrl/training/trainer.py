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

from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import DeviceEnv, info_columns
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import DivergenceError, EnvError
from jaxrl.loggers.console import Console
from jaxrl.loggers.logs import EVALUATIONS, METRICS, Columns, Logs
from jaxrl.policy.policy import Policy
from jaxrl.policy.run import Run
from jaxrl.replay import replay_state
from jaxrl.rollout.host import FinishedEpisode
from jaxrl.runtime import hardware
from jaxrl.runtime.interrupts import Abandoned, Guard
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.storage import files, run_dir
from jaxrl.training import checkpointing, ranking, summaries
from jaxrl.training.callbacks import Caller
from jaxrl.training.evaluator import Evaluator
from jaxrl.training.member_group import MemberGroup
from jaxrl.training.placement import DeviceResources
from jaxrl.training.population import Population, label
from jaxrl.training.rescue import Rescue
from jaxrl.training.step import describe_fault

_CHUNK_SECONDS = 0.5
CHECKPOINT_SECONDS = 300
TRAINING_PER_SAVING = 20  # seconds for each second, so that saves take under 5% of the time
_MAX_STEPS_PER_CHUNK = 2**31  # the device counts transitions modulo 2^32
_PROFILED_ITERATIONS = 3
_MAX_NAMED = 8


class Trainer:
    """One sitting of a run: from its start or a checkpoint, until it ends or is stopped.

    Every process of a run has a driver, and all take the same decisions. The first one writes, and
    calls the callbacks.
    """

    def __init__(
        self,
        population: Population,
        callbacks: Sequence[ObjectRef],
        env_resources: EnvResources,
        process_group: ProcessGroup,
        console: Console,
        launched: float,
    ) -> None:
        self._population, self._process_group, self._caller = (
            population,
            process_group,
            Caller(callbacks),
        )
        self._console, self._launched, self._env_resources = console, launched, env_resources
        self._env_failure: str | None = None
        self._groups: list[MemberGroup] = []
        self._monitors: dict[MemberGroup, Evaluator] = {}
        self._logs: Logs | None = None
        self._stopping, self._eval_seconds = False, 0.0
        self._guard = Guard()
        self._signals = self._guard.signals
        self._rescued: Run | Exception | None = None

    def start(self, resumed: Path | None, first: Policy | None) -> None:
        """Compiles, and starts the envs. Nothing is written yet."""
        members, process_group = self._population.members, self._process_group
        self._device_resources = device_resources = DeviceResources.find(
            self._population.run.devices, process_group
        )
        began = time.monotonic()
        with process_group.barrier(), self._console.explaining("compiling"):
            for numbers in self._population.groups():
                group = MemberGroup(
                    numbers, [members[n] for n in numbers], device_resources, new=not resumed
                )
                self._groups.append(group)
                if group.experiment.eval_env:
                    self._monitors[group] = Evaluator(
                        group, process_group, self._console, self._guard
                    )
            offload = device_resources.must_offload(
                resting=sum(group.resting_bytes() for group in self._groups),
                saved=sum(group.resting_bytes(replay_state.emptied) for group in self._groups),
                turns=sum(group.turns for group in self._groups),
            )
        self._compile_seconds = time.monotonic() - began
        self._console.say(device_resources.describe([group.turns for group in self._groups]))
        if not resumed and any(group.omits_replay for group in self._groups):
            self._console.say("checkpoints leave the replay buffer out, since save_replay is off")
        monitors = list(self._monitors.values())
        self._checkpoint_manager = checkpointing.CheckpointManager(
            self._population, self._groups, monitors, process_group
        )
        with self._console.explaining("reading the checkpoint" if resumed else "starting the envs"):
            self._checkpoint_manager.restore(
                resumed, first and first.params, offload, self._console, self._guard
            )
        self._totals = self._checkpoint_manager.totals
        self._rescue = Rescue(self._groups, self._checkpoint_manager, process_group, self._guard)
        self._unlogged = set(self._groups)  # those that may have trained since their last row

    def iteration_of(self, member: int) -> int:
        return next(group.iteration for group in self._groups if member in group.numbers)

    def close(self) -> None:
        for group in self._groups:
            group.close()

    def run(self, path: Path, profile: bool) -> Run:
        self._path, self._startup_seconds = path, time.monotonic() - self._launched
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._guard.deferring(self._save_last_whole))
            stack.callback(self._env_resources.close)  # before a signal ends the process
            stack.enter_context(self._watching_room())
            self._checkpoint_manager.open(path)
            if self._process_group.is_primary:
                self._logs = stack.enter_context(contextlib.closing(self._open_logs()))
            try:
                run = self._train_and_save(profile)
            except Abandoned:
                if not isinstance(self._rescued, Run):
                    raise self._rescued from None  # type: ignore[misc]
                run = self._rescued
        if self._env_failure:
            raise EnvError(self._env_failure) from self._env_resources.failure
        if self._caller.error:
            raise self._caller.error
        return run

    @property
    def _step(self) -> int:
        return max(group.step for group in self._groups)

    @property
    def _on_host(self) -> bool:
        return not isinstance(self._groups[0].experiment.env, DeviceEnv)

    def _unfinished(self) -> list[MemberGroup]:
        return [group for group in self._groups if group.unfinished]

    def _train_and_save(self, profile: bool) -> Run:
        self._copy_if_wanted()
        with contextlib.closing(self._console):
            self._clock_zero = time.monotonic() - self._totals.seconds
            if any(self._process_group.all_gather(profile)):
                self._profile()
            self._train()
        sound = any((group.alive | group.halted).any() for group in self._groups)
        run = self._save(checkpoint=sound)
        for group in filter(self._unlogged.__contains__, self._groups):
            self._unlogged.remove(group)
            self._call_back(group, *self._log_stop(group))
        if not sound:
            raise DivergenceError(self._why_none_is_left(run))
        self._conclude(run)
        return run

    def _train(self, chunks: int = -1) -> None:
        """A cohort's first chunk is one iteration, and the clock sizes the later ones.

        Where chunks end changes no result.
        """
        run, saved = self._population.run, time.monotonic()
        sizes: dict[MemberGroup, int] = {}
        group, shown, pause, halts = None, saved, 0.0, False
        self._catch_up()
        self._show_progress()
        while chunks and not self._stopping and (waiting := self._unfinished()):
            # The one that is due first, so that the order of rows does not depend on the clock.
            before, group = group, min(waiting, key=lambda group: min(group.dues()))
            if before and before is not group:
                before.loop.release()
            save_due = min(c.due(run.checkpoint_every) for c in waiting)
            first, halted, began = group.iteration, group.halted.sum(), time.monotonic()
            self._advance(group, sizes.get(group, 1))
            now, chunks = time.monotonic(), chunks - 1
            if now - shown > _CHUNK_SECONDS / 2:  # frequent rows make chunks much shorter
                self._show_progress()
                shown = now

            fits = (group.iteration - first) * _CHUNK_SECONDS / max(now - began, 1e-6)
            size = max(
                1, min(int(fits), _MAX_STEPS_PER_CHUNK // group.experiment.steps_per_iteration)
            )
            if group.experiment.env.can_fail:  # so that a failure ends the run soon
                size = 1
                self._hear_of_envs()
            wishes = self._caller.requests()
            overdue = not run.checkpoint_every and now - saved > CHECKPOINT_SECONDS
            halts |= bool(group.halted.sum() > halted)
            if (overdue or halts) and now - saved >= pause:
                wishes.append("save")
            if self._rescue.wants_copy():
                wishes.append("copy")
            said = self._process_group.all_gather([size, wishes, self._signals[:1]])
            sizes[group], wishes, _ = said[0]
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

    def _advance(self, group: MemberGroup, most: int) -> None:
        """Trains one chunk of a cohort, and does what is due at its end."""
        was_alive, began = group.alive, time.monotonic()
        log_at, eval_at, save_at = map(group.reaching, group.dues())
        stop = min(group.iteration + most, log_at, eval_at, save_at)
        with self._guard.waiting():
            transitions = group.advance(stop, clear_window=stop == log_at)
        self._env_resources.restore_generators()  # A callback must not draw from the envs'.
        self._rescue.timed(group, time.monotonic() - began)
        self._totals.transitions += transitions
        self._totals.seconds = time.monotonic() - self._clock_zero
        games = (
            self._process_group.all_gather(list(group.finished_games())) if self._on_host else []
        )
        if self._logs:
            self._logs.games(FinishedEpisode(*game) for own in games for game in own)
        if self._checkpoint_manager.actions:
            self._checkpoint_manager.actions.extend(group, self._logs)
        if len(self._population.members) > 1:
            self._warn_of_divergence(group, np.flatnonzero(was_alive & ~group.alive))

        # The row comes first, since a signal during the evaluation may end the run at once.
        self._unlogged.add(group)
        logged, arrived = group.alive & (stop == log_at), np.zeros_like(was_alive)
        if columns := self._log(group, logged):
            self._unlogged.remove(group)
        if stop == eval_at and group in self._monitors and group.alive.any():
            arrived = self._evaluate(group)
        group.halt(arrived)
        self._call_back(group, logged | arrived, columns or self._log(group, arrived))

    def _hear_of_envs(self) -> None:
        """Passes on what has happened to the Python envs of all processes."""
        env_resources = self._env_resources
        said = self._process_group.all_gather(
            [env_resources.take_warnings(), env_resources.failure and str(env_resources.failure)]
        )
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
            group = self._groups[self._totals.unevaluated]
            arrived = self._evaluate(group)
            self._stopping = self._totals.unevaluated is not None
            self._hear_of_envs()
            group.halt(arrived)
            chosen = arrived & (group.stats.sums.iterations > 0)
            self._call_back(group, chosen, self._log(group, chosen))

    def _evaluate(self, group: MemberGroup) -> np.ndarray:
        """Returns which members have now reached `stop_return`."""
        began, goal = time.monotonic(), group.experiment.run.monitor.stop_return
        params = group.read(lambda state: state.params)
        self._totals.unevaluated = self._groups.index(group)
        result = self._monitors[group].evaluate(
            params, lambda: bool(self._signals or self._env_resources.failure)
        )
        if not result:
            return np.zeros_like(group.alive)
        self._totals.unevaluated = None
        columns, improved = result
        self._write(EVALUATIONS, group, group.alive, columns)
        if improved:
            self._checkpoint_manager.save_best()
        self._eval_seconds += time.monotonic() - began
        self._totals.seconds = time.monotonic() - self._clock_zero
        return group.alive & (columns["mean"] >= (math.inf if goal is None else goal))

    def _log(self, group: MemberGroup, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Writes a row of metrics for any chosen members, and returns the columns."""
        if not chosen.any():
            return {}
        times = {"seconds": round(self._totals.seconds, 3), "steps_per_second": self._totals.rate}
        columns = summaries.window_means(group.stats.sums, info_columns(group.experiment.env))
        others = {name for own in self._groups for name in own.stats.sums.metrics}
        times |= dict.fromkeys(sorted(others - columns.keys()), math.nan)  # all share one header
        columns |= {name: np.full(len(chosen), x, float) for name, x in times.items()}
        self._write(METRICS, group, chosen, columns)
        return columns

    def _log_stop(self, group: MemberGroup) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Writes a row of the steps since the last one, and returns its members and columns.

        It comes after the checkpoint, so a resume cuts it off and logs as an unbroken run does.
        """
        stats = group.stats
        chosen = np.asarray((stats.iteration == group.iteration) & (stats.sums.iterations > 0))
        chosen = chosen & ~group.halted
        return chosen, self._log(group, chosen)

    def _call_back(
        self, group: MemberGroup, chosen: np.ndarray, columns: dict[str, np.ndarray]
    ) -> None:
        if not group.experiment.run.callbacks or not chosen.any():
            return
        params = group.read(lambda state: state.params)
        if group in self._monitors:
            columns["eval_mean"], columns["eval_std"] = self._monitors[group].standing.latest.T
        for row in np.flatnonzero(chosen) if self._process_group.is_primary else ():
            number = group.numbers[row]
            metrics = {"member": number} | {name: float(x[row]) for name, x in columns.items()}
            own = jax.tree.map(operator.itemgetter(row), params)
            policy = self._population.members[number].experiment.policy(own)
            with self._guard.waiting():
                self._caller.call(group.step, metrics, policy)

    def _write(self, table: str, group: MemberGroup, chosen: np.ndarray, columns: Columns) -> None:
        if self._logs:
            members = np.array(group.numbers)[chosen]
            self._logs.rows(table, group.step, members, {n: x[chosen] for n, x in columns.items()})

    def _profile(self) -> None:
        """Traces some iterations after the first, which pays for warming up."""
        if not self._unfinished():
            self._console.warn("the budget is spent, so there is nothing to profile.")
            return
        if any(c.experiment.iterations - c.iteration > 1 for c in self._unfinished()):
            self._train(chunks=1)
        place = self._path / run_dir.PROFILE
        with (
            jax.profiler.trace(place)
            if self._process_group.is_primary
            else contextlib.nullcontext()
        ):
            for number in range(_PROFILED_ITERATIONS):
                with jax.profiler.StepTraceAnnotation("iteration", step_num=number):
                    self._train(chunks=1)
        self._clock_zero = time.monotonic() - self._totals.seconds  # writing it is no training
        self._console.say(f"wrote a trace to {place}")

    def _warn_of_divergence(self, group: MemberGroup, rows: np.ndarray) -> None:
        for row in rows[:_MAX_NAMED]:
            member = self._population.members[group.numbers[row]]
            who = f"seed={member.seed} {label(member.settings)}".strip()
            cause = describe_fault(group.stats.status[row])
            self._console.warn(f"member {group.numbers[row]} ({who}) has stopped: {cause}.")
        if len(rows) > _MAX_NAMED:
            self._console.warn(f"so have {len(rows) - _MAX_NAMED:,} more; see summary.json.")

    def _why_none_is_left(self, run: Run) -> str:
        members = run.summary["members"]
        first = (
            f" (the first: {self._env_resources.first_nan})"
            if self._env_resources.first_nan
            else ""
        )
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
        for line in summaries.describe_evaluations(
            members, self._population.run.monitor.stop_return
        ):
            say(line)
        left = self._rescued or self._unfinished() or self._totals.unevaluated is not None
        more = f"; carry on with `jaxrl resume {self._path}`" if left else ""
        say(f"saved {run.summary['steps']:,} steps in {self._path}{more}")

    def _show_progress(self) -> None:
        if self._logs:
            self._logs.flush_events()
        groups, total = self._groups, None
        step = sum(group.step for group in groups) // len(groups)
        if self._population.run.steps != math.inf:
            total = sum(c.experiment.steps if c.alive.any() else c.step for c in groups) // len(
                groups
            )
        latest = summaries.median([own.standing.latest[:, 0] for own in self._monitors.values()])
        self._console.progress(
            step,
            total,
            self._totals.rate,
            summaries.typical_return(groups),
            len(self._population.members),
            note="" if latest is None else f"evaluation {latest:.7g}",
        )

    def _open_logs(self) -> Logs:
        labels = [label(member.settings) for member in self._population.members]
        steps = {number: group.step for group in self._groups for number in group.numbers}
        logs, experiment = (
            Logs(self._path, labels, self._totals.log_sizes, steps),
            self._groups[0].experiment,
        )
        if self._on_host:
            started = time.time() - self._totals.seconds
            logs.start_monitors(
                experiment.config.env, started, info_columns(experiment.env, prefix="")
            )
        if self._monitors:
            logs.start_table(EVALUATIONS)
        if self._checkpoint_manager.actions:
            self._checkpoint_manager.actions.open(logs)
        return logs

    def _copy_if_wanted(self) -> None:
        if self._process_group.all_gather(self._rescue.wants_copy())[0] and self._unfinished():
            self._rescue.copy(self._logs)

    def _save(self, checkpoint: bool = True) -> Run:
        self._rescue.forget()
        return self._checkpoint_manager.save(self._logs, self._about(), checkpoint)

    def _save_last_whole(self) -> bool:
        """Runs in the second thread, while the main one waits. Returns whether the run must end."""
        try:
            with self._watching_room():
                if not self._logs or not (whole := self._rescue.last_whole(self._logs)):
                    return False
                self._rescued = self._checkpoint_manager.save_alone(
                    whole, self._logs, self._about()
                )
                for group, then in zip(self._groups, whole.groups, strict=True):
                    if group in self._unlogged and group.iteration == then.iteration:
                        self._log_stop(then)
                self._logs.flush_events()
            self._console.close()
            self._conclude(self._rescued)
        except Exception as error:  # the main thread raises it, if that ever wakes
            self._rescued = error
            self._console.warn(f"the run could not be saved: {error}")
        return True

    def _watching_room(self) -> contextlib.AbstractContextManager[None]:
        return files.watching_room(self._path, functools.partial(checkpointing.advice, self._path))

    def _about(self) -> dict[str, Any]:
        return {
            "eval_seconds": round(self._eval_seconds, 3),
            "startup_seconds": round(self._startup_seconds, 3),
            "compile_seconds": round(self._compile_seconds, 3),
            "versions": hardware.versions(self._groups[0].experiment.env_id.backend_name),
            "devices": [hardware.name(device) for device in self._device_resources.devices],
            "processes": self._process_group.count,
        }
