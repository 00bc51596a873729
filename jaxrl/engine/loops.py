"""Runs a chunk of iterations for a batch of members: as one compiled call, or from the host."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Compiled, Lowered

from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.core.context import with_data
from jaxrl.core.env import DeviceEnv, EnvParams, HostEnv
from jaxrl.core.keys import Purpose, derive, roots
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import PyTree
from jaxrl.engine import env_params
from jaxrl.engine.step import TrainState, acting_params, begin, train_step
from jaxrl.ops.batching import largest_of_all
from jaxrl.planning.population import Member
from jaxrl.rollout import host_collector
from jaxrl.rollout.device import DeviceCollector
from jaxrl.rollout.host import ROLLOUT_SPECS, HostLayout, HostState
from jaxrl.rollout.host_collector import HostCollector
from jaxrl.rollout.loop_choice import LoopChoice
from jaxrl.runtime import jax_internals, xla
from jaxrl.runtime.mesh import BY_ENV, BY_MEMBER, SHARED, DeviceMesh, shapes
from jaxrl.runtime.xla import Programs

Donating = Callable[[], AbstractContextManager[Any]]
STATE_SPECS = TrainState(
    algorithm=BY_MEMBER,
    reward_transforms=BY_MEMBER,
    params=BY_MEMBER,
    collector=BY_ENV,
    stats=BY_MEMBER,  # type: ignore[arg-type]
    env_params=BY_MEMBER,  # type: ignore[arg-type]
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

    @classmethod
    def of(cls, members: Sequence[Member]) -> "FixedInputs":
        """Returns the inputs of members that can share a program, in NumPy."""
        algorithms = [member.experiment.algorithm for member in members]
        return cls.stacked(algorithms, roots([member.seed for member in members]))

    @classmethod
    def stacked(cls, algorithms: Sequence[Algorithm], roots: np.ndarray) -> "FixedInputs":
        """Returns the inputs of members with these algorithms and keys, in NumPy."""

        def stack(*leaves: Any) -> np.ndarray:
            return np.array(leaves, _dtype_of(leaves[0]))

        numbers = (with_data(algorithm, None) for algorithm in algorithms)
        return cls(jax.tree.map(stack, *numbers), roots, algorithms[0].context.data)

    def of_members(self, pick: Callable[[PyTree], PyTree]) -> "FixedInputs":
        """Returns the inputs of the members that `pick` takes from a leading axis."""
        return self._replace(algorithms=pick(self.algorithms), roots=pick(self.roots))

    def flat(self) -> tuple[list[Any], Any, PyTree]:
        """Returns them as the programs take them. A list of leaves is quicker to pass."""
        return jax.tree.leaves(self.algorithms), self.roots, self.data


@dataclass
class MemberBatch:
    """The members that one vmapped call trains. `state` has a leading axis over them."""

    fixed: FixedInputs
    state: TrainState
    host_envs: HostState | None
    donating: Donating

    @functools.cached_property
    def arguments(self) -> tuple[list[Any], Any, PyTree]:
        return self.fixed.flat()


@dataclass(frozen=True)
class DeviceProgram:
    """Trains one member on a device env, as pure functions."""

    env: DeviceEnv

    def init(self, algorithm: Algorithm, key: Array) -> TrainState:
        """Returns the state before the first iteration."""
        env_state = env_params.init(algorithm, key)
        current = env_params.in_use(algorithm, env_state.current if env_state else {})
        envs = self.collector(algorithm).init(derive(key, Purpose.ENVS), current)
        params = policy_shapes(algorithm)
        _, rollout = jax.eval_shape(self._collect, algorithm, envs, params, key, {}, {})
        return begin(algorithm, key, envs, rollout, env_state)

    def chunk(
        self, algorithm: Algorithm, key: Array, state: TrainState, bounds: Array, first: Any = 0
    ) -> TrainState:
        """Runs iterations `first + bounds[0]` up to `first + bounds[1]`, in one program for all.

        XLA rounds a constant differently from a traced number. So the env parameters that are there
        only for `adjust` stay constants until it sets one, and a second loop then takes over. Until
        then, a trainer has the bits and the speed of a run that cannot be adjusted.
        """

        def loop(start: Array, stop: Array, state: TrainState, all_in_use: bool) -> TrainState:
            def iterate(iteration: Array, state: TrainState) -> TrainState:
                return self.iterate(algorithm, key, state, first + iteration, all_in_use)

            return jax.lax.fori_loop(start, stop, iterate, state)

        start, stop = bounds
        env_state = state.env_params
        if env_state is None or len(env_state.low) == len(algorithm.context.env_params.in_use):
            return loop(start, stop, state, False)
        middle = jnp.where(largest_of_all(env_state.all_in_use), start, stop)
        return loop(middle, stop, loop(start, middle, state, False), True)

    def iterate(
        self,
        algorithm: Algorithm,
        key: Array,
        state: TrainState,
        iteration: Array,
        all_in_use: bool = False,
    ) -> TrainState:
        """Collects one rollout, and learns from it."""
        iteration = jnp.asarray(iteration, jnp.int32)  # Without jit, a loop counts in Python.
        current, table = {}, {}
        if state.env_params:
            current = env_params.in_use(algorithm, state.env_params.current, all_in_use)
            table = env_params.draw(algorithm, key, state.env_params, iteration, current)
        act_key = derive(key, Purpose.ACT, iteration)
        envs, rollout = self._collect(
            algorithm, state.collector, state.params, act_key, current, table
        )
        state = state._replace(collector=envs)
        return learn_from(algorithm, key, state, rollout, iteration, table)

    def collector(self, algorithm: Algorithm) -> DeviceCollector:
        explorer = algorithm.explorer
        num_envs = algorithm.context.num_envs
        return DeviceCollector(
            self.env, explorer.act, explorer.initial_carry(), num_envs, algorithm.rollout_length
        )

    def _collect(self, algorithm: Algorithm, *arguments: Any) -> tuple[PyTree, Rollout]:
        """Calls `_rollout` in the way that the run is debugged, if it is."""
        debugging = algorithm.context.debugging
        return debugging.run("rollout", self._rollout, (algorithm, *arguments), _of_envs)

    @functools.partial(jax.jit, static_argnums=0)  # With this, `init` and `chunk` share one trace.
    def _rollout(
        self, algorithm: Algorithm, envs: PyTree, params: PyTree, key: Array, *env_params: EnvParams
    ) -> tuple[PyTree, Rollout]:
        with jax.named_scope("collect"):
            return self.collector(algorithm).collect(envs, params, key, *env_params)


def _of_envs(result: tuple[PyTree, Rollout]) -> list[tuple[str, Array]]:
    """Returns the arrays of a rollout that must be finite, for `debugging.Mode.run`."""
    _, rollout = result
    steps = rollout.steps
    parts = {"an observation": steps.obs, "an action": rollout.action, "a reward": steps.reward}
    return [
        (f"{name} became NaN or infinite", x)
        for name, tree in parts.items()
        for x in jax.tree.leaves(tree)
    ]


def lower_for_device(env: DeviceEnv, mesh: DeviceMesh, fixed: FixedInputs) -> Programs:
    """Lowers a `DeviceLoop`'s program, and "init", which maps `fixed.flat()` to `(state,)`."""
    program = DeviceProgram(env)
    init = _lower(mesh, program.init, fixed)
    yield "init", init
    state = (init.out_info[0], STATE_SPECS)
    bounds = (np.zeros(2, np.int32), SHARED)
    yield "chunk", _lower(mesh, program.chunk, fixed, state, bounds)


