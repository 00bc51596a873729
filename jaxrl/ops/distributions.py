"""Distributions over actions. Leading axes are batch axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.core.types import PyTree

# Keeps log-probabilities finite however far training drives the deviation.
LOG_STD_RANGE = (-10.0, 5.0)
RULED_OUT = -1e9  # a logit whose chance is exactly 0. With -inf, entropies would be NaN
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(16)


class Distribution(Protocol):
    """What a policy head returns."""

    def sample(self, key: Array) -> PyTree: ...

    def mode(self) -> PyTree: ...

    def log_prob(self, action: PyTree) -> Array: ...

    def entropy(self) -> Array: ...

    def kl(self, other: Self) -> Array:
        """KL(self, other): the mean, under this one, of the log of their ratio."""


@dataclass(frozen=True)
class Categorical:
    """One of `logits.shape[-1]` choices, for each entry of an action that has `rank` axes."""

    logits: Array
    rank: int = 0

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self.logits).astype(jnp.int32)

    def mode(self) -> Array:
        return jnp.argmax(self.logits, -1).astype(jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = jax.nn.one_hot(action, self.logits.shape[-1], dtype=bool)
        return _total(jnp.where(chosen, jax.nn.log_softmax(self.logits), 0.0), self.rank + 1)

    def entropy(self) -> Array:
        log_p = jax.nn.log_softmax(self.logits)
        return -_total(jnp.exp(log_p) * log_p, self.rank + 1)

    def kl(self, other: "Categorical") -> Array:
        log_p, log_q = jax.nn.log_softmax(self.logits), jax.nn.log_softmax(other.logits)
        return _total(jnp.exp(log_p) * (log_p - log_q), self.rank + 1)


@dataclass(frozen=True)
class EpsilonGreedy(Categorical):
    """The `best` choice, or with a chance of ε any that is allowed."""

    best: Array = field(kw_only=True)

    @classmethod
    def of(cls, values: Array, epsilon: Array) -> "EpsilonGreedy":
        """Choices that are not allowed have the value `RULED_OUT`."""
        best, allowed = jnp.argmax(values, -1).astype(jnp.int32), values > RULED_OUT
        chances = epsilon * allowed / allowed.sum(-1, keepdims=True)
        chances += (1 - epsilon) * jax.nn.one_hot(best, values.shape[-1], dtype=jnp.float32)
        return cls(jnp.maximum(jnp.log(chances), RULED_OUT), best=best)

    def mode(self) -> Array:
        return self.best


@dataclass(frozen=True)
class Point(Categorical):
    """A row and a column of an image, whose cells have the `logits`, row after row."""

    width: int = field(kw_only=True)

    def sample(self, key: Array) -> Array:
        return jnp.stack(jnp.divmod(super().sample(key), self.width), -1)

    def mode(self) -> Array:
        return jnp.stack(jnp.divmod(super().mode(), self.width), -1)

    def log_prob(self, action: Array) -> Array:
        return super().log_prob(action[..., 0] * self.width + action[..., 1])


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

    def kl(self, other: "Gaussian") -> Array:
        gap = self._log_std() - other._log_std()
        z = (self.mean - other.mean) * jnp.exp(-other._log_std())
        return self._total(0.5 * (jnp.expm1(2 * gap) + jnp.square(z)) - gap)

    def _log_std(self) -> Array:
        return jnp.broadcast_to(jnp.clip(self.log_std, *LOG_STD_RANGE), self.mean.shape)

    def _total(self, x: Array) -> Array:
        return _total(x, self.log_std.ndim)


@dataclass(frozen=True)
class Squashed(Gaussian):
    """The distribution of tanh(u), for a Gaussian u (Haarnoja et al. 2018, app. C).

    Its actions are the u, since in float32 tanh cannot be undone near its bounds. Its `log_std`
    may have batch axes, and an action has `rank` axes.
    """

    rank: int

    def log_prob(self, action: Array) -> Array:
        return super().log_prob(action) - self._total(self._log_slope(action))

    def entropy(self) -> Array:
        """With the mean of the log-slope by Gauss-Hermite quadrature."""
        shape = (-1,) + (1,) * self.mean.ndim
        nodes, weights = (np.float32(x).reshape(shape) for x in (_NODES, _WEIGHTS / _WEIGHTS.sum()))
        slopes = self._log_slope(self.mean[None] + jnp.exp(self._log_std())[None] * nodes)
        return super().entropy() + self._total((slopes * weights).sum(0))

    def _total(self, x: Array) -> Array:
        return _total(x, self.rank)

    def _log_slope(self, u: Array) -> Array:
        return 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))


@dataclass(frozen=True)
class Joint:
    """Independent parts of one action. `parts` is a pytree of distributions."""

    parts: PyTree

    def sample(self, key: Array) -> PyTree:
        parts, shape = jax.tree.flatten(self.parts)
        keys = jax.random.split(key, len(parts))
        return jax.tree.unflatten(shape, [x.sample(k) for x, k in zip(parts, keys, strict=True)])

    def mode(self) -> PyTree:
        return jax.tree.map(lambda part: part.mode(), self.parts)

    def log_prob(self, action: PyTree) -> Array:
        return _added(jax.tree.map(lambda part, x: part.log_prob(x), self.parts, action))

    def entropy(self) -> Array:
        return _added(jax.tree.map(lambda part: part.entropy(), self.parts))

    def kl(self, other: "Joint") -> Array:
        return _added(jax.tree.map(lambda ours, its: ours.kl(its), self.parts, other.parts))


@dataclass(frozen=True)
class Autoregressive:
    """A function, and then those of the arguments that it uses. The others are 0.

    `part` gives each one's distribution, from its name and the parts before it. The entropy is
    that of the parts of the action `taken`, each given those before it. Over this distribution's
    own actions, its mean is the entropy of the whole, which is too long a sum to work out.
    """

    order: tuple[str, ...]  # the function comes first
    uses: np.ndarray  # [functions, parts]
    part: Callable[[str, dict[str, Array]], Distribution]
    taken: dict[str, Array] | None = None  # by default, the mode

    def sample(self, key: Array) -> dict[str, Array]:
        keys = dict(zip(self.order, jax.random.split(key, len(self.order)), strict=True))
        return self._walk(lambda name, part: part.sample(keys[name]))[0]

    def mode(self) -> dict[str, Array]:
        """The likeliest value of each part in turn."""
        return self._walk(lambda _, part: part.mode())[0]

    def log_prob(self, action: dict[str, Array]) -> Array:
        return self._along(action, lambda part, x: part.log_prob(x))

    def entropy(self) -> Array:
        return self._along(self.taken or self.mode(), lambda part, _: part.entropy())

    def _along(
        self, action: dict[str, Array], term: Callable[[Distribution, Array], Array]
    ) -> Array:
        chosen, links = self._walk(lambda name, _: action[name])
        return _added(
            [jnp.where(used, term(part, chosen[name]), 0.0) for name, part, used in links]
        )

    def _walk(
        self, choose: Callable[[str, Distribution], Array]
    ) -> tuple[dict[str, Array], list[tuple[str, Distribution, Array]]]:
        chosen: dict[str, Array] = {}
        links = []
        for name, users in zip(self.order, self.uses.T, strict=True):
            part = self.part(name, dict(chosen))
            x = choose(name, part)
            used = jnp.asarray(users)[chosen.get(self.order[0], x)]
            chosen[name] = jnp.where(jnp.expand_dims(used, range(used.ndim, x.ndim)), x, 0)
            links.append((name, part, used))
        return chosen, links


def _total(x: Array, axes: int) -> Array:
    return x.sum(tuple(range(-axes, 0)))


def _added(tree: PyTree) -> Array:
    return jax.tree.reduce(jnp.add, tree)
