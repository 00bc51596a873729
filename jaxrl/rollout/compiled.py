"""The loop that steps host envs from inside one compiled program: a rollout is one call.

The program holds the addresses of its envs. So it is compiled anew for each set of envs, never
comes from the cache, and holds nothing but the rollout.
"""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core.env import RunningEnvs, TracedEnvs
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import PackedSteps, RolloutBuffer
from jaxrl.rollout.host import FinishedEpisode, HostCollector, HostCollectorState, by_env
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import BY_MEMBER, SHARED, over_members, shapes


class Group(NamedTuple):
    """Where the envs of a group stand."""

    rows: PackedSteps
    games: Array  # see `TracedEnvs`


@dataclass(kw_only=True)
class CompiledCollectorState(HostCollectorState):
    traced: TracedEnvs
    program: Future[Compiled]
    scores: list[Any] = field(default_factory=list)  # by group: `Group.games`
    running: Array | None = None  # a result of the latest call

    def wait_until_ready(self) -> None:
        self.program.result()

    def close(self) -> None:
        jax.block_until_ready(self.running)  # Ctrl-C does not stop a call that uses the envs
        super().close()


class CompiledCollector(HostCollector):
    """It runs on one device."""

    def lower_rollout(self, envs: TracedEnvs) -> Lowered:
        tape, params, rows = shapes(
            (self._one_tape, self._like, self._recorder.row_shapes()), self._members
        )
        groups = [Group(rows, envs.stats_shape)] * self._env.groups

        def rollout(*arguments: Any) -> PyTree:
            return self._rollout(envs, *arguments)

        examples = tape, groups, tape.carry, params, self._root_shapes, np.int32(0)
        return self._mesh.lower_whole(rollout, *examples, donate=0)

    def _play(self, envs: RunningEnvs, carry: PyTree) -> CompiledCollectorState:
        traced = envs.traced()  # type: ignore[attr-defined]
        program = xla.compile_uncached(self.lower_rollout(traced))
        return CompiledCollectorState(envs, carry, traced=traced, program=program)

    def _wait_at(self, playing: HostCollectorState, steps: list[TimeStep]) -> None:
        assert isinstance(playing, CompiledCollectorState)
        super()._wait_at(playing, steps)
        playing.scores = self._mesh.put_local([playing.traced.pack_stats(step) for step in steps])

    def _record(
        self,
        playing: HostCollectorState,
        tape: RolloutBuffer,
        params: PyTree,
        roots: Array,
        iteration: int,
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        assert isinstance(playing, CompiledCollectorState)
        groups = list(map(Group, playing.waiting, playing.scores))
        number = self._mesh.hand_over(np.array(iteration, np.int32), SHARED)
        finished, groups, playing.running = playing.program.result()(
            tape, groups, playing.carry, params, roots, number
        )
        playing.waiting, playing.scores = map(list, zip(*groups, strict=True))
        self.stopwatch.lap("learn", params)
        return finished

    def _read_games(self, playing: HostCollectorState, iteration: int) -> None:
        assert isinstance(playing, CompiledCollectorState)
        ended, episode_return, length, info = playing.traced.unpack_stats(
            self._mesh.get_local(playing.running)
        )
        # The program has no clock, so the rollout's time is spread evenly over its steps.
        steps, seconds = self._recorder.length, self.stopwatch.lap("rollout")
        began, each = time.time() - seconds, seconds / steps
        for t, group, i in np.argwhere(ended).tolist():
            at, row, when = (t, group, i), iteration * steps + t + 1, began + (t + 1) * each
            result = float(episode_return[at]), int(length[at])
            playing.games.append(
                FinishedEpisode(*self._who(group, i), row, *result, when, info[at].tolist())
            )

    def _rollout(
        self,
        envs: TracedEnvs,
        tape: RolloutBuffer,
        groups: list[Group],
        carry: PyTree,
        params: PyTree,
        roots: Array,
        iteration: Array,
    ) -> tuple[PyTree, list[Group], Array]:
        """`RolloutWriter.finish`'s results, the groups at the end, and their `[T, groups]` games."""
        recorder, own = self._recorder, BY_MEMBER
        begin = over_members(recorder.begin, (own, own, own, SHARED), (own, SHARED))
        act = jax.jit(over_members(recorder.step, (own, SHARED, own, own), (own, SHARED, own)))
        finish = over_members(recorder.finish, (own, own), (own, own, own))

        def receive(index: int, token: Array, before: Group) -> tuple[Array, Group]:
            previous = by_env(before.rows).unpack()
            token, step, games = envs.recv(index, token, previous, before.games)
            return token, Group(self._by_member(step), games)

        def one_step(state: PyTree, t: Array) -> tuple[PyTree, Array]:
            """A group is received just before it is acted on, so it steps beside the others."""
            tape, calls, token, groups = state
            groups, games = list(groups), []
            for index in range(len(groups)):
                if index:  # at first these have not been sent anything
                    token, groups[index] = jax.lax.cond(
                        t > 0,
                        lambda *x, i=index: receive(i, *x),
                        lambda *x: x,
                        token,
                        groups[index],
                    )
                # The barrier keeps XLA from moving parts of `act` out of the loop, or joining them
                # with the env's. Either could round differently from the stepwise loop.
                inputs = jax.lax.optimization_barrier((params, groups[index].rows))
                tape, calls, action = act(tape, calls, *inputs)
                token = envs.send(index, token, by_env(action))
                games.append(groups[index].games)
            token, groups[0] = receive(0, token, groups[0])
            return (tape, calls, token, groups), jnp.stack(games)

        state: PyTree = *begin(tape, carry, roots, iteration), envs.token, groups
        (tape, _, token, groups), games = jax.lax.scan(one_step, state, jnp.arange(recorder.length))
        for index in range(1, len(groups)):
            token, groups[index] = receive(index, token, groups[index])
        last = jnp.stack([group.games for group in groups])
        finished = finish(tape, [group.rows for group in groups])
        return finished, groups, jnp.concatenate([games[1:], last[None]])
