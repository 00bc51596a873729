"""Members that share a program, trained in equal batches that take turns on the devices."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxrl import keys, xla
from jaxrl.collect.host import Game, Trail
from jaxrl.layout import BY_MEMBER, SHARED, size_in_bytes
from jaxrl.replay import experience
from jaxrl.runs import files
from jaxrl.runs.folder import import_writers
from jaxrl.training import warm_start
from jaxrl.training.interrupts import Guard
from jaxrl.training.iteration import HALTED, Report, Training, Window
from jaxrl.training.loops import STATE_SPECS, Batch, HostLoop, make_loop
from jaxrl.training.placement import Site
from jaxrl.training.population import Member
from jaxrl.types import Demonstrations, PyTree, with_expert

_LEAST_STEPS_PER_ROW = 2**10
_MOST_ITERATIONS_PER_ROW = 2**14  # so that the float32 sums of a row keep their digits


class Cohort:
    """What it takes and returns is in NumPy, with a leading axis for all its members.

    Copies of the last member fill up the last batch, and their results are dropped.
    """

    report: Report

    def __init__(
        self, numbers: list[int], members: Sequence[Member], site: Site, new: bool = False
    ) -> None:
        """Compiles, for as many members at once as fit in memory.

        A `new` cohort starts at the first iteration, so it may build its envs in the meantime.
        """
        self.numbers, self.plan, self.iteration = numbers, members[0].plan, 0
        self.layout = site.layout(self.plan, len(members))
        self.batches: list[Batch] = []
        self.roots = keys.roots([member.seed for member in members])
        agents = (with_expert(member.plan.agent, Demonstrations()) for member in members)
        self._agents = jax.tree.map(lambda *x: np.array(x, np.float32), *agents)

        agent, used = self.plan.agent, self.plan.config.settings
        site.require(size_in_bytes(agent.job.expert), "the expert's data", "Set max_trajectories.")
        if "buffer_size" in used:
            buffers = experience.within(jax.eval_shape(lambda: agent.init(jax.random.key(0))))
            site.require(size_in_bytes(buffers), "the replay buffer", "Lower buffer_size.")
        with contextlib.ExitStack() as stack:
            self._compile(site, new, stack)
            self._closing = stack.pop_all()

    def _compile(self, site: Site, new: bool, stack: contextlib.ExitStack) -> None:
        layout, members = self.layout, len(self.numbers)
        each = layout.share(members)
        width, tried = site.first_width(layout, self.plan, members), 0
        while width != tried:
            self.size, tried = width * layout.member_shards, width
            fixed = self._part(self._agents), self._part(self.roots), self.plan.agent.job.expert
            self.loop = make_loop(self.plan.env, layout, fixed, early=new and each == 1)
            stack.callback(self.loop.close)
            window = (self.loop.lowered[0].out_info[0].report.window, BY_MEMBER)
            clear = layout.lower(_cleared, window, out=(BY_MEMBER,))
            programs = xla.compile_all(clear, *self.loop.lowered, meanwhile=self._while_compiling)
            needed = max(map(xla.footprint, programs))
            width = site.narrowed(each, width, needed)
        sizes = (
            "num_envs",
            "rollout_length",
            "hidden",
            "buffer_size",
            "batch_size",
            "max_trajectories",
        )
        used = self.plan.config.settings
        fix = f"Lower one of {', '.join(name for name in sizes if name in used)}"
        fix += ", or raise minibatches." if "minibatches" in used else "."
        site.require(needed, "one step of this run", fix)
        threads = min(site.threads(self.plan, needed), self.turns)
        self._threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._clear, self._init, *others = programs
        self.loop.use(others)

    @property
    def step(self) -> int:
        return self.iteration * self.plan.batch

    @property
    def turns(self) -> int:
        """How many batches there are."""
        return -(-len(self.numbers) // self.size)

    @property
    def alive(self) -> np.ndarray:
        """Which members have neither diverged nor been halted."""
        return np.asarray(self.report.fault[:, 0] < 0)

    @property
    def halted(self) -> np.ndarray:
        return np.asarray(self.report.fault[:, 0] == HALTED)

    @property
    def unfinished(self) -> bool:
        return self.iteration < self.plan.iterations and bool(self.alive.any())

    @property
    def state_shapes(self) -> Training:
        """Those of what a checkpoint holds."""
        size = len(self.numbers)
        of_batch = experience.lasting(self._init.out_info[0])
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), of_batch)

    @property
    def forgets(self) -> bool:
        """Whether checkpoints leave a replay buffer out."""
        return not all(own.saved for own in experience.within(self._init.out_info))

    @property
    def saves_buffers(self) -> bool:
        return any(own.saved for own in experience.within(self._init.out_info))

    def resting_bytes(self, pick: Callable[[Training], PyTree] = lambda state: state) -> int:
        """What a part of the states of all batches takes of a device's memory."""
        return size_in_bytes(pick(self._init.out_info[0]), on_one_device=True) * self.turns

    def due(self, every: int | None) -> float:
        """The next multiple of `every` steps."""
        return math.inf if every is None else (self.step // every + 1) * every

    def dues(self) -> tuple[float, float, float]:
        """The steps from which the next row of metrics, evaluation and checkpoint are due."""
        run = self.plan.run
        row = self.due(run.log_every or self._usual_row_interval())
        return row, self.due(run.monitor.eval_every), self.due(run.checkpoint_every)

    def reaching(self, step: float) -> int:
        """The iteration that reaches a step, or else the last one."""
        return -(-int(min(step, self.plan.steps)) // self.plan.batch)

    def start(
        self,
        iteration: int,
        saved: Training | None,
        *,
        parks: bool,
        params: PyTree = None,
        guard: Guard | None = None,
    ) -> None:
        """With `parks`, states wait in the host's memory between their turns.

        With `params`, every member starts from that policy. With `exact_resume`, the envs start as
        they did at first, for `replay` to bring them up to `iteration`.
        """
        self.iteration, self._parks, reports = iteration, parks, []
        exact = self.plan.run.exact_resume
        expert = self.layout.put(self.plan.agent.job.expert, SHARED)
        changes = (
            [] if saved else warm_start.changes(self.plan.agent, self.plan.config.settings, params)
        )
        for index in range(self.turns):
            agents, roots = self._part((self._agents, self.roots), index)
            playing = self.loop.start_envs(roots, 0 if exact else iteration)
            if playing and exact:
                playing.trail = Trail(np.zeros(self.size, np.uint64))
            agents, roots = self.layout.put((agents, roots), BY_MEMBER)
            if saved is None:
                (state,) = self._init(agents, roots, expert)
                state = self._begun(state, changes) if changes else state
            else:
                state = self.layout.put(self._part(saved, index), STATE_SPECS)
                if not experience.is_complete(state):
                    state = experience.completed(state, *self._init(agents, roots, expert))
            batch = Batch(agents, roots, expert, state, playing, guard or Guard())
            self.batches.append(batch)
            reports.append(self._end_turn(batch))
        for batch in self.batches:
            if batch.playing:
                batch.playing.wait_until_ready()
        self.report = self._joined(reports)

    def advance(self, stop: int, clear_window: bool) -> int:
        """Trains up to iteration `stop`, reads `report`, and returns the transitions taken."""

        def turn(batch: Batch) -> Report:
            if self._parks:
                batch.state = self.layout.put(batch.state, STATE_SPECS)
            self.loop.advance(batch, self.iteration, stop)
            return self._end_turn(batch, clear_window)

        reports = list((self._threads.map if self._threads else map)(turn, self.batches))
        before, self.report, self.iteration = self.report, self._joined(reports), stop
        if not self.alive.any():
            self.iteration = int(self.report.iteration.max())
        return int((self.report.transitions - before.transitions).sum(dtype=np.uint64))

    def halt(self, rows: np.ndarray) -> None:
        """From now on the policies and reports of these members stay as they are."""
        if not rows.any():
            return
        fault = self.report.fault.copy()
        fault[rows] = HALTED, -1
        self.report = self.report._replace(fault=fault)
        for index, batch in enumerate(self.batches):
            own = self._part(fault, index)
            own = own if self._parks else self.layout.put(own, BY_MEMBER)
            batch.state = batch.state._replace(report=batch.state.report._replace(fault=own))

    def taken_actions(self) -> list[PyTree]:
        """With `exact_resume`, those of each rollout since the last call."""
        trails = self._trails()
        taken = [self._joined(list(x)) for x in zip(*(t.actions for t in trails), strict=True)]
        for trail in trails:
            trail.actions.clear()
        return taken

    def digests(self) -> np.ndarray:
        """With `exact_resume`, each member's checksum of what this process's envs have shown."""
        return self._joined([trail.digests for trail in self._trails()])

    def replay(self, actions: PyTree, iteration: int) -> None:
        """Steps the envs through one of the results of `taken_actions`."""
        assert isinstance(self.loop, HostLoop)
        for index, batch in enumerate(self.batches):
            assert batch.playing
            self.loop.replay(batch.playing, self._part(actions, index), iteration)

    def finished_games(self) -> Iterator[Game]:
        """The games that this process has seen end since the last call, by the run's numbers."""
        for index, batch in enumerate(self.batches):
            if batch.playing:
                games, batch.playing.games = batch.playing.games, []
                for game in games:
                    own = index * self.size + game.member
                    if own < len(self.numbers) and game.row <= self._rows_learnt(own):
                        yield game._replace(member=self.numbers[own])

    def read(self, pick: Callable[[Training], PyTree]) -> PyTree:
        """A part of the state. Every process must make the same call."""
        parts = [pick(batch.state) for batch in self.batches]
        return self._joined(parts if self._parks else [self.layout.get(part) for part in parts])

    def buffers(self) -> dict[str, list[np.ndarray]]:
        """The arrays of the saved replay buffers by their names, with a piece for each batch.

        On a CPU they share the states' memory. Every process must make the same call.
        """
        found: dict[str, list[np.ndarray]] = {}
        for index, batch in enumerate(self.batches):
            own = experience.saved_buffers(batch.state)
            for name, x in files.named(own if self._parks else self.layout.get(own)).items():
                found.setdefault(name, []).append(x[: len(self.numbers) - index * self.size])
        return found

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        self._closing.close()

    def _usual_row_interval(self) -> int:
        """A hundredth of the budget, but early in a run at most an eighth of the steps so far."""
        plan = self.plan
        share = max(plan.batch, min(plan.run.steps, plan.steps) // 100)
        early = max(_LEAST_STEPS_PER_ROW, 2 ** self.step.bit_length() // 16)
        return min(share, early, _MOST_ITERATIONS_PER_ROW * plan.batch)

    def _while_compiling(self) -> None:
        self.loop.start_early()
        import_writers()

    def _begun(self, state: Training, changes: Sequence[Callable[[PyTree], PyTree]]) -> Training:
        own = self.layout.get(state.params)
        for change in changes:
            own = change(own)
        new = jax.tree.map(np.array, self.layout.get(experience.emptied(state)))
        new = new._replace(agent=self.plan.agent.adopt(new.agent, own), params=own)
        return experience.completed(self.layout.put(new, STATE_SPECS), state)

    def _trails(self) -> list[Trail]:
        return [b.playing.trail for b in self.batches if b.playing and b.playing.trail]

    def _end_turn(self, batch: Batch, clear_window: bool = False) -> Report:
        report: Report = self.layout.get(batch.state.report)
        if clear_window:
            (empty,) = self._clear(batch.state.report.window)
            batch.state = batch.state._replace(report=batch.state.report._replace(window=empty))
        if self._parks:
            batch.state = self.layout.get(batch.state)
        return report

    def _rows_learnt(self, own: int) -> int:
        return int(self.report.iteration[own]) * self.plan.agent.rollout_length

    def _part(self, tree: PyTree, index: int = 0) -> PyTree:
        rows = np.arange(index * self.size, (index + 1) * self.size)
        if rows[-1] < len(self.numbers):  # a view, since a replay buffer is too large to copy
            return jax.tree.map(lambda x: x[rows[0] : rows[-1] + 1], tree)
        return jax.tree.map(lambda x: x.take(rows, 0, mode="clip"), tree)

    def _joined(self, parts: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(self.numbers)], *parts)


def _cleared(window: Window) -> tuple[Window]:
    return (jax.tree.map(jax.numpy.zeros_like, window),)
