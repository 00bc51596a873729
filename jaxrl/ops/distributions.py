"""Distributions over actions. Leading axes are batch axes."""

import math
from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.types import PyTree

# Keeps log-probabilities finite however far training drives the deviation.
LOG_STD_RANGE = (-10.0, 5.0)


class Distribution(Protocol):
    """What a policy head returns."""

    def sample(self, key: Array) -> PyTree: ...

    def mode(self) -> PyTree: ...

    def log_prob(self, action: PyTree) -> Array: ...

    def entropy(self) -> Array: ...


@dataclass(frozen=True)
class Categorical:
    """One of `logits.shape[-1]` choices."""

    logits: Array

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self.logits).astype(jnp.int32)

    def mode(self) -> Array:
        return jnp.argmax(self.logits, -1).astype(jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = jax.nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return jnp.where(chosen, jax.nn.log_softmax(self.logits), 0.0).sum(-1)

    def entropy(self) -> Array:
        log_p = jax.nn.log_softmax(self.logits)
        return -(jnp.exp(log_p) * log_p).sum(-1)


@dataclass(frozen=True)
class Gaussian:
    """Independent normals. `log_std` has the shape of one action."""

    mean: Array
    log_std: Array

    def sample(self, key: Array) -> Array:
        noise = jax.random.normal(key, self.mean.shape, self.mean.dtype)
        return self.mean + jnp.exp(self._log_std()) * noise

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self._log_std())
        return self._total(-0.5 * jnp.square(z) - self._log_std() - 0.5 * math.log(2 * math.pi))

    def entropy(self) -> Array:
        return self._total(self._log_std() + 0.5 * math.log(2 * math.pi * math.e))

    def _log_std(self) -> Array:
        return jnp.broadcast_to(jnp.clip(self.log_std, *LOG_STD_RANGE), self.mean.shape)

    def _total(self, x: Array) -> Array:
        return x.sum(tuple(range(-self.log_std.ndim, 0)))
