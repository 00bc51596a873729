"""Members that share a program, trained in equal batches that take turns on the devices."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl import keys, xla
from jaxrl.collect.host import Game
from jaxrl.layout import BY_MEMBER
from jaxrl.runs.folder import import_writers
from jaxrl.training import placement
from jaxrl.training.iteration import Report, Training
from jaxrl.training.loops import STATE_SPECS, Batch, make_loop
from jaxrl.training.population import Member
from jaxrl.types import PyTree


class Cohort:
    """What it takes and returns is in NumPy, with a leading axis for all its members.

    Copies of the last member fill up the last batch, and their results are dropped.
    """

    report: Report

    def __init__(self, numbers: list[int], members: Sequence[Member], devices: list[Any]) -> None:
        """Compiles, for as many members at once as fit in memory."""
        self.numbers, self.plan, self.iteration = numbers, members[0].plan, 0
        self.layout = layout = placement.choose_layout(devices, self.plan, len(members))
        self._batches: list[Batch] = []
        self._roots = keys.roots([member.seed for member in members])
        agents = (member.plan.agent for member in members)
        self._agents = jax.tree.map(lambda *x: np.array(x, np.float32), *agents)

        width, tried = placement.choose_width(layout, self.plan, len(members)), 0
        while width != tried:
            self.size, tried = width * layout.member_shards, width
            self.loop = make_loop(self.plan.env, layout, *self._part((self._agents, self._roots)))
            programs = xla.compile_all(*self.loop.lowered, meanwhile=import_writers)
            needed = placement.in_memory(layout, max(map(xla.footprint, programs)))
            width = placement.narrowed(layout, len(members), width, needed)
        fix = "Lower num_envs, rollout_length or hidden, or raise minibatches."
        xla.require_memory(needed, "one step of this run", fix)
        self._init = programs[0]
        self.loop.use(programs[1:])

    @property
    def step(self) -> int:
        return self.iteration * self.plan.batch

    @property
    def batches(self) -> int:
        return -(-len(self.numbers) // self.size)

    @property
    def alive(self) -> np.ndarray:
        """Which members have not diverged."""
        return self.report.fault[:, 0] < 0

    @property
    def state_shapes(self) -> Training:
        size = len(self.numbers)
        of_batch = self._init.out_info[0]
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), of_batch)

    @property
    def resting_bytes(self) -> int:
        """What the states of all batches take of a device's memory."""
        leaves = jax.tree.leaves(self._init.out_info)
        one = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
        return placement.in_memory(self.layout, one * self.batches)

    def due(self, every: int | None) -> float:
        """The next multiple of `every` steps."""
        return math.inf if every is None else (self.step // every + 1) * every

    def next_due(self) -> float:
        """The step from which the next row of metrics or the next checkpoint is due."""
        return min(map(self.due, (self.plan.run.log_every, self.plan.run.checkpoint_every)))

    def reaching(self, every: int | None) -> int:
        """The iteration that reaches the next multiple of `every` steps, or else the last one."""
        return -(-int(min(self.due(every), self.plan.steps)) // self.plan.batch)

    def start(self, iteration: int, saved: Training | None, *, parks: bool) -> None:
        """With `parks`, states wait in the host's memory between their turns."""
        self.iteration, self._parks, reports = iteration, parks, []
        for index in range(self.batches):
            agents, roots = self._part((self._agents, self._roots), index)
            fixed = self.layout.put((agents, roots), BY_MEMBER)
            if saved is None:
                (state,) = self._init(*fixed)
            else:
                state = self.layout.put(self._part(saved, index), STATE_SPECS)
            batch = Batch(*fixed, state, self.loop.start_envs(roots, iteration))
            self._batches.append(batch)
            reports.append(self._end_turn(batch))
        self.report = self._joined(reports)

    def advance(self, stop: int, clear_window: bool) -> int:
        """Trains up to iteration `stop`, reads `report`, and returns the transitions taken."""
        reports = []
        for batch in self._batches:
            if self._parks:
                batch.state = self.layout.put(batch.state, STATE_SPECS)
            self.loop.advance(batch, self.iteration, stop)
            reports.append(self._end_turn(batch, clear_window))
        before, self.report, self.iteration = self.report, self._joined(reports), stop
        if not self.alive.any():
            self.iteration = int(self.report.iteration.max())
        return int((self.report.transitions - before.transitions).sum(dtype=np.uint64))

    def finished_games(self) -> Iterator[Game]:
        """The games that this process has seen end since the last call, by the run's numbers."""
        for index, batch in enumerate(self._batches):
            if batch.playing:
                games, batch.playing.games = batch.playing.games, []
                for game in games:
                    own = index * self.size + game.member
                    if own < len(self.numbers) and game.row <= self._rows_learnt(own):
                        yield game._replace(member=self.numbers[own])

    def read(self, pick: Callable[[Training], PyTree]) -> PyTree:
        """A part of the state. Every process must make the same call."""
        parts = [pick(batch.state) for batch in self._batches]
        return self._joined(parts if self._parks else [self.layout.get(part) for part in parts])

    def close(self) -> None:
        for batch in self._batches:
            if batch.playing:
                batch.playing.envs.close()

    def _end_turn(self, batch: Batch, clear_window: bool = False) -> Report:
        report: Report = self.layout.get(batch.state.report)
        if clear_window:
            empty = self.layout.put(jax.tree.map(np.zeros_like, report.window), BY_MEMBER)
            batch.state = batch.state._replace(report=batch.state.report._replace(window=empty))
        if self._parks:
            batch.state = self.layout.get(batch.state)
        return report

    def _rows_learnt(self, own: int) -> int:
        return int(self.report.iteration[own]) * self.plan.agent.rollout_length

    def _part(self, tree: PyTree, index: int = 0) -> PyTree:
        rows = np.arange(index * self.size, (index + 1) * self.size)
        return jax.tree.map(lambda x: x.take(rows, 0, mode="clip"), tree)

    def _joined(self, parts: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(self.numbers)], *parts)
