"""Finds the float settings that an actor depends on, other than through its parameters.

One actor serves all members of a group, and it is built once. So members that differ in such a
number need groups of their own, and the number cannot follow a schedule. No built-in algorithm has
one, but a user's model may, such as the bounds of a distribution of values.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.algorithms.common.actor import NetworkActor
from jaxrl.config import schedules
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.context import with_data
from jaxrl.errors import UsageError


def of_actor(algorithm: Algorithm) -> list[bytes]:
    """Returns the numbers that the actor may have built in."""
    actor = algorithm.actor
    if type(actor) is NetworkActor:
        leaves = jax.tree.leaves(actor.network.model.options())
    else:
        leaves = jax.tree.leaves(with_data(algorithm, None))
    return [
        np.asarray(x).tobytes() for x in leaves if isinstance(x, float | np.ndarray | jax.Array)
    ]


def check_unscheduled(algorithm: Algorithm) -> None:
    """Refuses a schedule on a number that the algorithm passes to its model."""
    actor = algorithm.actor
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(algorithm))
    if type(actor) is not NetworkActor or is_traced or not of_actor(algorithm):
        return
    at_the_end = schedules.applied(algorithm, jnp.int32(2**31 - 1), 1.0, 1)
    if of_actor(at_the_end) != of_actor(algorithm):
        raise UsageError(
            f"a setting that is passed to {type(actor.network.model).__name__} has a schedule, but "
            "a model is built once. Give the number in the algorithm's exploration()."
        )
