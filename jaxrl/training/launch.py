"""What a run does between chunks: it logs, evaluates, calls back, saves, and at last ends."""

import contextlib
import functools
import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.config.user_code import ObjectRef
from jaxrl.engine.member_group import MemberGroup
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import DivergenceError, EnvError
from jaxrl.loggers.base import Logger
from jaxrl.loggers.console import Console
from jaxrl.loggers.logger_set import LoggerSet
from jaxrl.policy.run import Run
from jaxrl.runtime import hardware
from jaxrl.runtime.interrupts import Abandoned, Guard
from jaxrl.storage import files, run_dir
from jaxrl.training import checkpointing, messages, outer_loop
from jaxrl.training.callbacks import Callbacks
from jaxrl.training.checkpointing import RunFolder, SaveTimer
from jaxrl.training.outer_loop import Chunk, OuterLoop
from jaxrl.training.reporter import Reporter
from jaxrl.training.rescue import Rescue
from jaxrl.training.run_state import RunState

_PROFILED_ITERATIONS = 3


class Launch:
    """Takes a run from its beginning or a checkpoint, until it ends or is stopped.

    Every process of a run has one, and all take the same decisions. Only the primary process
    writes, and calls loggers and callbacks. Each mask has an entry for each member of a group.

    Args:
        run: The run, ready to train.
        path: Its folder, which it takes over.
        loggers: The user's loggers, not yet started.
        callbacks: The user's callbacks, already loaded.
        env_resources: What the run's Python envs share. `train` closes it.
        console: Receives notices and warnings.
        guard: Defers signals. The groups tell it when they donate a state.
        launched: When the user asked for the run, by `time.monotonic`.
    """

    def __init__(
        self,
        run: RunState,
        path: Path,
        loggers: Sequence[Logger],
        callbacks: Sequence[ObjectRef],
        env_resources: EnvResources,
        console: Console,
        guard: Guard,
        launched: float,
    ) -> None:
        self._run = run
        self._path = path
        is_primary = run.process_group.is_primary
        is_debugged = run.groups[0].experiment.algorithm.context.debugging.eager_updates
        self._loggers = (
            LoggerSet.for_run(loggers, console, is_debugged) if is_primary else LoggerSet({})
        )
        self._env_resources = env_resources
        self._console = console
        self._guard = guard
        self._loop = OuterLoop(env_resources, run.process_group, console, path, guard.waiting)
        self._evaluators = {evaluator.group: evaluator for evaluator in run.evaluators}
        with self._naming_a_full_disk():
            self._folder = RunFolder(path, run, self._loggers)
            self._callbacks = Callbacks(callbacks, run, self._folder.logs, guard.waiting)
        self._reporter = Reporter(self._loggers, run)
        self._rescue = Rescue(run, self._folder, guard)
        self._rescued: Run | Exception | None = None  # What the second thread's save came to.
        self._unlogged = set(run.groups)  # These may have trained since their last row.
        self._is_stopping = False
        self._has_hinted = False
        self._eval_seconds = 0.0
        self._startup_seconds = time.monotonic() - launched
        self._clock_zero = time.monotonic() - run.totals.seconds

    def train(self, profile: bool) -> Run:
        """Trains until the budget is spent or something stops the run, and saves it.

        A signal, a divergence, or the error of an env, a callback or a user's logger is raised
        only after the run has been saved.
        """
        with contextlib.ExitStack() as stack:
            # On leaving, this delivers any signal, which may end the process. So it goes last.
            stack.enter_context(self._guard.deferring(self._save_in_second_thread))
            stack.callback(self._env_resources.close)
            stack.enter_context(self._naming_a_full_disk())
            stack.callback(self._loggers.close)
            self._reporter.start(self._path)
            try:
                self._begin(profile)
                self._train_chunks()
                result = self._end()
            except Abandoned:
                if not isinstance(self._rescued, Run):
                    raise self._rescued from None  # type: ignore[misc]
                result = self._rescued
        if self._loop.env_failure:
            raise EnvError(self._loop.env_failure) from self._env_resources.failure
        error = self._callbacks.error or self._loggers.error
        if error:
            raise error
        return result

    def _begin(self, profile: bool) -> None:
        """Makes up for what a signal cut short, then evaluates at step 0 and profiles if asked."""
        totals = self._run.totals
        self._copy_if_wanted()
        self._restart_clock()
        if totals.unevaluated is not None:
            group = self._run.groups[totals.unevaluated]
            reached_goal = self._evaluate(group) & (group.stats.sums.iterations > 0)
            columns = self._reporter.write_train(group, reached_goal)
            self._callbacks.queue(group, reached_goal, columns)
            self._is_stopping = totals.unevaluated is not None
        for evaluator in self._run.evaluators:
            if evaluator.is_due_at_start and not self._is_stopping:
                self._evaluate(evaluator.group)
                self._is_stopping = totals.unevaluated is not None
        if totals.queued_rows and not self._is_stopping:
            self._callbacks.call_queued()
            self._is_stopping = "stop" in self._agree(SaveTimer(periodic=False))
        if any(self._run.process_group.all_gather(profile)):
            self._profile()

    def _train_chunks(self, max_chunks: int | None = None) -> None:
        """Goes through the outer loop, and after each chunk stops or saves if that is due."""
        run = self._run
        timer = SaveTimer(periodic=not run.population.run.checkpoint_every)
        save_step = self._next_save_step()
        self._reporter.show_progress()
        shown = time.monotonic()
        chunks = self._loop.chunks([] if self._is_stopping else run.groups)
        for chunk in itertools.islice(chunks, max_chunks):
            if self._record(chunk).any():
                timer.request()  # A member that has reached `stop_return` has its final policy.
            self._rescue.note_chunk(chunk.group, chunk.seconds)
            if time.monotonic() - shown > outer_loop.CHUNK_SECONDS / 2:  # Rows may be frequent.
                self._reporter.show_progress()
                shown = time.monotonic()
            requests = self._agree(timer)
            self._is_stopping = "stop" in requests
            if self._is_stopping or not run.unfinished:
                break
            if "save" in requests or all(group.step >= save_step for group in run.unfinished):
                began = time.monotonic()
                self._save()
                timer.saved(time.monotonic() - began)
                self._copy_if_wanted()
            elif "copy" in requests:
                self._rescue.copy()
            save_step = self._next_save_step()
        self._reporter.show_progress()

    def _record(self, chunk: Chunk) -> np.ndarray:
        """Logs, evaluates and calls back as far as is due. Returns who reached `stop_return`."""
        group, population = chunk.group, self._run.population
        self._run.totals.transitions += chunk.transitions
        self._read_clock()
        self._reporter.write_episodes(group)
        if self._folder.actions:
            self._folder.actions.extend(group)
        if len(population.members) > 1:
            for text in messages.diverged(population, group, chunk.diverged):
                self._console.warn(text)
        if not self._has_hinted and (hint := messages.no_episode(group)):
            self._console.say(hint)
            self._has_hinted = True

        # The row comes first, since a signal during the evaluation may end the run at once.
        logged = group.alive & chunk.row_is_due
        columns = self._reporter.write_train(group, logged, chunk.metrics)
        self._callbacks.queue(group, logged, columns)
        if logged.any():
            self._unlogged.discard(group)
        else:
            self._unlogged.add(group)
        reached_goal = np.zeros_like(logged)
        if chunk.evaluation_is_due and group in self._evaluators and group.alive.any():
            reached_goal = self._evaluate(group)
        if not logged.any():
            columns = self._reporter.write_train(group, reached_goal, chunk.metrics)
            self._callbacks.queue(group, reached_goal, columns)
        if self._run.totals.unevaluated is None:  # Otherwise they wait for it until the resume.
            self._callbacks.call_queued()
        return reached_goal

    def _evaluate(self, group: MemberGroup) -> np.ndarray:
        """Evaluates a group, and stops and returns the members that have reached `stop_return`."""
        began = time.monotonic()
        self._run.totals.unevaluated = self._run.groups.index(group)
        result = self._loop.evaluate(self._evaluators[group], lambda: bool(self._guard.signals))
        if result is None:
            return np.zeros_like(group.alive)
        self._run.totals.unevaluated = None
        self._reporter.write_eval(group, result.columns)
        if result.improved:
            self._folder.save_best()
        self._eval_seconds += time.monotonic() - began
        self._read_clock()
        stop_return = group.experiment.run.evaluation.stop_return
        if stop_return is None or group.iteration == 0:
            return np.zeros_like(group.alive)
        reached_goal = group.alive & (result.columns["mean"] >= stop_return)
        group.stop_early(reached_goal)
        return reached_goal

    def _agree(self, timer: SaveTimer) -> set[str]:
        """Returns the primary process's requests to "stop", "save" or "copy".

        A signal to any process stops them all.
        """
        requests = self._callbacks.take_requests()
        if self._loop.env_failure or self._loggers.error:
            requests.add("stop")
        if timer.is_due():
            requests.add("save")
        if self._rescue.wants_copy():
            requests.add("copy")
        by_process = self._run.process_group.all_gather([list(requests), self._guard.signals[:1]])
        requests = set(by_process[0][0])
        signals = [number for _, numbers in by_process for number in numbers]
        if signals:
            self._guard.signals.extend(signals)  # Every process then ends in the same way.
            requests.add("stop")
        return requests

    def _profile(self) -> None:
        """Traces a few iterations. The first is left out, since it pays for warming up."""
        if not self._run.unfinished:
            self._console.warn("the budget is spent, so there is nothing to profile.")
            return
        if any(x.experiment.iterations - x.iteration > 1 for x in self._run.unfinished):
            self._train_chunks(1)
        folder = self._path / run_dir.PROFILE
        with contextlib.ExitStack() as stack:
            if self._run.process_group.is_primary:
                stack.enter_context(jax.profiler.trace(folder))
            for number in range(_PROFILED_ITERATIONS):
                with jax.profiler.StepTraceAnnotation("iteration", step_num=number):
                    self._train_chunks(1)
        self._restart_clock()
        self._console.say(f"wrote a trace to {folder}")

    def _end(self) -> Run:
        """Saves the run, and writes a row for the steps since each member's last one.

        Those rows come after the checkpoint. A resume then cuts them off, and goes on to log and
        to adjust exactly as an uninterrupted run does.
        """
        groups = self._run.groups
        any_finite = any((group.alive | group.stopped_early).any() for group in groups)
        result = self._save(checkpoint=any_finite)
        for group in (group for group in groups if group in self._unlogged):
            self._unlogged.remove(group)
            mask = _has_unlogged_steps(group)
            self._callbacks.call(group, mask, self._reporter.write_train(group, mask))
        self._loggers.finish(result.summary)
        if not any_finite:
            raise DivergenceError(messages.all_diverged(result, self._env_resources.first_nan))
        self._conclude(result)
        return result

    def _conclude(self, result: Run) -> None:
        run = self._run
        unfinished = bool(self._rescued or run.unfinished or run.totals.unevaluated is not None)
        stop_return = run.population.run.evaluation.stop_return
        for line in messages.conclusion(result, stop_return, unfinished):
            self._console.say(line)

    def _next_save_step(self) -> float:
        interval = self._run.population.run.checkpoint_every
        return min((group.next_multiple(interval) for group in self._run.unfinished), default=0)

    def _copy_if_wanted(self) -> None:
        is_wanted = self._run.process_group.all_gather(self._rescue.wants_copy())[0]
        if is_wanted and self._run.unfinished:
            self._rescue.copy()

    def _save(self, checkpoint: bool = True) -> Run:
        self._rescue.forget()
        return self._folder.save(self._launch_summary(), checkpoint)

    def _save_in_second_thread(self) -> bool:
        """Saves the last whole iteration while the main thread is stuck: see `Guard.deferring`."""
        if not self._run.process_group.is_primary:
            return False
        try:
            with self._naming_a_full_disk():
                snapshot = self._rescue.last_whole()
                if snapshot is None:
                    return False
                # The process may end without the main thread ever waking to close the loggers.
                with contextlib.closing(self._loggers):
                    self._rescued = self._folder.save_alone(snapshot, self._launch_summary())
                    for group, copy in zip(self._run.groups, snapshot.groups, strict=True):
                        if group in self._unlogged and group.iteration == copy.iteration:
                            self._reporter.write_train(copy, _has_unlogged_steps(copy))
                    self._loggers.finish(self._rescued.summary)
            self._conclude(self._rescued)
        except Exception as error:  # The main thread raises it, if it ever wakes.
            self._rescued = error
            self._console.warn(f"the run could not be saved: {error}")
        return True

    def _restart_clock(self) -> None:
        """Leaves the time since the last chunk out of the run's training time."""
        self._clock_zero = time.monotonic() - self._run.totals.seconds

    def _read_clock(self) -> None:
        self._run.totals.seconds = time.monotonic() - self._clock_zero

    def _naming_a_full_disk(self) -> contextlib.AbstractContextManager[None]:
        return files.watching_room(self._path, functools.partial(checkpointing.advice, self._path))

    def _launch_summary(self) -> dict[str, Any]:
        """Returns the entries of `summary.json` that describe this launch."""
        run = self._run
        return {
            "eval_seconds": round(self._eval_seconds, 3),
            "startup_seconds": round(self._startup_seconds, 3),
            "compile_seconds": round(run.compile_seconds, 3),
            "versions": hardware.versions(run.groups[0].experiment.env_id.backend_name),
            "devices": [hardware.name(device) for device in run.devices.devices],
            "processes": run.process_group.count,
        }


def _has_unlogged_steps(group: MemberGroup) -> np.ndarray:
    """Returns the mask of members that trained to the end, and since their last row."""
    stats = group.stats
    trained = (stats.iteration == group.iteration) & (stats.sums.iterations > 0)
    return np.asarray(trained & ~group.stopped_early)
