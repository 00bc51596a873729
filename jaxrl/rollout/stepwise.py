"""The loop that steps host envs from Python. It serves every such env on every platform.

A step of one group costs one transfer to the device, one compiled call and one small read. The
call writes the row into a donated tape, so an observation crosses once and stays. While it runs,
the other groups' envs are stepping.
"""

import time
from typing import Any

import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.rollout.buffer import BUFFER_SPECS, PackedSteps, RolloutBuffer
from jaxrl.rollout.host import FinishedEpisode, HostCollector, HostCollectorState, by_env
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import BY_ENV, BY_MEMBER, BY_ROW, SHARED, shapes


class StepwiseCollector(HostCollector):
    def lower(self) -> list[Lowered]:
        recorder, lower = self._recorder, self._mesh.lower
        tape, params, rows = shapes(
            (self._one_tape, self._like, recorder.row_shapes()), self._members
        )
        carry, roots = (tape.carry, BY_ENV), (self._root_shapes, BY_MEMBER)
        tape, number = (tape, BUFFER_SPECS), (np.int32(0), SHARED)
        apart: dict[str, Any] = {"donate": 0, "envs_interact": False}
        return [
            lower(recorder.begin, tape, carry, roots, number, out=(BUFFER_SPECS, SHARED), donate=0),
            lower(
                recorder.step,
                *(tape, number, (params, BY_MEMBER), (rows, BY_ENV)),
                out=(BUFFER_SPECS, SHARED, BY_ENV),
                **apart,
            ),
            lower(
                recorder.finish,
                *(tape, ([rows] * self._env.groups, BY_ENV)),
                out=(BUFFER_SPECS, BY_ROW, BY_ENV),
                **apart,
            ),
            *super().lower(),
        ]

    def use(self, programs: list[Compiled]) -> None:
        self._begin, self._step, self._finish, *others = programs
        self._on_cpu = xla.platform() == "cpu"
        super().use(others)

    def _record(
        self,
        playing: HostCollectorState,
        tape: RolloutBuffer,
        params: PyTree,
        roots: Array,
        iteration: int,
    ) -> tuple[RolloutBuffer, TimeStep, PyTree]:
        mesh, groups, length = self._mesh, range(self._env.groups), self._recorder.length
        number = mesh.hand_over(np.array(iteration, np.int32), SHARED)
        tape, calls = self._begin(tape, playing.carry, roots, number)
        self.stopwatch.lap("learn", params)
        for t in range(length):
            for group in groups:
                row = iteration * length + t
                if t:
                    rows = mesh.hand_over(self._receive(playing, group, row), BY_ENV)
                    self.stopwatch.lap("transfer")
                else:
                    rows = playing.waiting[group]
                tape, calls, action = self._step(tape, calls, params, rows)
                action = mesh.get_local(action)
                self.stopwatch.lap("act")
                playing.envs.send(group, by_env(action))
        last = [self._receive(playing, group, (iteration + 1) * length) for group in groups]
        # Two calls read these rows. Only on a CPU do two transfers cost less than one of its own.
        playing.waiting = (mesh.hand_over if self._on_cpu else mesh.put_local)(last, BY_ENV)
        return self._finish(tape, playing.waiting)

    def _receive(self, playing: HostCollectorState, group: int, row: int) -> PackedSteps:
        step = playing.envs.recv(group)
        self.stopwatch.lap("env")
        for i in np.flatnonzero(step.episode_last).tolist():
            info = [] if step.info is None else step.info[i].tolist()
            episode_return, length = float(step.episode_return[i]), int(step.length[i])
            playing.games.append(
                FinishedEpisode(
                    *self._who(group, i), row, episode_return, length, time.time(), info
                )
            )
        return self._by_member(step)
