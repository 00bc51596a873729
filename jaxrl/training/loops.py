"""Runs a chunk of iterations for a batch of members: as one compiled call, or from the host."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.core.context import with_data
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

STATE_SPECS = TrainState(
    algorithm=BY_MEMBER,
    reward_transforms=BY_MEMBER,
    params=BY_MEMBER,
    collector=BY_ENV,
    stats=BY_MEMBER,  # type: ignore[arg-type]
)


class FixedInputs(NamedTuple):
    """The arguments of a batch's programs that never change.

    Attributes:
        algorithms: The algorithm, with each float setting as an array over the members.
        roots: The data of each member's root key.
        data: The algorithm's `context.data`, which all members share.
    """

    algorithms: Algorithm
    roots: Any
    data: PyTree

    def flat(self) -> tuple[list[Any], Any, PyTree]:
        """Returns them as the programs take them. A list of leaves is quicker to pass."""
        return jax.tree.leaves(self.algorithms), self.roots, self.data


@dataclass
class MemberBatch:
    """The members that one vmapped call trains. `state` has a leading axis over them."""

    fixed: FixedInputs
    state: TrainState
    host_envs: HostCollectorState | None
    guard: Guard

    @functools.cached_property
    def arguments(self) -> tuple[list[Any], Any, PyTree]:
        return self.fixed.flat()


class Loop(Protocol):
    """The programs for batches of one size and shape.

    Attributes:
        lowered: The programs to compile. The first maps `FixedInputs.flat()` to `(state,)`.
    """

    lowered: list[Lowered]

    @property
    def seconds(self) -> Mapping[str, float]:
        """Where the host's time has gone, as far as it can tell."""

    def use(self, programs: list[Compiled]) -> None:
        """Takes the compiled forms of all but the first of `lowered`."""

    def start_early(self) -> None:
        """If the loop was made `early`, builds the envs that `start_envs` will return."""

    def start_envs(self, roots: np.ndarray, iteration: int) -> HostCollectorState | None:
        """Returns the envs of a batch, if they are not part of its state."""

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        """Runs the iterations from `start` up to `stop`, and replaces the batch's state."""

    def release(self) -> None:
        """Frees the memory that is kept between calls of `advance`."""

    def close(self) -> None:
        """Closes all the envs that it has built."""


@dataclass(frozen=True)
class DeviceProgram:
    """Trains one member on a device env, as pure functions."""

    env: DeviceEnv

    def init(self, algorithm: Algorithm, key: Array) -> TrainState:
        """Returns the state before the first iteration."""
        envs = self.collector(algorithm).init(derive(key, Purpose.ENVS))
        _, rollout = jax.eval_shape(self._collect, algorithm, envs, policy_shapes(algorithm), key)
        return begin(algorithm, key, envs, rollout)

    def chunk(
        self, algorithm: Algorithm, key: Array, state: TrainState, bounds: Array
    ) -> TrainState:
        """Runs iterations `bounds[0]` up to `bounds[1]`. All chunks share one program."""

        def iterate(iteration: Array, state: TrainState) -> TrainState:
            act_key = derive(key, Purpose.ACT, iteration)
            envs, rollout = self._collect(algorithm, state.collector, state.params, act_key)
            return train_step(algorithm, key, state._replace(collector=envs), rollout, iteration)

        return jax.lax.fori_loop(bounds[0], bounds[1], iterate, state)

    def collector(self, algorithm: Algorithm) -> DeviceCollector:
        actor = algorithm.actor
        num_envs = algorithm.context.num_envs
        return DeviceCollector(
            self.env, actor.act, actor.initial_carry(), num_envs, algorithm.rollout_length
        )

    @functools.partial(jax.jit, static_argnums=0)  # With this, `init` and `chunk` share one trace.
    def _collect(
        self, algorithm: Algorithm, envs: PyTree, params: PyTree, key: Array
    ) -> tuple[PyTree, Rollout]:
        with jax.named_scope("collect"):
            return self.collector(algorithm).collect(envs, params, key)


class DeviceLoop:
    """The `Loop` for device envs, which are part of the state. A whole chunk is one call."""

    def __init__(self, env: DeviceEnv, mesh: DeviceMesh, fixed: FixedInputs) -> None:
        self.seconds: Mapping[str, float] = {}
        self._mesh = mesh
        program = DeviceProgram(env)
        init = _lower(mesh, program.init, fixed)
        state = (init.out_info[0], STATE_SPECS)
        bounds = (np.zeros(2, np.int32), SHARED)
        self.lowered = [init, _lower(mesh, program.chunk, fixed, state, bounds)]

    def use(self, programs: list[Compiled]) -> None:
        (self._chunk,) = programs

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        bounds = self._mesh.hand_over(np.array([start, stop], np.int32), SHARED)
        with batch.guard.changing():
            (batch.state,) = self._chunk(*batch.arguments, batch.state, bounds)

    def start_early(self) -> None:
        """There are no envs to build."""

    def start_envs(self, roots: np.ndarray, iteration: int) -> None:
        """There are no envs to build."""

    def release(self) -> None:
        """Each call frees its own memory."""

    def close(self) -> None:
        """There are no envs to close."""


