"""What a run saves and reads back: its checkpoints, its policies and its summary."""

import copy
import dataclasses
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.loggers.console import Console
from jaxrl.loggers.logs import Logs
from jaxrl.policy.run import Run
from jaxrl.replay import replay_state
from jaxrl.runtime.interrupts import Guard
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.storage import checkpoints, run_dir
from jaxrl.storage.checkpoints import Checkpoint
from jaxrl.training import best
from jaxrl.training.evaluator import BestPolicyState, Evaluator
from jaxrl.training.exact_resume import ActionLog
from jaxrl.training.member_group import MemberGroup
from jaxrl.training.population import Population
from jaxrl.training.summaries import Results


@dataclass
class Totals:
    """What the host counts, in Python's integers. A checkpoint's record holds these."""

    iterations: list[int]  # by cohort
    transitions: int = 0
    seconds: float = 0.0  # of training, without start-up
    log_sizes: dict[str, int] = field(default_factory=dict)
    replay: list[dict[str, Any]] | None = None  # with `exact_resume`
    unevaluated: int | None = None  # the cohort whose evaluation a signal cut short

    @property
    def rate(self) -> float | None:
        return float(f"{self.transitions / self.seconds:.7g}") if self.seconds else None


class Snapshot(NamedTuple):
    """A run between two chunks, without its replay buffers. Training on does not change it."""

    totals: Totals
    groups: list[MemberGroup]  # copies, of which only the counters and reports are of use
    states: list[PyTree]
    standings: list[tuple[MemberGroup, BestPolicyState]]


