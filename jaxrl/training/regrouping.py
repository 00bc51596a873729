"""One back end may give as an array the numbers that another gives as a tuple, as in Blackjack."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from jaxrl.core.types import PyTree
from jaxrl.spaces import Box, Discrete, Space, Tuple
from jaxrl.spaces.env_spec import EnvSpec


def for_policy(spec: EnvSpec, made_for: EnvSpec) -> tuple[EnvSpec, Callable[[PyTree], PyTree]]:
    """`spec` with its observation grouped as the policy's is, and a function that regroups one."""
    ours, its = spec.steps.raw, made_for.steps.raw
    if spec.mask or not (_hold_the_same(ours, its) or _hold_the_same(its, ours)):
        return spec, lambda obs: obs

    def regroup(obs: PyTree) -> PyTree:
        if isinstance(its, Box):
            return jnp.stack(obs, -1).astype(its.dtype)
        return tuple(jnp.unstack(obs.astype(Discrete.dtype), axis=-1))

    steps = dataclasses.replace(spec.steps, raw=its)
    return dataclasses.replace(spec, observation=steps.space, preprocessing=steps), regroup


def _hold_the_same(array: Space, numbers: Space) -> bool:
    if not isinstance(array, Box) or not isinstance(numbers, Tuple):
        return False
    parts = numbers.parts
    return array.shape == (len(parts),) and all(isinstance(part, Discrete) for part in parts)
