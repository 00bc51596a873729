"""The rewards that goal envs would have given for other goals, as functions that JAX can trace."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError


@dataclass(frozen=True)
class Fetch:
    """envpool's Fetch tasks, which offer no `compute_reward`, and never terminate."""

    dense: bool
    threshold: float

    def __call__(self, achieved: Array, desired: Array) -> tuple[Array, None]:
        distance = jnp.linalg.norm(achieved - desired, axis=-1)
        return -(distance if self.dense else (distance > self.threshold).astype("float32")), None


@dataclass(frozen=True, eq=False)
class OnDevice:
    """Calls the methods of an env that is written in JAX, for one goal at a time."""

    env: Any

    def __call__(self, achieved: PyTree, desired: PyTree) -> tuple[Array, Array | None]:
        def ask(name: str, dtype: str) -> Any:
            def one(*goals: PyTree) -> Array:
                return jnp.asarray(getattr(self.env, name)(*goals, {}), dtype).reshape(())

            try:
                return jax.vmap(one)(achieved, desired) if hasattr(self.env, name) else None
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                raise UsageError(
                    f"the env's {name}(achieved_goal, desired_goal, info) must be JAX code that "
                    f"gives one number, with an empty info. It raised {cause}"
                ) from error

        return ask("compute_reward", "float32"), ask("compute_terminated", "bool")


@dataclass(frozen=True, eq=False)
class OnHost:
    """Calls back to Python. `ask` takes batches of goals, and returns `[2, B]`."""

    ask: Callable[[PyTree, PyTree], np.ndarray]
    terminates: bool  # whether the second row says so

    def __call__(self, achieved: PyTree, desired: PyTree) -> tuple[Array, Array | None]:
        like = jax.ShapeDtypeStruct((2, len(jax.tree.leaves(achieved)[0])), jnp.float32)

        def on_host(*goals: PyTree) -> np.ndarray:
            return self.ask(*jax.tree.map(np.array, goals))

        reward, ended = jax.pure_callback(
            on_host, like, achieved, desired, vmap_method="sequential"
        )
        return reward, ended != 0 if self.terminates else None