class DeviceLoop:
    """Trains batches on device envs, which are part of the state. A whole chunk is one call."""

    def __init__(self, mesh: DeviceMesh, programs: Mapping[str, Compiled]) -> None:
        self._mesh = mesh
        self._chunk = programs["chunk"]

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        """Runs the iterations from `start` up to `stop`, and replaces the batch's state."""
        bounds = self._mesh.hand_over(np.array([start, stop], np.int32), SHARED)
        with batch.donating():
            (batch.state,) = self._chunk(*batch.arguments, batch.state, bounds)


def host_layout(env: HostEnv, mesh: DeviceMesh, fixed: FixedInputs) -> HostLayout:
    """Returns the layout of a batch's host envs."""
    # What acting needs of the swept numbers is in its parameters, so one actor serves all.
    first = jax.tree.map(lambda x: x[0], fixed.algorithms)
    return HostLayout(
        env,
        first.explorer.act,
        first.explorer.initial_carry(),
        policy_shapes(first),
        mesh,
        members=len(fixed.roots),
        num_envs=first.context.num_envs,
        length=first.rollout_length,
    )


def lower_for_host(layout: HostLayout, fixed: FixedInputs) -> Programs:
    """Lowers a `HostLoop`'s programs, and "init", which maps `fixed.flat()` to `(state,)`."""

    def init(algorithm: Algorithm, key: Array) -> TrainState:
        return _init_for_host(algorithm, key, layout.rollout)

    yield from host_collector.lower(layout).items()
    starting = _lower(layout.mesh, init, fixed)
    yield "init", starting
    number = (np.int32(0), SHARED)
    env_state = starting.out_info[0].env_params
    table = {}
    if env_state:
        rest = ((env_state, BY_MEMBER), number)
        drawing = _lower(layout.mesh, env_params.draw, fixed, *rest, gives_state=False)
        yield "draw", drawing
        (table,) = drawing.out_info
    learning = _lower(
        layout.mesh,
        learn_from,
        fixed,
        (starting.out_info[0]._replace(collector=()), STATE_SPECS),
        (shapes(layout.rollout, layout.members), ROLLOUT_SPECS),
        number,
        (table, BY_MEMBER),
    )
    yield "train_step", learning


