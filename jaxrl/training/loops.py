"""Runs a chunk of iterations for a batch of members: as one call, or from the host."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core.context import Agent, Demonstrations, policy_shapes, with_expert
from jaxrl.core.env import DeviceEnv, HostEnv
from jaxrl.core.keys import Purpose, derive
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import PyTree
from jaxrl.rollout import env_loops
from jaxrl.rollout.compiled import CompiledCollector
from jaxrl.rollout.device import DeviceCollector
from jaxrl.rollout.host import ROLLOUT_SPECS, HostCollectorState
from jaxrl.runtime.interrupts import Guard
from jaxrl.runtime.mesh import BY_ENV, BY_MEMBER, SHARED, DeviceMesh, shapes
from jaxrl.training.step import TrainState, begin, train_step

STATE_SPECS = TrainState(BY_MEMBER, BY_MEMBER, BY_ENV, BY_MEMBER)  # type: ignore[arg-type]
Fixed = tuple[Agent, Any, Demonstrations]  # the agents, roots and expert of a `MemberBatch`


@dataclass
class MemberBatch:
    """The members that one call trains. Every array has a leading member axis."""

    algorithms: Agent  # without their expert
    roots: Array  # key data
    expert: Demonstrations  # with no member axis
    state: TrainState
    playing: HostCollectorState | None
    guard: Guard

    @property
    def fixed(self) -> Fixed:
        return self.algorithms, self.roots, self.expert


class Loop(Protocol):
    """The programs for batches of one size and shape."""

    lowered: list[Lowered]  # the first takes `MemberBatch.fixed`, and returns `(state,)`

    @property
    def seconds(self) -> Mapping[str, float]:
        """Where the host's time has gone, as far as it can tell."""

    def use(self, programs: list[Compiled]) -> None:
        """Takes the compiled forms of all but the first of `lowered`."""

    def start_early(self) -> None:
        """For a loop that was made `early`, builds the envs that `start_envs` will return."""

    def start_envs(self, roots: np.ndarray, iteration: int) -> HostCollectorState | None:
        """The envs that are no part of the state."""

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None: ...

    def release(self) -> None:
        """Frees the memory that is kept between calls of `advance`."""

    def close(self) -> None:
        """Closes all the envs that it has built."""


@dataclass(frozen=True)
class DeviceProgram:
    """Training one member on a device env, as pure functions."""

    env: DeviceEnv

    def init(self, algorithm: Agent, key: Array) -> TrainState:
        envs = self.collector(algorithm).init(derive(key, Purpose.ENVS))
        rollout = jax.eval_shape(self._collect, algorithm, envs, policy_shapes(algorithm), key)[1]
        return begin(algorithm, key, envs, rollout)

    def chunk(self, algorithm: Agent, key: Array, state: TrainState, bounds: Array) -> TrainState:
        """Iterations `bounds[0]` to `bounds[1]`. Traced bounds let all chunks share a program."""

        def iterate(iteration: Array, state: TrainState) -> TrainState:
            act_key = derive(key, Purpose.ACT, iteration)
            envs, rollout = self._collect(algorithm, state.collector, state.params, act_key)
            return train_step(algorithm, key, state._replace(collector=envs), rollout, iteration)

        return jax.lax.fori_loop(bounds[0], bounds[1], iterate, state)

    def collector(self, algorithm: Agent) -> DeviceCollector:
        sizes = algorithm.context.num_envs, algorithm.rollout_length
        return DeviceCollector(
            self.env, algorithm.actor.act, algorithm.actor.initial_carry(), *sizes
        )

    @functools.partial(jax.jit, static_argnums=0)  # so that `init` and `chunk` share one trace
    def _collect(
        self, algorithm: Agent, envs: PyTree, params: PyTree, key: Array
    ) -> tuple[PyTree, Rollout]:
        with jax.named_scope("collect"):
            return self.collector(algorithm).collect(envs, params, key)


class DeviceLoop:
    def __init__(self, env: DeviceEnv, mesh: DeviceMesh, fixed: Fixed) -> None:
        self.seconds: Mapping[str, float] = {}
        self._mesh, program = mesh, DeviceProgram(env)
        first = _lower(mesh, program.init, fixed)
        state, bounds = (first.out_info[0], STATE_SPECS), (np.zeros(2, np.int32), SHARED)
        self.lowered = [first, _lower(mesh, program.chunk, fixed, state, bounds)]

    def use(self, programs: list[Compiled]) -> None:
        (self._chunk,) = programs

    def start_early(self) -> None:
        """Device envs are part of the state."""

    def start_envs(self, roots: np.ndarray, iteration: int) -> None:
        """Device envs are part of the state."""

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        bounds = self._mesh.hand_over(np.array([start, stop], np.int32), SHARED)
        with batch.guard.changing():
            (batch.state,) = self._chunk(*batch.fixed, batch.state, bounds)

    def release(self) -> None:
        """A call frees its own memory."""

    def close(self) -> None:
        """Device envs are part of the state."""