class HostLoop:
    """The `Loop` for host envs. Each iteration collects a rollout, and then calls the update."""

    def __init__(self, env: HostEnv, mesh: DeviceMesh, fixed: FixedInputs, early: bool) -> None:
        # What acting needs of the swept numbers is in its parameters, so one actor serves all.
        first = jax.tree.map(lambda x: x[0], fixed.algorithms)
        self._mesh = mesh
        self._early_roots = fixed.roots if early else None
        self._early_envs: HostCollectorState | None = None
        self._closing = contextlib.ExitStack()
        self._collector = env_loops.for_training(env, mesh)(
            env,
            first.actor.act,
            first.actor.initial_carry(),
            policy_shapes(first),
            mesh,
            members=len(fixed.roots),
            num_envs=first.context.num_envs,
            length=first.rollout_length,
        )
        with self._closing:
            if isinstance(self._collector, CompiledCollector):
                self.start_early()  # Their program then compiles while the others are traced.
            self.lowered = self._lower_all(fixed)
            self._closing = self._closing.pop_all()

    def _lower_all(self, fixed: FixedInputs) -> list[Lowered]:
        collecting = self._collector.lower()
        rollout = self._collector.rollout_shapes

        def init(algorithm: Algorithm, key: Array) -> TrainState:
            carry = jax.vmap(algorithm.actor.initial_carry, axis_size=algorithm.context.num_envs)()
            return begin(algorithm, key, carry, rollout)

        starting = _lower(self._mesh, init, fixed)
        learning = _lower(
            self._mesh,
            train_step,
            fixed,
            (starting.out_info[0], STATE_SPECS),
            (shapes(rollout, len(fixed.roots)), ROLLOUT_SPECS),
            (np.int32(0), SHARED),
        )
        return [starting, learning, *collecting]

    @property
    def seconds(self) -> Mapping[str, float]:
        return self._collector.stopwatch.seconds

    def use(self, programs: list[Compiled]) -> None:
        self._train_step, *collecting = programs
        self._collector.use(collecting)

    def start_early(self) -> None:
        if self._early_roots is not None and not self._early_envs:
            self._early_envs = self.start_envs(self._early_roots, 0)

    def start_envs(self, roots: np.ndarray, iteration: int) -> HostCollectorState:
        if self._early_envs:
            return self._early_envs
        envs = self._collector.start(roots, iteration)
        self._closing.callback(envs.close)
        return envs

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        """The host queues each call while the one before it runs."""
        envs = batch.host_envs
        stopwatch = self._collector.stopwatch
        assert envs

        def update(iteration: int, rollout: Rollout) -> None:
            state = batch.state._replace(collector=envs.carry)
            number = self._mesh.hand_over(np.array(iteration, np.int32), SHARED)
            with batch.guard.changing():
                (batch.state,) = self._train_step(*batch.arguments, state, rollout, number)

        stopwatch.restart()
        for iteration in range(start, stop):
            envs.carry = batch.state.collector
            then = functools.partial(update, iteration)
            self._collector.collect(envs, batch.state.params, batch.fixed.roots, iteration, then)
        stopwatch.lap("learn", batch.state.params)

    def replay(self, envs: HostCollectorState, actions: PyTree, iteration: int) -> None:
        """Steps the envs through the logged actions of one iteration."""
        self._collector.replay(envs, actions, iteration)

    def release(self) -> None:
        self._collector.release()

    def close(self) -> None:
        self._closing.close()


def make_loop(
    env: DeviceEnv | HostEnv, mesh: DeviceMesh, fixed: FixedInputs, early: bool = False
) -> Loop:
    """Returns the loop for an env. If `early`, it trains only this batch, from the start."""
    if isinstance(env, DeviceEnv):
        return DeviceLoop(env, mesh, fixed)
    return HostLoop(env, mesh, fixed, early)


def _lower(
    mesh: DeviceMesh, function: Callable[..., TrainState], fixed: FixedInputs, *rest: Any
) -> Lowered:
    """Lowers `function(algorithm, key, *rest)` for a batch. The first of the `rest` is donated."""
    structure = jax.tree.structure(fixed.algorithms)

    def program(leaves: list[Array], root: Array, data: PyTree, *rest: Any) -> tuple[TrainState]:
        algorithm = with_data(jax.tree.unflatten(structure, leaves), data)
        return (function(algorithm, jax.random.wrap_key_data(root), *rest),)

    program.__name__ = function.__name__
    arguments = zip(fixed.flat(), (BY_MEMBER, BY_MEMBER, SHARED), strict=True)
    return mesh.lower(program, *arguments, *rest, out=(STATE_SPECS,), donate=3 if rest else ())