class HostLoop:
    """Trains batches on host envs. Each iteration collects a rollout, and then calls the update."""

    def __init__(
        self, choice: LoopChoice, programs: Mapping[str, Compiled], iterations: int
    ) -> None:
        self.collector = HostCollector(choice, programs)
        self._iterations = iterations
        self._mesh = choice.layout.mesh
        self._train_step = programs["train_step"]
        self._draw = programs.get("draw")

    def advance(self, batch: MemberBatch, start: int, stop: int) -> None:
        """Does what `DeviceLoop.advance` does, and leaves the episodes that end in the envs."""
        envs = batch.host_envs
        collector = self.collector
        assert envs
        envs.carry, envs.episodes = batch.state.collector, []
        collector.stopwatch.restart()
        for iteration in range(start, stop):
            number = self._mesh.hand_over(np.array(iteration, np.int32), SHARED)
            table = {}
            if self._draw:
                (table,) = self._draw(*batch.arguments, batch.state.env_params, number)
                on_host = self._mesh.get((table, batch.state.env_params.all_in_use))  # type: ignore[union-attr]
                envs.at_resets = env_params.in_use(batch.fixed.algorithms, *on_host)
            rollout = collector.collect(envs, batch.state.params, batch.fixed.roots, iteration)
            # A reset's parameters may depend on this update, and so cannot be drawn before it.
            if not self._draw and iteration + 1 < self._iterations:
                collector.reset_ahead(envs)
            learner = batch.state._replace(collector=())
            with batch.donating():
                (learner,) = self._train_step(*batch.arguments, learner, rollout, number, table)
                batch.state = learner._replace(collector=envs.carry)  # A checkpoint holds both.
            collector.record(envs, rollout, iteration)
        collector.stopwatch.lap("learn", batch.state.params)