class HostLoop:
    def __init__(self, env: HostEnv, mesh: DeviceMesh, fixed: Fixed, early: bool) -> None:
        algorithms, roots, _ = fixed
        # What `act` needs of the swept numbers is in its parameters, so one agent acts for all.
        first = jax.tree.map(lambda x: x[0], algorithms)
        self._mesh, self._early_roots = mesh, roots if early else None
        self._early_envs: HostCollectorState | None = None
        self._closing = contextlib.ExitStack()
        self._collector = env_loops.for_training(env, mesh)(
            env,
            first.actor.act,
            first.actor.initial_carry(),
            policy_shapes(first),
            mesh,
            members=len(roots),
            num_envs=first.context.num_envs,
            length=first.rollout_length,
        )
        with self._closing:
            if isinstance(self._collector, CompiledCollector):
                self.start_early()  # so that their program compiles while the others are traced
            self.lowered = self._lower_all(fixed)
            self._closing = self._closing.pop_all()

    def _lower_all(self, fixed: Fixed) -> list[Lowered]:
        mesh, roots = self._mesh, fixed[1]
        collecting, rollout = self._collector.lower(), self._collector.rollout_shapes

        def init(algorithm: Agent, key: Array) -> TrainState:
            carry = jax.vmap(algorithm.actor.initial_carry, axis_size=algorithm.context.num_envs)()
            return begin(algorithm, key, carry, rollout)

        def update(*arguments: PyTree) -> TrainState:
            return train_step(*arguments)

        starting = _lower(mesh, init, fixed)
        rest = (
            (starting.out_info[0], STATE_SPECS),
            (shapes(rollout, len(roots)), ROLLOUT_SPECS),
            (np.int32(0), SHARED),
        )
        learning = _lower(mesh, update, fixed, *rest)
        return [starting, learning, *collecting]

    @property
    def seconds(self) -> Mapping[str, float]:
        return self._collector.stopwatch.seconds

    def use(self, programs: list[Compiled]) -> None:
        self._learn, *collecting = programs
        self._collector.use(collecting)

    def start_early(self) -> None:
        if self._early_roots is not None and not self._early_envs:
            self._early_envs = self.start_envs(self._early_roots, 0)

    def start_envs(self, roots: np.ndarray, iteration: int) -> HostCollectorState:
        if self._early_envs:
            return self._early_envs
        playing = self._collector.start(roots, iteration)
        self._closing.callback(playing.close)
        return playing

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        """The host queues each call while the one before it runs."""
        playing, stopwatch = batch.playing, self._collector.stopwatch
        assert playing

        def update(iteration: int, rollout: Rollout) -> None:
            state = batch.state._replace(collector=playing.carry)
            number = self._mesh.hand_over(np.array(iteration, np.int32), SHARED)
            with batch.guard.changing():
                (batch.state,) = self._learn(*batch.fixed, state, rollout, number)

        stopwatch.restart()
        for iteration in range(start, stop):
            playing.carry, then = batch.state.collector, functools.partial(update, iteration)
            self._collector.collect(playing, batch.state.params, batch.roots, iteration, then)
        stopwatch.lap("learn", batch.state.params)

    def replay(self, playing: HostCollectorState, actions: PyTree, iteration: int) -> None:
        self._collector.replay(playing, actions, iteration)

    def release(self) -> None:
        self._collector.release()

    def close(self) -> None:
        self._closing.close()


def make_loop(
    env: DeviceEnv | HostEnv, mesh: DeviceMesh, fixed: Fixed, early: bool = False
) -> Loop:
    """`early` promises that the loop will train these members alone, from the first iteration."""
    if isinstance(env, DeviceEnv):
        return DeviceLoop(env, mesh, fixed)
    return HostLoop(env, mesh, fixed, early)


def _lower(
    mesh: DeviceMesh, function: Callable[..., TrainState], fixed: Fixed, *rest: Any
) -> Lowered:
    """`function` takes a whole agent, its key and the `rest`, of which the first is donated."""

    def program(
        algorithm: Agent, root: Array, expert: Demonstrations, *rest: Any
    ) -> tuple[TrainState]:
        return (function(with_expert(algorithm, expert), jax.random.wrap_key_data(root), *rest),)

    program.__name__ = function.__name__
    arguments = zip(fixed, (BY_MEMBER, BY_MEMBER, SHARED), strict=True)
    return mesh.lower(program, *arguments, *rest, out=(STATE_SPECS,), donate=3 if rest else ())
