"""The loop that steps host envs from inside one compiled program, so that a rollout is one call.

The program holds the addresses of its envs. It is therefore compiled anew for each set of envs and
never comes from the cache, which is why it holds nothing but the rollout.
"""

import functools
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


class GroupState(NamedTuple):
    """The latest timesteps of one group of envs."""

    steps: PackedSteps
    episodes: Array  # Their episodes' returns, lengths and info, unrounded: see `TracedEnvs`.


@dataclass(kw_only=True)
class CompiledCollectorState(HostCollectorState):
    """Running envs, together with the program that steps them.

    Attributes:
        traced: The envs as the program calls them.
        program: The rollout, which compiles in the background.
        latest_episodes: `GroupState.episodes` for each group.
        rollout_episodes: The same for every step of the latest rollout, `[T, groups, ...]`.
    """

    traced: TracedEnvs
    program: Future[Compiled]
    latest_episodes: list[Any] = field(default_factory=list)
    rollout_episodes: Array | None = None

    def wait_until_ready(self) -> None:
        self.program.result()

    def close(self) -> None:
        # Ctrl-C does not stop a call that is using the envs.
        jax.block_until_ready(self.rollout_episodes)
        super().close()


class CompiledCollector(HostCollector):
    """Collects each rollout with one compiled call. It runs on one device only."""

    def lower_rollout(self, envs: TracedEnvs) -> Lowered:
        """Lowers the program that collects a whole rollout from `envs`."""
        buffer = shapes(self._buffer_shapes, self._members)
        params = shapes(self._param_shapes, self._members)
        steps = shapes(self._writer.group_shapes(), self._members)
        groups = [GroupState(steps, envs.stats_shape)] * self._env.groups

        def rollout(*arguments: Any) -> PyTree:
            return self._rollout(envs, *arguments)

        examples = (buffer, groups, buffer.carry, params, self._root_shapes, np.int32(0))
        return self._mesh.lower_whole(rollout, *examples, donate=0)

    def _new_state(self, envs: RunningEnvs, carry: PyTree) -> CompiledCollectorState:
        traced = envs.traced()  # type: ignore[attr-defined]
        program = xla.compile_uncached(self.lower_rollout(traced))
        return CompiledCollectorState(envs, carry, traced=traced, program=program)

    def _set_latest_steps(self, state: HostCollectorState, steps: list[TimeStep]) -> None:
        assert isinstance(state, CompiledCollectorState)
        super()._set_latest_steps(state, steps)
        state.latest_episodes = self._mesh.put_local(
            [state.traced.pack_stats(step) for step in steps]
        )

    def _fill(
        self,
        state: HostCollectorState,
        buffer: RolloutBuffer,
        params: PyTree,
        roots: Array,
        iteration: int,
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        assert isinstance(state, CompiledCollectorState)
        groups = list(map(GroupState, state.latest_steps, state.latest_episodes))
        number = self._mesh.hand_over(np.array(iteration, np.int32), SHARED)
        finished, groups, state.rollout_episodes = state.program.result()(
            buffer, groups, state.carry, params, roots, number
        )
        state.latest_steps = [group.steps for group in groups]
        state.latest_episodes = [group.episodes for group in groups]
        self.stopwatch.lap("learn", params)
        return finished

    def _read_episodes(self, state: HostCollectorState, iteration: int) -> None:
        assert isinstance(state, CompiledCollectorState)
        ended, returns, lengths, info = state.traced.unpack_stats(
            self._mesh.get_local(state.rollout_episodes)
        )
        # The program has no clock, so the rollout's time is spread evenly over its steps.
        seconds = self.stopwatch.lap("rollout")
        began = time.time() - seconds
        length = self._writer.length
        for t, group, slot in np.argwhere(ended).tolist():
            member, env = self._member_and_env(group, slot)
            episode = FinishedEpisode(
                member=member,
                env=env,
                timestep=iteration * length + t + 1,
                episode_return=float(returns[t, group, slot]),
                length=int(lengths[t, group, slot]),
                time=began + (t + 1) * seconds / length,
                info=info[t, group, slot].tolist(),
            )
            state.episodes.append(episode)

    def _rollout(
        self,
        envs: TracedEnvs,
        buffer: RolloutBuffer,
        groups: list[GroupState],
        carry: PyTree,
        params: PyTree,
        roots: Array,
        iteration: Array,
    ) -> tuple[PyTree, list[GroupState], Array]:
        """Returns `RolloutWriter.finish`'s results, the new groups, and each step's `episodes`."""
        writer = self._writer
        each = BY_MEMBER
        begin = over_members(writer.begin, (each, each, each, SHARED), (each, SHARED))
        act = jax.jit(over_members(writer.step, (each, SHARED, each, each), (each, SHARED, each)))
        finish = over_members(writer.finish, (each, each), (each, each, each))

        def receive(index: int, token: Array, before: GroupState) -> tuple[Array, GroupState]:
            previous = by_env(before.steps).unpack()
            token, step, episodes = envs.recv(index, token, previous, before.episodes)
            return token, GroupState(self._by_member(step), episodes)

        def one_step(loop_state: PyTree, t: Array) -> tuple[PyTree, Array]:
            """Receives each group just before acting on it, so that the others step meanwhile."""
            buffer, calls, token, groups = loop_state
            groups = list(groups)
            episodes = []
            for index in range(len(groups)):
                if index > 0:
                    token, groups[index] = jax.lax.cond(
                        t > 0,  # Before the first step, nothing has been sent to these groups.
                        functools.partial(receive, index),
                        lambda *unchanged: unchanged,
                        token,
                        groups[index],
                    )
                # The barrier keeps XLA from moving parts of `act` out of the loop, or fusing them
                # with the env's. Either could round differently from the stepwise loop.
                inputs = jax.lax.optimization_barrier((params, groups[index].steps))
                buffer, calls, action = act(buffer, calls, *inputs)
                token = envs.send(index, token, by_env(action))
                episodes.append(groups[index].episodes)
            token, groups[0] = receive(0, token, groups[0])
            return (buffer, calls, token, groups), jnp.stack(episodes)

        buffer, calls = begin(buffer, carry, roots, iteration)
        (buffer, _, token, groups), episodes = jax.lax.scan(
            one_step, (buffer, calls, envs.token, groups), jnp.arange(writer.length)
        )
        for index in range(1, len(groups)):
            token, groups[index] = receive(index, token, groups[index])
        last_episodes = jnp.stack([group.episodes for group in groups])
        finished = finish(buffer, [group.steps for group in groups])
        return finished, groups, jnp.concatenate([episodes[1:], last_episodes[None]])
