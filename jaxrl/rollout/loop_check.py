"""Checks that acting inside the compiled loop gives the bits of the stepwise loop.

XLA compiles the policy anew for each program, and may round it differently there. A wrong action
cannot be taken back from an env. So the check runs the compiled loop on the recorded timesteps of a
rollout that the stepwise loop has taken, and compares what the policy computes from them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.stages import Compiled, Lowered

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import PackedSteps, RolloutBuffer
from jaxrl.rollout.compiled import scan_rollout
from jaxrl.rollout.host import HostLayout, by_env


class _RecordedEnvs:
    """Stands in for `TracedEnvs`. Its token counts the calls, and keeps the actions sent."""

    def __init__(self, layout: HostLayout, recorded: PackedSteps) -> None:
        writer = layout.writer
        self._recorded = recorded
        self._groups = writer.groups
        self._size = writer.num_envs // writer.groups
        lead = (writer.length * writer.groups, layout.members * self._size)
        actions = jax.eval_shape(writer.to_env, layout.buffer.action)
        sent = jax.tree.map(lambda x: jnp.zeros(lead + x.shape[3:], x.dtype), actions)
        self.token = jnp.zeros(self._groups, jnp.int32), sent

    def at(self, t: Array | int, group: int) -> PackedSteps:
        envs = slice(group * self._size, (group + 1) * self._size)
        return jax.tree.map(lambda x: x[:, t, envs], self._recorded)

    def send(self, group: int, token: PyTree, action: PyTree) -> PyTree:
        times, sent = token
        call = times[group] * self._groups + group
        action = lax.optimization_barrier(action)  # XLA cannot see into a call of real envs.
        return times, jax.tree.map(lambda all_, one: all_.at[call].set(one), sent, action)

    def recv(
        self, group: int, token: PyTree, previous: TimeStep, stats: Array
    ) -> tuple[PyTree, TimeStep, Array]:
        times, sent = token
        step = by_env(self.at(times[group] + 1, group)).unpack()
        return (times.at[group].add(1), sent), step, stats


def lower(layout: HostLayout) -> Lowered:
    """Lowers the program that `agrees` takes. It holds no real envs, so it can be cached."""

    def check(recorded: PackedSteps, *given: Any) -> PyTree:
        envs: Any = _RecordedEnvs(layout, recorded)
        steps = [envs.at(0, group) for group in range(layout.env.groups)]
        buffer = jax.tree.map(jnp.zeros_like, layout.buffer)
        stats = [jnp.zeros(())] * len(steps)
        (buffer, _, _), *_, (_, sent) = scan_rollout(layout, envs, buffer, steps, stats, *given)
        return buffer.action, buffer.extras, buffer.carry, sent

    given = (layout.buffer.carry, layout.params, layout.roots, np.int32(0))
    return layout.mesh.lower_whole(check, layout.buffer.steps, *given)


def agrees(check: Compiled, buffer: RolloutBuffer, sent: list[PyTree], given: PyTree) -> bool:
    """Returns whether the compiled loop would have acted exactly as the stepwise one has.

    Args:
        check: The compiled result of `lower`.
        buffer: The rollout that the stepwise loop has just taken.
        sent: The actions that it has sent to the envs, call by call.
        given: The carry, the parameters, the roots and the iteration that it was given.
    """
    expected = (buffer.action, buffer.extras, buffer.carry, jax.tree.map(_stacked, *sent))
    pairs = zip(*map(jax.tree.leaves, (check(buffer.steps, *given), expected)), strict=True)
    return all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def _stacked(*arrays: np.ndarray) -> np.ndarray:
    return np.stack(arrays)
