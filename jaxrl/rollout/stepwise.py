"""The loop that steps host envs from Python. It serves every such env on every platform.

A step of one group costs one transfer to the device, one compiled call and one small read. The
call writes the timestep into a donated buffer, so an observation is transferred only once. While
the call runs, the envs of the other groups are stepping.
"""

import time

import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import BUFFER_SPECS, PackedSteps, RolloutBuffer
from jaxrl.rollout.host import FinishedEpisode, HostCollector, HostCollectorState, by_env
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import BY_ENV, BY_MEMBER, BY_TIMESTEP, SHARED, shapes


class StepwiseCollector(HostCollector):
    """Collects a rollout with one compiled call for each step of each group."""

    def lower(self) -> list[Lowered]:
        buffer = shapes(self._buffer_shapes, self._members)
        params = shapes(self._param_shapes, self._members)
        steps = shapes(self._writer.group_shapes(), self._members)
        begin = self._mesh.lower(
            self._writer.begin,
            (buffer, BUFFER_SPECS),
            (buffer.carry, BY_ENV),
            (self._root_shapes, BY_MEMBER),
            (np.int32(0), SHARED),
            out=(BUFFER_SPECS, SHARED),
            donate=0,
        )
        step = self._mesh.lower(
            self._writer.step,
            (buffer, BUFFER_SPECS),
            (np.int32(0), SHARED),
            (params, BY_MEMBER),
            (steps, BY_ENV),
            out=(BUFFER_SPECS, SHARED, BY_ENV),
            donate=0,
            envs_interact=False,
        )
        finish = self._mesh.lower(
            self._writer.finish,
            (buffer, BUFFER_SPECS),
            ([steps] * self._env.groups, BY_ENV),
            out=(BUFFER_SPECS, BY_TIMESTEP, BY_ENV),
            donate=0,
            envs_interact=False,
        )
        return [begin, step, finish, *super().lower()]

    def use(self, programs: list[Compiled]) -> None:
        self._begin, self._step, self._finish, *others = programs
        self._on_cpu = xla.platform() == "cpu"
        super().use(others)

    def _fill(
        self,
        state: HostCollectorState,
        buffer: RolloutBuffer,
        params: PyTree,
        roots: Array,
        iteration: int,
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        mesh = self._mesh
        groups = range(self._env.groups)
        length = self._writer.length
        number = mesh.hand_over(np.array(iteration, np.int32), SHARED)
        buffer, calls = self._begin(buffer, state.carry, roots, number)
        self.stopwatch.lap("learn", params)
        for t in range(length):
            for group in groups:
                if t == 0:
                    steps = state.latest_steps[group]
                else:
                    received = self._receive(state, group, iteration * length + t)
                    steps = mesh.hand_over(received, BY_ENV)
                    self.stopwatch.lap("transfer")
                buffer, calls, action = self._step(buffer, calls, params, steps)
                action = mesh.get_local(action)
                self.stopwatch.lap("act")
                state.envs.send(group, by_env(action))
        last = [self._receive(state, group, (iteration + 1) * length) for group in groups]
        # Two calls read these timesteps. Only on a CPU is it faster to let each call transfer them.
        transfer = mesh.hand_over if self._on_cpu else mesh.put_local
        state.latest_steps = transfer(last, BY_ENV)
        return self._finish(buffer, state.latest_steps)

    def _receive(self, state: HostCollectorState, group: int, timestep: int) -> PackedSteps:
        """Waits for a group's step, and notes the episodes that it ended."""
        step = state.envs.recv(group)
        self.stopwatch.lap("env")
        for slot in np.flatnonzero(step.episode_last).tolist():
            member, env = self._member_and_env(group, slot)
            episode = FinishedEpisode(
                member=member,
                env=env,
                timestep=timestep,
                episode_return=float(step.episode_return[slot]),
                length=int(step.length[slot]),
                time=time.time(),
                info=[] if step.info is None else step.info[slot].tolist(),
            )
            state.episodes.append(episode)
        return self._by_member(step)
