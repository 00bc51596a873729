"""Finds the float settings that an actor depends on, other than through its parameters.

One actor serves all members of a group, and it is built once. So members that differ in such a
number need groups of their own, and the number cannot follow a schedule. No built-in algorithm has
one, but a user's model may, such as the bounds of a distribution of values.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import spaces
from jaxrl.algorithms import ALGORITHMS
from jaxrl.config import schedules
from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.core.context import with_data
from jaxrl.core.convention import first_timestep
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError


def of_actor(algorithm: Algorithm) -> dict[str, float]:
    """Returns the numbers that acting reads from the algorithm itself, by their fields' paths."""
    if type(algorithm) in ALGORITHMS.values():
        return {}
    leaves, structure = jax.tree.flatten_with_path(with_data(algorithm, None))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): x
        for (path, x), is_read in zip(leaves, _read_by_actor(structure), strict=True)
        if is_read
    }


def check_unscheduled(algorithm: Algorithm) -> None:
    """Refuses a schedule on a number that acting reads from the algorithm itself."""
    for path in of_actor(algorithm):
        *groups, name = path.split(".")
        group = functools.reduce(getattr, groups, algorithm)
        if getattr(group, name + schedules.SUFFIX, "constant") != "constant":
            raise UsageError(
                f"{name} has a schedule, but the model or the actor reads it, and those are built "
                "once. Give the number in the algorithm's exploration()."
            )


@functools.lru_cache(maxsize=64)
def _read_by_actor(structure: Any) -> list[bool]:
    """Traces one action, and returns for each leaf of the algorithm whether that has read it."""

    def act(leaves: list[jax.Array], params: PyTree) -> PyTree:
        algorithm = jax.tree.unflatten(structure, leaves)
        spec = algorithm.context.spec
        obs = spaces.zeros(spec.observation, jnp, *spec.agent_shape)
        absent = jnp.zeros(math.prod(spec.agent_shape), bool) if spec.players else None
        step = first_timestep(obs, jnp.zeros(()), absent=absent)
        explorer = algorithm.explorer
        return explorer.act(params, jax.random.key(0), explorer.initial_carry(), step)

    numbers = [jax.ShapeDtypeStruct((), jnp.float32)] * structure.num_leaves
    params = jax.eval_shape(lambda x: _zero_params(jax.tree.unflatten(structure, x)), numbers)
    program = jax.make_jaxpr(act)(numbers, params).jaxpr
    read = {id(x) for equation in program.eqns for x in equation.invars}
    read |= set(map(id, program.outvars))
    return [id(x) in read for x in program.invars[: structure.num_leaves]]


def _zero_params(algorithm: Algorithm) -> PyTree:
    return jax.tree.map(jnp.zeros_like, policy_shapes(algorithm))
