"""Keeps an env's parameters in the training state, draws them, and runs the curricula.

Before each rollout of T steps, `draw` fills a table `[T, N]` for each parameter. An env that resets
on step t takes row t, and keeps those values for the whole episode. After the rollout, `update`
works out which episode had which values. So the envs need nothing but that table, whether they
step on the device or on the host.

The functions are for one member, and follow the plan in `algorithm.context.env_params`.
"""

import functools
import zlib
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config import schedules
from jaxrl.core import contract, keys
from jaxrl.core.algorithm import Algorithm, policy_shapes, with_actors_carry
from jaxrl.core.context import at_iteration
from jaxrl.core.curriculum import Episodes
from jaxrl.core.env import EnvParams
from jaxrl.core.keys import Purpose, derive
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import Metrics, PyTree
from jaxrl.envs import params


class EnvParamState(NamedTuple):
    """One member's env parameters. A checkpoint stores these fields by name.

    Attributes:
        current: The values in each env's running episode, `[N, ...]`.
        first: Those of the first episodes of host envs, from which `exact_resume` starts again.
        low: The lower end of the range from which new episodes draw, before any schedule.
        high: The upper end. It equals `low` for a parameter that is not randomised.
        curriculum: The state of each curriculum, by its name in snake case.
        all_in_use: Whether `adjust` has set a parameter that the settings do not.
    """

    current: EnvParams
    first: EnvParams
    low: EnvParams
    high: EnvParams
    curriculum: dict[str, PyTree]
    all_in_use: Any


def init(algorithm: Algorithm, root: Array) -> EnvParamState | None:
    """Returns the state with the values of the first episodes, or None if there is no plan."""
    plan = algorithm.context.env_params
    if plan is None:
        return None
    key = derive(root, Purpose.CURRICULUM)
    curriculum = {
        x.prefix(): contract.arrays(x, "init", x.init(_key_for(key, x.prefix())))
        for x in algorithm.context.curriculum
    }
    low, high = jax.tree.map(jnp.asarray, (plan.low, plan.high))
    state = EnvParamState({}, {}, low, high, curriculum, jnp.zeros((), bool))
    start = jnp.zeros((), jnp.int32)
    first = _draw(algorithm, state, derive(root, Purpose.ENV_PARAMS), start, 1, low)
    return state._replace(current={name: x[0] for name, x in first.items()})


def in_use(algorithm: Algorithm, values: EnvParams, all_in_use: Any = False) -> EnvParams:
    """Returns those of the `values` that the envs get. The others stay at the env's defaults."""
    if not values or np.any(all_in_use):
        return values
    return {name: values[name] for name in algorithm.context.env_params.in_use}


def metric_shapes(
    algorithm: Algorithm, root: Array, state: EnvParamState | None, rollout: Rollout
) -> Metrics:
    """Returns the shapes of the metrics of `update`. Only the shapes of `rollout` count."""
    if state is None:
        return {}
    start = jnp.zeros((), jnp.int32)
    table = jax.eval_shape(draw, algorithm, root, state, start)
    weights = policy_shapes(algorithm) if algorithm.context.curriculum else None
    return jax.eval_shape(update, algorithm, root, state, table, rollout, start, weights)[1]


def draw(
    algorithm: Algorithm,
    root: Array,
    state: EnvParamState,
    iteration: Array,
    names: Collection[str] | None = None,
) -> EnvParams:
    """Returns the table `[T, N, ...]` for one rollout, of all parameters or of those in `names`."""
    key = derive(root, Purpose.ENV_PARAMS, iteration + 1)
    names = state.low if names is None else names
    return _draw(algorithm, state, key, iteration, algorithm.rollout_length, names)