def leaves_in_use(env: DeviceEnv | HostEnv, algorithm: Algorithm) -> dict[str, list[bool]]:
    """Returns which leaves of an algorithm, apart from its data, an iteration depends on.

    The result has a list for the "update", whose metrics do not count, and one for "acting".
    """
    numbers = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), _dtype_of(x)), with_data(algorithm, None)
    )
    data = shapes(algorithm.context.data)
    key = jax.eval_shape(lambda: jax.random.key(0))
    rollout: tuple[Rollout, ...] = ()
    init: Callable[..., TrainState] = _init_for_host
    iterate: Callable[..., TrainState] = learn_from
    if isinstance(env, DeviceEnv):
        init, iterate = DeviceProgram(env).init, DeviceProgram(env).iterate
    else:
        fixed = FixedInputs.stacked([algorithm], np.zeros((1, 2), np.uint32))
        rollout = (host_layout(env, DeviceMesh(xla.local_devices()[:1]), fixed).rollout,)
    state = jax.eval_shape(init, with_data(numbers, data), key, *rollout)

    def results(numbers: Algorithm, data: PyTree, key: Array, state: Any, *rest: Any) -> PyTree:
        algorithm = with_data(numbers, data)
        learnt = iterate(algorithm, key, state, *rest)._replace(params=(), collector=(), stats=())  # type: ignore[arg-type]
        return {"update": learnt, "acting": acting_params(algorithm, state.algorithm, rest[-1])}

    traced = jax.jit(results).trace(numbers, data, key, state, *rollout, np.int32(0))
    readers = [path[0].key for path, _ in jax.tree.leaves_with_path(traced.out_info)]
    return {
        name: jax_internals.inputs_needed(traced, [reader == name for reader in readers])
        for name in ("update", "acting")
    }


def _init_for_host(algorithm: Algorithm, key: Array, rollout: Rollout) -> TrainState:
    carry = jax.vmap(algorithm.explorer.initial_carry, axis_size=algorithm.context.num_envs)()
    env_state = env_params.init(algorithm, key)
    env_state = env_state and env_state._replace(first=env_state.current)
    return begin(algorithm, key, carry, rollout, env_state)


def learn_from(
    algorithm: Algorithm,
    key: Array,
    state: TrainState,
    rollout: Rollout,
    iteration: Array,
    table: EnvParams | None = None,
) -> TrainState:
    """Learns from a rollout whose resets took their parameters from `table`."""
    if state.env_params is None:
        return train_step(algorithm, key, state, rollout, iteration)
    if table is None:
        table = env_params.draw(algorithm, key, state.env_params, iteration)
    env_state, metrics = env_params.update(
        algorithm, key, state.env_params, table, rollout, iteration, state.params
    )
    state = state._replace(env_params=env_state)
    return train_step(algorithm, key, state, rollout, iteration, metrics)


def _dtype_of(leaf: Any) -> Any:
    """Returns the dtype in which the programs take a leaf of an algorithm."""
    return jax.dtypes.canonicalize_dtype(leaf.dtype) if hasattr(leaf, "dtype") else np.float32


def _lower(
    mesh: DeviceMesh,
    function: Callable[..., Any],
    fixed: FixedInputs,
    *rest: Any,
    gives_state: bool = True,
) -> Lowered:
    """Lowers `function(algorithm, key, *rest)` for a batch.

    If it `gives_state`, the first of the `rest` is the old state, which is donated.
    """
    structure = jax.tree.structure(fixed.algorithms)

    def program(leaves: list[Array], root: Array, data: PyTree, *rest: Any) -> tuple[TrainState]:
        algorithm = with_data(jax.tree.unflatten(structure, leaves), data)
        return (function(algorithm, jax.random.wrap_key_data(root), *rest),)

    program.__name__ = function.__name__
    arguments = zip(fixed.flat(), (BY_MEMBER, BY_MEMBER, SHARED), strict=True)
    trains = bool(rest) and gives_state
    return mesh.lower(
        program,
        *arguments,
        *rest,
        out=(STATE_SPECS if gives_state else BY_MEMBER,),
        donate=3 if trains else (),
        debugged=trains and any(fixed.algorithms.context.debugging),
    )
