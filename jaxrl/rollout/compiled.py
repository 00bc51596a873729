"""The loop that steps host envs from inside one compiled program, so that a rollout is one call.

The program holds the addresses of its envs. It is therefore compiled anew for each set of envs and
never comes from the cache, which is why it holds nothing but the rollout.
"""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Lowered

from jaxrl.core.env import TracedEnvs
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import PackedSteps, RolloutBuffer
from jaxrl.rollout.host import FinishedEpisode, HostLayout, HostState, Stopwatch, by_env
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import BY_MEMBER, SHARED, over_members


def lower(layout: HostLayout, envs: TracedEnvs) -> Lowered:
    """Lowers the program that collects a whole rollout from `envs`, on one device."""

    def rollout(*arguments: Any) -> PyTree:
        return scan_rollout(layout, envs, *arguments)[:-1]

    steps, stats = ([x] * layout.env.groups for x in (layout.steps, envs.stats_shape))
    examples = (layout.buffer, steps, stats, layout.buffer.carry, layout.params, layout.roots)
    return layout.mesh.lower_whole(rollout, *examples, np.int32(0), donate=0)


def scan_rollout(
    layout: HostLayout,
    envs: TracedEnvs,
    buffer: RolloutBuffer,
    steps: list[PackedSteps],
    stats: list[Array],
    carry: PyTree,
    params: PyTree,
    roots: Array,
    iteration: Array,
) -> tuple[PyTree, list[PackedSteps], list[Array], Array, PyTree]:
    """Collects a rollout that starts at each group's `steps` and `stats`.

    Returns:
        The results of `RolloutWriter.finish`, each group's last `steps` and `stats`, the stats
        after every step, `[T, groups, ...]`, and the envs' last token.
    """
    writer = layout.writer
    each = BY_MEMBER
    begin = over_members(writer.begin, (each, each, each, SHARED), (each, SHARED))
    act = over_members(layout.step, (each, SHARED, each, each), (each, SHARED, each))
    finish = over_members(writer.finish, (each, each), (each, each, each))

    def receive(group: int, token: PyTree, steps: list[PackedSteps], stats: list[Array]) -> PyTree:
        previous = by_env(steps[group]).unpack()
        token, step, stats[group] = envs.recv(group, token, previous, stats[group])
        steps[group] = layout.by_member(step)
        return token

    def one_step(is_first: bool, loop_state: PyTree, _: None) -> tuple[PyTree, Array]:
        """Receives each group just before acting on it, so that the others step meanwhile."""
        buffer, calls, token, steps, stats = loop_state
        steps, stats = list(steps), list(stats)
        for group in range(writer.groups):
            if group > 0 and not is_first:
                token = receive(group, token, steps, stats)
            # The barrier keeps XLA from moving parts of `act` out of the loop, or fusing them
            # with the env's. Either could round differently from the stepwise loop.
            inputs = jax.lax.optimization_barrier((params, steps[group]))
            buffer, calls, action = act(buffer, calls, *inputs)
            token = envs.send(group, token, by_env(action))
        stats_before = jnp.stack(stats)
        token = receive(0, token, steps, stats)
        return (buffer, calls, token, steps, stats), stats_before

    loop_state: PyTree = (*begin(buffer, carry, roots, iteration), envs.token, steps, stats)
    # The later groups have nothing to receive at first. A branch for that would make a GPU wait.
    peeled = int(writer.groups > 1)
    if peeled:
        loop_state, _ = one_step(True, loop_state, None)
    (buffer, _, token, steps, stats), by_step = jax.lax.scan(
        functools.partial(one_step, False), loop_state, length=writer.length - peeled
    )
    for group in range(1, writer.groups):
        token = receive(group, token, steps, stats)
    by_step = jnp.concatenate([by_step[1 - peeled :], jnp.stack(stats)[None]])
    return finish(buffer, steps), steps, stats, by_step, token


class CompiledLoop:
    """Collects each rollout with one call of the state's own `program`."""

    def __init__(self, layout: HostLayout, stopwatch: Stopwatch) -> None:
        self._layout = layout
        self._stopwatch = stopwatch
        # A call is queued behind the update if it can be. Otherwise it would hide the update's end.
        is_async = jax.config.values["jax_cpu_enable_async_dispatch"]
        self._call_blocks = xla.platform() != "cpu" or not is_async

    def fill(
        self, state: HostState, buffer: RolloutBuffer, params: PyTree, roots: Array, iteration: int
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        """Starts to fill the buffer, and returns the results of `RolloutWriter.finish`."""
        assert state.program
        assert state.traced
        mesh = self._layout.mesh
        stats = state.latest_stats or mesh.put_local(state.traced.take_over())
        number = mesh.hand_over(np.array(iteration, np.int32), SHARED)
        if self._call_blocks:
            self._stopwatch.lap("learn", params)
        finished, state.latest_steps, state.latest_stats, state.rollout_stats = (
            state.program.result()(
                buffer, state.latest_steps, stats, state.carry, params, roots, number
            )
        )
        if not self._call_blocks:
            self._stopwatch.lap("learn", params)
        return finished

    def read_episodes(self, state: HostState, iteration: int) -> None:
        """Waits for the rollout that `fill` has started, and notes the episodes that it ended."""
        assert state.traced
        ended, returns, lengths, info = state.traced.unpack_stats(
            self._layout.mesh.get_local(state.rollout_stats)
        )
        # The program has no clock, so the rollout's time is spread evenly over its steps.
        seconds = self._stopwatch.lap("rollout")
        began = time.time() - seconds
        length = self._layout.writer.length
        for t, group, slot in np.argwhere(ended).tolist():
            member, env = self._layout.member_and_env(group, slot)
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

    def hand_back(self, state: HostState) -> None:
        """Lets the stepwise loop go on from where this one has stopped."""
        assert state.traced
        steps, stats = self._layout.mesh.get_local((state.latest_steps, state.latest_stats))
        state.traced.hand_back([by_env(group).unpack() for group in steps], stats)
        state.latest_stats = None