def update(
    algorithm: Algorithm,
    root: Array,
    state: EnvParamState,
    table: EnvParams,
    rollout: Rollout,
    iteration: Array,
    weights: PyTree,
) -> tuple[EnvParamState, Metrics]:
    """Notes the values with which the envs have reset in a rollout, and updates the curricula.

    `weights` are the parameters of the policy that has collected the rollout.
    """
    steps = rollout.steps
    was_reset = steps.last[:-1]
    length, num_envs = was_reset.shape
    latest_reset = jax.lax.cummax(jnp.where(was_reset, jnp.arange(1, length + 1)[:, None], 0))
    by_step = {
        name: jnp.concatenate([state.current[name][None], x])[latest_reset, jnp.arange(num_envs)]
        for name, x in table.items()
    }
    named = in_use(algorithm, by_step)
    episodes = Episodes(
        steps.episode_last[1:],
        named,
        steps.episode_return[1:],
        steps.length[1:],
        steps.terminated[1:],
        rollout,
        functools.partial(_critic_values, algorithm, weights, root, rollout),
    )
    metrics = {f"env_param_{name}": x.mean(dtype=jnp.float32) for name, x in named.items()}
    key = derive(root, Purpose.CURRICULUM, iteration + 1)
    debugging = algorithm.context.debugging
    curriculum_states = {}
    for curriculum in _curricula_at(algorithm, iteration):
        name = curriculum.prefix()
        arguments = (state.curriculum[name], _key_for(key, name), episodes)
        with contract.explaining_tracers():
            # Nothing is watched, since a curriculum may mark an unseen level with NaN or infinity.
            result = debugging.run("update", curriculum.update, arguments, watch=lambda _: [])
        new, new_metrics = contract.unpack(curriculum, "update", result, "state", "metrics")
        curriculum_states[name] = contract.same_state(
            curriculum, "update", state.curriculum[name], new
        )
        new_metrics = contract.scalars(curriculum, "update", new_metrics)
        metrics = contract.merged_metrics(curriculum, metrics, new_metrics)
    current = state.current | {name: x[-1] for name, x in by_step.items()}
    return state._replace(current=current, curriculum=curriculum_states), metrics


def _critic_values(algorithm: Algorithm, weights: PyTree, key: Array, rollout: Rollout) -> Array:
    """Returns the values of a rollout's timesteps. The actor acts again only for its memory."""
    actor = algorithm.actor

    def value_and_carry(carry: PyTree, step: TimeStep) -> tuple[PyTree, Array]:
        return actor.act(weights, key, carry, step)[1], actor.value(weights, carry, step)

    carry = with_actors_carry(algorithm, rollout).carry
    return jax.lax.scan(jax.vmap(value_and_carry), carry, rollout.steps)[1]


def _draw(
    algorithm: Algorithm,
    state: EnvParamState,
    key: Array,
    iteration: Array,
    length: int,
    names: Collection[str],
) -> EnvParams:
    """Draws `[length, N, ...]` values. Those of one parameter do not depend on the others."""
    context = algorithm.context
    ends = {"low": dict(state.low), "high": dict(state.high)}
    for name, end, schedule in context.env_params.schedules:
        start = ends[end][name]
        batch = context.num_envs * algorithm.rollout_length
        value = schedules.value(start.astype(float), schedule, iteration, context.iterations, batch)
        is_float = start.dtype == jnp.float32
        ends[end][name] = jnp.asarray(value if is_float else jnp.round(value), start.dtype)

    lead = (length, context.num_envs)
    table = {
        name: _uniform(_key_for(key, name), lead, ends["low"][name], ends["high"][name])
        for name in names
        if name not in context.env_params.from_curriculum
    }
    for curriculum in _curricula_at(algorithm, iteration):

        def sample(key: Array, env: Array, curriculum: Any = curriculum) -> EnvParams:
            values = curriculum.sample(state.curriculum[curriculum.prefix()], key, env)
            where = f"{type(curriculum).__name__}.sample"
            return {
                name: params.converted(x, state.low[name], f"{where}: {name}")
                for name, x in values.items()
            }

        episode_keys = keys.per_step(_key_for(key, type(curriculum).__name__), *lead)
        table |= jax.vmap(jax.vmap(sample), (0, None))(episode_keys, jnp.arange(context.num_envs))
    return table


def _uniform(key: Array, lead: tuple[int, int], low: Array, high: Array) -> Array:
    """Draws from `low` up to `high`, and gives exactly `low` where there is nothing in between."""
    shape = lead + low.shape
    if low.dtype == bool:
        return jnp.broadcast_to(low, shape)
    draw_between = jax.random.uniform if low.dtype == jnp.float32 else jax.random.randint
    values = draw_between(key, shape, dtype=low.dtype, minval=low, maxval=high)
    return jnp.where(low < high, values, low)


def _curricula_at(algorithm: Algorithm, iteration: Array) -> list[Any]:
    """Returns the curricula with the step count, and with the settings of this iteration."""
    context = algorithm.context
    batch = context.num_envs * algorithm.rollout_length
    curricula = at_iteration(context.curriculum, iteration, batch)
    return [schedules.applied(x, iteration, context.iterations, batch) for x in curricula]


def _key_for(key: Array, name: str) -> Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
