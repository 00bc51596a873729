"""Users' own Flax modules, as the encoder or as the whole network."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
from jax import Array, lax

from jaxrl import spaces
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.networks.convolution import cpu_convolve
from jaxrl.networks.inputs import channels_last
from jaxrl.spaces import Box, Dict, Leaf, Space
from jaxrl.spaces.env_spec import EnvSpec

_SIZE = "action_size"


def instance(code: ObjectRef, action_size: int) -> Any:
    """The module, from itself, its class or a function. Those may ask for `action_size`."""
    made = code.value
    if callable(made) and not isinstance(made, nn.Module):
        asks = _SIZE in inspect.signature(made).parameters
        made = made(**{_SIZE: action_size} if asks else {})
    if not isinstance(made, nn.Module):
        raise UsageError(f"{code.short_name} gives {made!r:.100}, and not a flax.linen.Module.")
    return made


def as_function(module: nn.Module) -> Any:
    """A bound module with its variables, as a function that can be called anywhere."""
    unbound, variables = module.unbind()
    return lambda *arguments: unbound.apply(variables, *arguments)


def observation(spec: EnvSpec, parts: dict[str, Array]) -> PyTree:
    """`parts` in the structure of the env's observations, with images as `[B, H, W, C]`."""
    return _shaped(spec.steps.space, parts, spec.own_path)


def _shaped(space: Space, parts: dict[str, Array], path: str) -> PyTree:
    if isinstance(space, Leaf):
        x = parts.get(path)
        is_image = x is not None and isinstance(space, Box) and space.layout
        return channels_last(space, x) if is_image else x  # type: ignore[arg-type]
    own = spaces.children(space).items()
    made = {key: _shaped(part, parts, spaces.joined(path, key)) for key, part in own}
    if isinstance(space, Dict):
        return {key: x for key, x in made.items() if jax.tree.leaves(x)}
    return tuple(made.values())


def check_output(code: ObjectRef, what: str, x: Any, fits: bool, wanted: str) -> None:
    if not fits:
        found = jax.tree.map(lambda leaf: list(getattr(leaf, "shape", ())), x)
        raise UsageError(
            f"{code.short_name} returns {what} of shape {found} for a batch of 1, but must return "
            f"{wanted}."
        )


@contextlib.contextmanager
def fast_gradients(wanted: bool) -> Iterator[None]:
    """Gives `nn.Conv` the form whose gradient a CPU computes fast inside a loop."""

    def intercept(method: Any, arguments: Any, options: Any, context: Any) -> Any:
        module = context.module
        if isinstance(module, nn.Conv) and module.conv_general_dilated is None:
            object.__setattr__(module, "conv_general_dilated", _convolve)
        return method(*arguments, **options)

    with nn.intercept_methods(intercept) if wanted else contextlib.nullcontext():
        yield


def _convolve(x: Array, kernel: Array, strides: Any, padding: Any, **options: Any) -> Array:
    dilations = (*options["lhs_dilation"], *options["rhs_dilation"])
    if (
        x.ndim == 4
        and strides[0] == strides[1]
        and {*dilations, options["feature_group_count"]} == {1}
    ):
        return cpu_convolve(x, kernel, strides[0], padding)
    return lax.conv_general_dilated(x, kernel, strides, padding, **options)
