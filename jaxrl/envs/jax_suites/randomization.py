"""Domain randomisation, which gives each episode of a Playground env a model of its own."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array
from mujoco_playground import wrapper

from jaxrl.errors import UsageError

# As in Playground, it maps a model and N keys to a model with a first axis of N in some of its
# fields, and to `in_axes`, which is a model with 0 in those fields and None in the others.
Randomizer = Callable[[Any, Array], tuple[Any, Any]]

_DRAWN = "drawn_model"  # The key in a state's `info` of the episode's fields, by their index.


class Randomized(wrapper.Wrapper):  # type: ignore[misc]  # Playground has no types.
    """Calls the randomiser at each reset, and keeps the fields that it draws in the state."""

    def __init__(self, env: Any, randomizer: Randomizer) -> None:
        super().__init__(env)
        if getattr(env.unwrapped, "_mjx_model", None) is not env.mjx_model:
            raise UsageError(
                "domain_randomization needs an env that keeps its mjx_model in self._mjx_model, "
                "which each episode's model replaces."
            )
        self._randomizer = randomizer
        self._nominal = env.mjx_model
        self._shared, self._indices = _shared_fields(self._nominal, randomizer)

    def reset(self, rng: Array) -> Any:
        rng, key = jax.random.split(rng)
        fields = jax.tree.leaves(self._randomizer(self._nominal, key[None])[0])
        return self._call({n: fields[n][0] for n in self._indices}, self.env.reset, rng)

    def step(self, state: Any, action: Array) -> Any:
        info = dict(state.info)
        return self._call(info.pop(_DRAWN), self.env.step, state.replace(info=info), action)

    def _call(self, drawn: dict[int, Array], method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the env's `reset` or `step` while it has the episode's model."""
        fields = [drawn.get(n, x) for n, x in enumerate(self._shared)]
        model = jax.tree.unflatten(jax.tree.structure(self._nominal), fields)
        with mock.patch.object(self.env.unwrapped, "_mjx_model", model):
            state = method(*arguments)
        return state.replace(info=state.info | {_DRAWN: drawn})


def _shared_fields(model: Any, randomizer: Randomizer) -> tuple[list[Any], list[int]]:
    """Tries a randomiser, and returns its model's fields and the indices of those that it draws."""
    count = 7  # An axis of another meaning is unlikely to have this length.
    result = randomizer(model, jax.random.split(jax.random.PRNGKey(0), count))
    is_pair = isinstance(result, tuple) and len(result) == 2
    if not is_pair or not all(isinstance(x, type(model)) for x in result):
        raise UsageError(
            "domain_randomization: the randomiser must return (model, in_axes), where in_axes is a "
            f"model with 0 in the drawn fields. It returned {type(result).__name__}."
        )
    structure: Any = jax.tree.structure(model)
    fields, axes = (structure.flatten_up_to(x) for x in result)
    for (path, nominal), field, axis in zip(
        jax.tree.leaves_with_path(model), fields, axes, strict=True
    ):
        expected = jnp.shape(nominal) if axis is None else (count, *jnp.shape(nominal))
        if axis not in (None, 0) or jnp.shape(field) != expected:
            raise UsageError(
                f"domain_randomization: for {count} keys, the randomiser gives model"
                f"{jax.tree_util.keystr(path)} the shape {jnp.shape(field)} and in_axes {axis}. It "
                f"must have the shape {(count, *jnp.shape(nominal))} and in_axes 0, or the shape "
                f"{jnp.shape(nominal)} and in_axes None."
            )
    indices = [n for n, axis in enumerate(axes) if axis is not None]
    if not indices:
        raise UsageError("domain_randomization: the randomiser's in_axes mark no field as drawn.")
    return fields, indices