class CheckpointManager:
    """Every process must make the same calls. The first one reads and writes."""

    def __init__(
        self,
        population: Population,
        groups: Sequence[MemberGroup],
        monitors: Sequence[Evaluator],
        process_group: ProcessGroup,
    ) -> None:
        self._population, self._groups, self._monitors = population, groups, monitors
        self._process_group = process_group
        self.totals = Totals([0] * len(groups))
        self.actions = ActionLog(groups, process_group) if population.run.exact_resume else None
        self._damaged: dict[Path, str] = {}

    def restore(
        self, path: Path | None, first: PyTree, offload: bool, console: Console, guard: Guard
    ) -> None:
        """Starts the cohorts from the run at `path`, or else anew, from any `first` parameters."""
        saved = self._read(path, console) if path else {}
        for index, group in enumerate(self._groups):
            done = self.totals.iterations[index]
            group.start(done, saved.get(str(index)), offload=offload, params=first, guard=guard)
        for index, own in enumerate(self._monitors):
            own.start(saved["best"][index] if saved else None)
        if not path:
            return
        console.say(f"resuming from step {max(group.step for group in self._groups):,}")
        going = any(group.unfinished for group in self._groups)
        if going and not replay_state.is_complete(saved):
            off = any(group.omits_replay for group in self._groups)
            cause = "save_replay is off" if off else "only the newest checkpoint has a large one"
            console.say(
                f"the replay buffer was not saved ({cause}), so it refills for learning_starts "
                "steps before it is learnt from"
            )
        if going and self.actions:
            self.actions.replay(path, self.totals.replay, console)
        elif going and self._groups[0].batches[0].playing:
            console.say("these envs cannot be saved, so they start new episodes")

    def open(self, path: Path) -> None:
        """Takes over the folder, with any better policies than the checkpoint has."""
        self._path = path
        if self._process_group.is_primary:
            for damaged in self._damaged:
                checkpoints.set_aside(damaged)
            if self._monitors:
                best.recover(path, self._standings(), self._descriptions())
        for own in self._monitors:
            own.start(self._process_group.broadcast(own.standing, own.standing))

    def save_best(self) -> None:
        if self._process_group.is_primary:
            best.save(self._path, self._standings(), self._descriptions())

    def snapshot(self, logs: Logs | None) -> Snapshot:
        totals = dataclasses.replace(
            self.totals,
            iterations=[group.iteration for group in self._groups],
            log_sizes=logs.sizes() if logs else {},
            replay=self.actions.record() if self.actions else None,
        )
        return Snapshot(
            totals,
            list(map(copy.copy, self._groups)),
            [group.read(replay_state.emptied) for group in self._groups],
            [(group, jax.tree.map(np.array, now)) for group, now in self._standings()],
        )

    def save(self, logs: Logs | None, about: dict[str, Any], checkpoint: bool = True) -> Run:
        """`about` is the part of the summary that the driver knows."""
        began = time.monotonic()
        snapshot = self.snapshot(logs)
        if checkpoint:
            self._save_checkpoint(snapshot, logs)
        return self._save_results(snapshot, about, began, self._process_group)

    def save_alone(self, snapshot: Snapshot, logs: Logs, about: dict[str, Any]) -> Run:
        """For the first process, when it cannot wait for the others."""
        began = time.monotonic()
        self._save_checkpoint(snapshot, logs)
        return self._save_results(snapshot, about, began, ProcessGroup())

    def _save_checkpoint(self, snapshot: Snapshot, logs: Logs | None) -> None:
        buffers = {
            f"{index}/{name}": parts
            for index, group in enumerate(self._groups)
            if group.saves_buffers
            for name, parts in group.buffers().items()
        }
        if logs:
            logs.sync()
            state = _tree(snapshot.states, [now for _, now in snapshot.standings])
            checkpoints.save(
                self._path / run_dir.CHECKPOINTS,
                sum(group.step for group in snapshot.groups) // len(snapshot.groups),
                Checkpoint(dataclasses.asdict(snapshot.totals), state),
                self._population.run.keep_checkpoints,
                buffers,
            )

    def _save_results(
        self, snapshot: Snapshot, about: dict[str, Any], began: float, process_group: ProcessGroup
    ) -> Run:
        totals, groups, states, standings = snapshot
        params = [state.params for state in states]
        reached = Results(self._population, groups, params, best.scores(standings))

        def write() -> dict[str, Any]:
            reached.save_policies(self._path)
            spent: Counter[str] = sum((Counter(c.loop.seconds) for c in groups), Counter())
            summary = {
                "steps": reached.step,
                "transitions": totals.transitions,
                "seconds": round(totals.seconds, 3),
                "steps_per_second": totals.rate,
                "seconds_in": {name: round(seconds, 3) for name, seconds in spent.items()},
                "save_seconds": round(time.monotonic() - began, 3),
                **about,
                "members": reached.members,
                "ranking": reached.ranking,
            }
            return run_dir.write_summary(self._path, summary)

        return Run(self._path, process_group.on_primary(write), reached.best_policy())

    def _standings(self) -> best.Standings:
        return [(own.group, own.standing) for own in self._monitors]

    def _descriptions(self) -> list[str]:
        return [member.experiment.description for member in self._population.members]

    def _read(self, path: Path, console: Console) -> PyTree:
        process_group, found = self._process_group, None
        fresh = [own.fresh(own.group.state_shapes.params) for own in self._monitors]
        like = _tree([group.state_shapes for group in self._groups], fresh)
        with process_group.barrier():
            if process_group.is_primary:
                found, self._damaged = checkpoints.read_latest(path / run_dir.CHECKPOINTS, like)
        for status in self._damaged.values():
            console.warn(f"{status} The run falls back to an earlier checkpoint.")
        self.totals = Totals(**process_group.all_gather(found and found.record)[0])
        for group, iteration in zip(self._groups, self.totals.iterations, strict=True):
            if iteration > group.experiment.iterations:
                raise UsageError(
                    f"steps = {group.experiment.run.steps}, but the run has taken "
                    f"{iteration * group.experiment.steps_per_iteration:,} already."
                )
        if not process_group.all_gather(
            found and bool(jax.tree.leaves(replay_state.within(found.state)))
        )[0]:
            like = replay_state.emptied(like)
        return process_group.broadcast(found and found.state, like)


def advice(path: Path) -> str:
    """What to tell a user whose run could not write."""
    saved = checkpoints.saved(path / run_dir.CHECKPOINTS)
    kept = f"The checkpoint of step {int(saved[-1].name):,} is whole. " if saved else ""
    return f"{kept}Make room, and carry on with `jaxrl resume {path}`."


def _tree(states: Sequence[PyTree], standings: Sequence[PyTree]) -> dict[str, PyTree]:
    return {str(index): state for index, state in enumerate(states)} | {"best": list(standings)}
