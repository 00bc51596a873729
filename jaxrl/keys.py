"""Every random number of a run derives from one root key, by purpose."""

import enum

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Purpose(enum.IntEnum):
    """What a derived key is for. The numbers decide the bits of every run: only add to them."""

    INIT = 0
    ENVS = 1
    ACT = 2
    LEARN = 3
    EVALUATE = 4


def derive(key: Array, purpose: Purpose, iteration: ArrayLike = 0) -> Array:
    """The key for one purpose at one iteration."""
    return jax.random.fold_in(jax.random.fold_in(key, int(purpose)), iteration)


def per_env(key: Array, num_envs: int) -> Array:
    """One key for each env. Env i's key does not depend on how many envs there are."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(num_envs))


def per_step(key: Array, length: int, num_envs: int) -> Array:
    """One key for each row of a rollout, `[T, N]`."""
    return jax.vmap(lambda k: jax.random.split(k, length), out_axes=1)(per_env(key, num_envs))


def env_seeds(key: Array, num_envs: int) -> list[int]:
    """Unrelated 31-bit seeds for envs that take integers."""
    bits = jax.vmap(lambda k: jax.random.bits(k, dtype=jnp.uint32))(per_env(key, num_envs))
    return [int(word) >> 1 for word in jax.device_get(bits)]
