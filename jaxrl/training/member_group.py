"""Members that share a program, trained in equal batches that take turns on the devices."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.context import Demonstrations, with_expert
from jaxrl.core.types import PyTree
from jaxrl.replay import replay_state
from jaxrl.rollout.host import ActionHistory, FinishedEpisode
from jaxrl.runtime import xla
from jaxrl.runtime.interrupts import Guard
from jaxrl.runtime.mesh import BY_MEMBER, SHARED, size_in_bytes
from jaxrl.storage import files
from jaxrl.storage.run_dir import import_writers
from jaxrl.training import warm_start
from jaxrl.training.loops import STATE_SPECS, HostLoop, MemberBatch, make_loop
from jaxrl.training.placement import DeviceResources
from jaxrl.training.population import Member
from jaxrl.training.step import HALTED, MetricSums, TrainState, TrainStats

_LEAST_STEPS_PER_ROW = 2**10
_MAX_ITERATIONS_PER_ROW = 2**14  # so that the float32 sums of a row keep their digits


class MemberGroup:
    """What it takes and returns is in NumPy, with a leading axis for all its members.

    Copies of the last member fill up the last batch, and their results are dropped.
    """

    stats: TrainStats

    def __init__(
        self,
        numbers: list[int],
        members: Sequence[Member],
        device_resources: DeviceResources,
        new: bool = False,
    ) -> None:
        """Compiles, for as many members at once as fit in memory.

        A `new` cohort starts at the first iteration, so it may build its envs in the meantime.
        """
        self.numbers, self.experiment, self.iteration = numbers, members[0].experiment, 0
        self.mesh = device_resources.mesh(self.experiment, len(members))
        self.batches: list[MemberBatch] = []
        self.roots = keys.roots([member.seed for member in members])
        algorithms = (
            with_expert(member.experiment.algorithm, Demonstrations()) for member in members
        )
        self._algorithms = jax.tree.map(lambda *x: np.array(x, np.float32), *algorithms)

        algorithm, used = self.experiment.algorithm, self.experiment.config.settings
        device_resources.require(
            size_in_bytes(algorithm.context.expert), "the expert's data", "Set max_trajectories."
        )
        if "buffer_size" in used:
            buffers = replay_state.within(jax.eval_shape(lambda: algorithm.init(jax.random.key(0))))
            device_resources.require(
                size_in_bytes(buffers), "the replay buffer", "Lower buffer_size."
            )
        with contextlib.ExitStack() as stack:
            self._compile(device_resources, new, stack)
            self._closing = stack.pop_all()

    def _compile(
        self, device_resources: DeviceResources, new: bool, stack: contextlib.ExitStack
    ) -> None:
        mesh, members = self.mesh, len(self.numbers)
        each = mesh.share(members)
        width, tried = device_resources.initial_vmap_size(mesh, self.experiment, members), 0
        while width != tried:
            self.size, tried = width * mesh.member_shards, width
            fixed = (
                self._part(self._algorithms),
                self._part(self.roots),
                self.experiment.algorithm.context.expert,
            )
            self.loop = make_loop(self.experiment.env, mesh, fixed, early=new and each == 1)
            stack.callback(self.loop.close)
            sums = (self.loop.lowered[0].out_info[0].stats.sums, BY_MEMBER)
            clear = mesh.lower(_cleared, sums, out=(BY_MEMBER,))
            programs = xla.compile_all(clear, *self.loop.lowered, meanwhile=self._while_compiling)
            needed = max(map(xla.footprint, programs))
            width = device_resources.fit_vmap_size(each, width, needed)
        sizes = (
            "num_envs",
            "rollout_length",
            "hidden",
            "buffer_size",
            "batch_size",
            "max_trajectories",
        )
        used = self.experiment.config.settings
        fix = f"Lower one of {', '.join(name for name in sizes if name in used)}"
        fix += ", or raise minibatches." if "minibatches" in used else "."
        device_resources.require(needed, "one step of this run", fix)
        threads = min(device_resources.threads(self.experiment, needed), self.turns)
        self._threads = ThreadPoolExecutor(threads) if threads > 1 else None
        self._clear, self._init, *others = programs
        self.loop.use(others)

    @property
    def step(self) -> int:
        return self.iteration * self.experiment.steps_per_iteration

    @property
    def turns(self) -> int:
        """How many batches there are."""
        return -(-len(self.numbers) // self.size)

    @property
    def alive(self) -> np.ndarray:
        """Which members have neither diverged nor been halted."""
        return np.asarray(self.stats.status[:, 0] < 0)

    @property
    def halted(self) -> np.ndarray:
        return np.asarray(self.stats.status[:, 0] == HALTED)

    @property
    def unfinished(self) -> bool:
        return self.iteration < self.experiment.iterations and bool(self.alive.any())

    @property
    def state_shapes(self) -> TrainState:
        """Those of what a checkpoint holds."""
        size = len(self.numbers)
        of_batch = replay_state.checkpointed_part(self._init.out_info[0])
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), of_batch)

    @property
    def omits_replay(self) -> bool:
        """Whether checkpoints leave a replay buffer out."""
        return not all(own.saved for own in replay_state.within(self._init.out_info))

    @property
    def saves_buffers(self) -> bool:
        return any(own.saved for own in replay_state.within(self._init.out_info))

    def resting_bytes(self, pick: Callable[[TrainState], PyTree] = lambda state: state) -> int:
        """What a part of the states of all batches takes of a device's memory."""
        return size_in_bytes(pick(self._init.out_info[0]), on_one_device=True) * self.turns

    def due(self, every: int | None) -> float:
        """The next multiple of `every` steps."""
        return math.inf if every is None else (self.step // every + 1) * every

    def dues(self) -> tuple[float, float, float]:
        """The steps from which the next row of metrics, evaluation and checkpoint are due."""
        run = self.experiment.run
        row = self.due(run.log_every or self._usual_row_interval())
        return row, self.due(run.evaluation.eval_every), self.due(run.checkpoint_every)

    def reaching(self, step: float) -> int:
        """The iteration that reaches a step, or else the last one."""
        return -(-int(min(step, self.experiment.steps)) // self.experiment.steps_per_iteration)

    def start(
        self,
        iteration: int,
        saved: TrainState | None,
        *,
        offload: bool,
        params: PyTree = None,
        guard: Guard | None = None,
    ) -> None:
        """With `parks`, states wait in the host's memory between their turns.

        With `params`, every member starts from that policy. With `exact_resume`, the envs start as
        they did at first, for `replay` to bring them up to `iteration`.
        """
        self.iteration, self._offload, reports = iteration, offload, []
        exact = self.experiment.run.exact_resume
        expert = self.mesh.put(self.experiment.algorithm.context.expert, SHARED)
        changes = (
            []
            if saved
            else warm_start.changes(
                self.experiment.algorithm, self.experiment.config.settings, params
            )
        )
        for index in range(self.turns):
            algorithms, roots = self._part((self._algorithms, self.roots), index)
            playing = self.loop.start_envs(roots, 0 if exact else iteration)
            if playing and exact:
                playing.history = ActionHistory(np.zeros(self.size, np.uint64))
            algorithms, roots = self.mesh.put((algorithms, roots), BY_MEMBER)
            if saved is None:
                (state,) = self._init(algorithms, roots, expert)
                state = self._begun(state, changes) if changes else state
            else:
                state = self.mesh.put(self._part(saved, index), STATE_SPECS)
                if not replay_state.is_complete(state):
                    state = replay_state.completed(state, *self._init(algorithms, roots, expert))
            batch = MemberBatch(algorithms, roots, expert, state, playing, guard or Guard())
            self.batches.append(batch)
            reports.append(self._end_turn(batch))
        for batch in self.batches:
            if batch.playing:
                batch.playing.wait_until_ready()
        self.stats = self._joined(reports)

    def advance(self, stop: int, clear_window: bool) -> int:
        """Trains up to iteration `stop`, reads `report`, and returns the transitions taken."""

        def turn(batch: MemberBatch) -> TrainStats:
            if self._offload:
                batch.state = self.mesh.put(batch.state, STATE_SPECS)
            self.loop.advance(batch, self.iteration, stop)
            return self._end_turn(batch, clear_window)

        reports = list((self._threads.map if self._threads else map)(turn, self.batches))
        before, self.stats, self.iteration = self.stats, self._joined(reports), stop
        if not self.alive.any():
            self.iteration = int(self.stats.iteration.max())
        return int((self.stats.transitions - before.transitions).sum(dtype=np.uint64))

    def halt(self, rows: np.ndarray) -> None:
        """From now on the policies and reports of these members stay as they are."""
        if not rows.any():
            return
        status = self.stats.status.copy()
        status[rows] = HALTED, -1
        self.stats = self.stats._replace(status=status)
        for index, batch in enumerate(self.batches):
            own = self._part(status, index)
            own = own if self._offload else self.mesh.put(own, BY_MEMBER)
            batch.state = batch.state._replace(stats=batch.state.stats._replace(status=own))

    def taken_actions(self) -> list[PyTree]:
        """With `exact_resume`, those of each rollout since the last call."""
        trails = self._trails()
        taken = [self._joined(list(x)) for x in zip(*(t.actions for t in trails), strict=True)]
        for history in trails:
            history.actions.clear()
        return taken

    def digests(self) -> np.ndarray:
        """With `exact_resume`, each member's checksum of what this process's envs have shown."""
        return self._joined([history.digests for history in self._trails()])

    def replay(self, actions: PyTree, iteration: int) -> None:
        """Steps the envs through one of the results of `taken_actions`."""
        assert isinstance(self.loop, HostLoop)
        for index, batch in enumerate(self.batches):
            assert batch.playing
            self.loop.replay(batch.playing, self._part(actions, index), iteration)

    def finished_games(self) -> Iterator[FinishedEpisode]:
        """The games that this process has seen end since the last call, by the run's numbers."""
        for index, batch in enumerate(self.batches):
            if batch.playing:
                games, batch.playing.episodes = batch.playing.episodes, []
                for game in games:
                    own = index * self.size + game.member
                    if own < len(self.numbers) and game.timestep <= self._rows_learnt(own):
                        yield game._replace(member=self.numbers[own])

    def read(self, pick: Callable[[TrainState], PyTree]) -> PyTree:
        """A part of the state. Every process must make the same call."""
        parts = [pick(batch.state) for batch in self.batches]
        return self._joined(parts if self._offload else [self.mesh.get(part) for part in parts])

    def buffers(self) -> dict[str, list[np.ndarray]]:
        """The arrays of the saved replay buffers by their names, with a piece for each batch.

        On a CPU they share the states' memory. Every process must make the same call.
        """
        found: dict[str, list[np.ndarray]] = {}
        for index, batch in enumerate(self.batches):
            own = replay_state.saved_buffers(batch.state)
            for name, x in files.named(own if self._offload else self.mesh.get(own)).items():
                found.setdefault(name, []).append(x[: len(self.numbers) - index * self.size])
        return found

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(cancel_futures=True)
        self._closing.close()

    def _usual_row_interval(self) -> int:
        """A hundredth of the budget, but early in a run at most an eighth of the steps so far."""
        experiment = self.experiment
        share = max(
            experiment.steps_per_iteration, min(experiment.run.steps, experiment.steps) // 100
        )
        early = max(_LEAST_STEPS_PER_ROW, 2 ** self.step.bit_length() // 16)
        return min(share, early, _MAX_ITERATIONS_PER_ROW * experiment.steps_per_iteration)

    def _while_compiling(self) -> None:
        self.loop.start_early()
        import_writers()

    def _begun(
        self, state: TrainState, changes: Sequence[Callable[[PyTree], PyTree]]
    ) -> TrainState:
        own = self.mesh.get(state.params)
        for change in changes:
            own = change(own)
        new = jax.tree.map(np.array, self.mesh.get(replay_state.emptied(state)))
        new = new._replace(
            algorithm=self.experiment.algorithm.load_params(new.algorithm, own), params=own
        )
        return replay_state.completed(self.mesh.put(new, STATE_SPECS), state)

    def _trails(self) -> list[ActionHistory]:
        return [b.playing.history for b in self.batches if b.playing and b.playing.history]

    def _end_turn(self, batch: MemberBatch, clear_window: bool = False) -> TrainStats:
        stats: TrainStats = self.mesh.get(batch.state.stats)
        if clear_window:
            (empty,) = self._clear(batch.state.stats.sums)
            batch.state = batch.state._replace(stats=batch.state.stats._replace(sums=empty))
        if self._offload:
            batch.state = self.mesh.get(batch.state)
        return stats

    def _rows_learnt(self, own: int) -> int:
        return int(self.stats.iteration[own]) * self.experiment.algorithm.rollout_length

    def _part(self, tree: PyTree, index: int = 0) -> PyTree:
        rows = np.arange(index * self.size, (index + 1) * self.size)
        if rows[-1] < len(self.numbers):  # a view, since a replay buffer is too large to copy
            return jax.tree.map(lambda x: x[rows[0] : rows[-1] + 1], tree)
        return jax.tree.map(lambda x: x.take(rows, 0, mode="clip"), tree)

    def _joined(self, parts: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(self.numbers)], *parts)


def _cleared(sums: MetricSums) -> tuple[MetricSums]:
    return (jax.tree.map(jax.numpy.zeros_like, sums),)
