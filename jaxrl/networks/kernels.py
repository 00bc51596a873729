"""Chooses between JAX's own derivatives and the faster ones that some layers write by hand.

The hand-written ones are in `dense.py`, `convolution.py`, `conv_products.py` and `recurrent.py`.
The trainer turns them on around each update, so neither an algorithm nor a model has to ask for
them. The choice is part of the key under which JAX caches a trace.
"""

import contextlib
from typing import Any

import jax

_MODE = jax.make_user_context("plain")
_ROUNDS = jax.make_user_context(False)
_ROUNDS_RESULTS = jax.make_user_context(False)


def for_gradients(platform: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which layers use the gradients that are fastest on `platform`."""
    return _MODE("cpu gradient" if platform == "cpu" else "gradient")


def plain() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which layers compute exactly as they do when acting."""
    return _MODE("plain")


def forward_mode() -> contextlib.AbstractContextManager[Any]:
    """Returns the context that `jax.jvp` through a network needs.

    Hand-written gradients have no forward mode, so in this context no layer uses one.
    """
    return _MODE("forward")


def rounding_gradients() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a CPU may compute a large dense layer's gradient in bfloat16."""
    return _ROUNDS(True)


def may_round_gradients() -> bool:
    """Returns whether the caller is inside `rounding_gradients`."""
    return _ROUNDS.value


def rounding_results() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which a layer that rounds for its gradient does so for its result too.

    It suits a loss that compares nothing with what the network computed when it acted.
    """
    return _ROUNDS_RESULTS(True)


def may_round_results() -> bool:
    """Returns whether the caller is inside `rounding_results`."""
    return _ROUNDS_RESULTS.value


def in_gradient() -> bool:
    """Returns whether a gradient is about to be taken, on any platform."""
    return _MODE.value in ("gradient", "cpu gradient")


def in_cpu_gradient() -> bool:
    """Returns whether a gradient is about to be taken on a CPU."""
    return _MODE.value == "cpu gradient"


def in_forward_mode() -> bool:
    """Returns whether the caller is inside `forward_mode`."""
    return _MODE.value == "forward"
