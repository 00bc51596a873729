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

from jaxrl.errors import UsageError
from jaxrl.replay import experience
from jaxrl.runs import checkpoints, folder
from jaxrl.runs.checkpoints import Checkpoint
from jaxrl.runs.folder import Run
from jaxrl.runs.logs import Logs
from jaxrl.training import best
from jaxrl.training.cohort import Cohort
from jaxrl.training.console import Console
from jaxrl.training.exact import ActionLog
from jaxrl.training.hosts import Hosts
from jaxrl.training.interrupts import Guard
from jaxrl.training.monitor import Monitor, Standing
from jaxrl.training.population import Population
from jaxrl.training.results import Results
from jaxrl.types import PyTree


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
    cohorts: list[Cohort]  # copies, of which only the counters and reports are of use
    states: list[PyTree]
    standings: list[tuple[Cohort, Standing]]


class Keeper:
    """Every process must make the same calls. The first one reads and writes."""

    def __init__(
        self,
        population: Population,
        cohorts: Sequence[Cohort],
        monitors: Sequence[Monitor],
        hosts: Hosts,
    ) -> None:
        self._population, self._cohorts, self._monitors = population, cohorts, monitors
        self._hosts = hosts
        self.totals = Totals([0] * len(cohorts))
        self.actions = ActionLog(cohorts, hosts) if population.run.exact_resume else None
        self._damaged: dict[Path, str] = {}

    def restore(
        self, path: Path | None, first: PyTree, parks: bool, console: Console, guard: Guard
    ) -> None:
        """Starts the cohorts from the run at `path`, or else anew, from any `first` parameters."""
        saved = self._read(path, console) if path else {}
        for index, cohort in enumerate(self._cohorts):
            done = self.totals.iterations[index]
            cohort.start(done, saved.get(str(index)), parks=parks, params=first, guard=guard)
        for index, own in enumerate(self._monitors):
            own.start(saved["best"][index] if saved else None)
        if not path:
            return
        console.say(f"resuming from step {max(cohort.step for cohort in self._cohorts):,}")
        going = any(cohort.unfinished for cohort in self._cohorts)
        if going and not experience.is_complete(saved):
            off = any(cohort.forgets for cohort in self._cohorts)
            cause = "save_replay is off" if off else "only the newest checkpoint has a large one"
            console.say(
                f"the replay buffer was not saved ({cause}), so it refills for learning_starts "
                "steps before it is learnt from"
            )
        if going and self.actions:
            self.actions.replay(path, self.totals.replay, console)
        elif going and self._cohorts[0].batches[0].playing:
            console.say("these envs cannot be saved, so they start new episodes")

    def open(self, path: Path) -> None:
        """Takes over the folder, with any better policies than the checkpoint has."""
        self._path = path
        if self._hosts.first:
            for damaged in self._damaged:
                checkpoints.set_aside(damaged)
            if self._monitors:
                best.recover(path, self._standings(), self._descriptions())
        for own in self._monitors:
            own.start(self._hosts.broadcast(own.standing, own.standing))

    def save_best(self) -> None:
        if self._hosts.first:
            best.save(self._path, self._standings(), self._descriptions())

    def snapshot(self, logs: Logs | None) -> Snapshot:
        totals = dataclasses.replace(
            self.totals,
            iterations=[cohort.iteration for cohort in self._cohorts],
            log_sizes=logs.sizes() if logs else {},
            replay=self.actions.record() if self.actions else None,
        )
        return Snapshot(
            totals,
            list(map(copy.copy, self._cohorts)),
            [cohort.read(experience.emptied) for cohort in self._cohorts],
            [(cohort, jax.tree.map(np.array, now)) for cohort, now in self._standings()],
        )

    def save(self, logs: Logs | None, about: dict[str, Any], checkpoint: bool = True) -> Run:
        """`about` is the part of the summary that the driver knows."""
        began = time.monotonic()
        snapshot = self.snapshot(logs)
        if checkpoint:
            self._save_checkpoint(snapshot, logs)
        return self._save_results(snapshot, about, began, self._hosts)

    def save_alone(self, snapshot: Snapshot, logs: Logs, about: dict[str, Any]) -> Run:
        """For the first process, when it cannot wait for the others."""
        began = time.monotonic()
        self._save_checkpoint(snapshot, logs)
        return self._save_results(snapshot, about, began, Hosts())

    def _save_checkpoint(self, snapshot: Snapshot, logs: Logs | None) -> None:
        buffers = {
            f"{index}/{name}": parts
            for index, cohort in enumerate(self._cohorts)
            if cohort.saves_buffers
            for name, parts in cohort.buffers().items()
        }
        if logs:
            logs.sync()
            state = _tree(snapshot.states, [now for _, now in snapshot.standings])
            checkpoints.save(
                self._path / folder.CHECKPOINTS,
                sum(cohort.step for cohort in snapshot.cohorts) // len(snapshot.cohorts),
                Checkpoint(dataclasses.asdict(snapshot.totals), state),
                self._population.run.keep_checkpoints,
                buffers,
            )

    def _save_results(
        self, snapshot: Snapshot, about: dict[str, Any], began: float, hosts: Hosts
    ) -> Run:
        totals, cohorts, states, standings = snapshot
        params = [state.params for state in states]
        reached = Results(self._population, cohorts, params, best.scores(standings))

        def write() -> dict[str, Any]:
            reached.save_policies(self._path)
            spent: Counter[str] = sum((Counter(c.loop.seconds) for c in cohorts), Counter())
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
            return folder.write_summary(self._path, summary)

        return Run(self._path, hosts.from_first(write), reached.best_policy())

    def _standings(self) -> best.Standings:
        return [(own.cohort, own.standing) for own in self._monitors]

    def _descriptions(self) -> list[str]:
        return [member.plan.description for member in self._population.members]

    def _read(self, path: Path, console: Console) -> PyTree:
        hosts, found = self._hosts, None
        fresh = [own.fresh(own.cohort.state_shapes.params) for own in self._monitors]
        like = _tree([cohort.state_shapes for cohort in self._cohorts], fresh)
        with hosts.together():
            if hosts.first:
                found, self._damaged = checkpoints.read_latest(path / folder.CHECKPOINTS, like)
        for fault in self._damaged.values():
            console.warn(f"{fault} The run falls back to an earlier checkpoint.")
        self.totals = Totals(**hosts.exchange(found and found.record)[0])
        for cohort, iteration in zip(self._cohorts, self.totals.iterations, strict=True):
            if iteration > cohort.plan.iterations:
                raise UsageError(
                    f"steps = {cohort.plan.run.steps}, but the run has taken "
                    f"{iteration * cohort.plan.batch:,} already."
                )
        if not hosts.exchange(found and bool(jax.tree.leaves(experience.within(found.state))))[0]:
            like = experience.emptied(like)
        return hosts.broadcast(found and found.state, like)


def advice(path: Path) -> str:
    """What to tell a user whose run could not write."""
    saved = checkpoints.saved(path / folder.CHECKPOINTS)
    kept = f"The checkpoint of step {int(saved[-1].name):,} is whole. " if saved else ""
    return f"{kept}Make room, and carry on with `jaxrl resume {path}`."


def _tree(states: Sequence[PyTree], standings: Sequence[PyTree]) -> dict[str, PyTree]:
    return {str(index): state for index, state in enumerate(states)} | {"best": list(standings)}
