"""An algorithm without a network, for tests of everything around the algorithm.

It adds little to a run's compilation, and learns nothing. Its weights depend on the observations,
actions, rewards, episode ends and keys, so runs that differ in those differ in `params_sha256`.

A test module that uses it starts with `as_built_in = trivial.as_built_in`. Child processes do not
know it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
import jaxrl.cli.train  # It lists the algorithms when it is imported, which must not include ours.
from jaxrl import spaces
from jaxrl.algorithms import ALGORITHMS
from tests import support

SIZES = {name: support.SMALL[name] for name in ("num_envs", "rollout_length")}


def _uniform(key, size):
    """Returns numbers in [0, 1) from a key's own bits, since a real draw is slow to lower."""
    odd = np.arange(1, 2 * size, 2, dtype=np.uint32) * np.uint32(2654435761)
    return (jax.random.key_data(key)[1] * odd >> 8) / 2**24


def _flat(tree):
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in jax.tree.leaves(tree)])


def _digest(tree):
    """Returns one number that depends on every entry of a tree and on their order."""
    x = _flat(tree)
    return x @ jnp.cos(jnp.arange(x.size, dtype=jnp.float32))


@dataclass(frozen=True)
class TrivialActor:
    """Acts greedily by a linear function of the observation, and else uniformly. It has no mask."""

    spec: jaxrl.EnvSpec

    def initial_carry(self):
        return ()

    def act(self, params, key, carry, step, *, greedy=False):
        leaves = spaces.leaves(self.spec.action).values()
        sizes = [math.prod(leaf.shape) for leaf in leaves]
        value = self.value(params, carry, step)
        share = (1 + jnp.sin(value + np.arange(sum(sizes), dtype=np.float32))) / 2
        if not greedy:
            share = (share + _uniform(key, sum(sizes))) % 1
        parts = map(_action, leaves, jnp.split(share, np.cumsum(sizes)[:-1]))
        return spaces.assemble(self.spec.action, parts), carry, value

    def value(self, params, carry, step):
        spaces.apply(
            lambda leaf, x: chex.assert_shape(x, leaf.shape), self.spec.observation, step.obs
        )
        x = _flat(step.obs)
        frequency, phase, bias = params["weights"]
        slopes = jnp.sin(frequency * jnp.arange(x.size, dtype=jnp.float32) + phase)
        return (x * slopes).sum() + bias / 100


def _action(leaf, share):
    """Maps flat numbers in [0, 1] to an action of a leaf space."""
    if isinstance(leaf, spaces.Box):
        return (2 * share - 1).reshape(leaf.shape)
    counts = np.int32(leaf.counts)
    return jnp.clip((share * counts).astype(jnp.int32), 0, counts - 1).reshape(leaf.shape)


class State(NamedTuple):
    weights: jax.Array
    velocity: jax.Array  # It is no part of the policy, so only a whole checkpoint restores it.


class Trivial(jaxrl.Algorithm):
    """Moves three weights by a digest of each rollout. With `lr = 1e30` its loss overflows."""

    rollout_length: int = jaxrl.setting(16, "steps of each env in an iteration", ge=1)
    lr: float = jaxrl.setting(0.5, "the size of an update", gt=0, schedule=True)
    inertia: float = jaxrl.setting(0.5, "how much of an update the next repeats", schedule=True)

    @property
    def actor(self):
        return TrivialActor(self.context.spec)

    def init(self, key):
        return State(6 * _uniform(key, 3) - 3, jnp.zeros(3))

    def update(self, state, key, rollout):
        seen = (rollout.steps.obs, rollout.extras)
        earned = (rollout.reward, rollout.valid, rollout.steps.terminated)
        digests = jnp.stack([_digest(seen), _digest(rollout.action), _digest(earned)])
        velocity = self.inertia * state.velocity + jnp.sin(digests + 6 * _uniform(key, 3))
        weights = state.weights + self.lr * velocity
        return State(weights, velocity), {"loss": weights @ weights, "lr": self.lr}

    def policy_params(self, state):
        return {"weights": state.weights}

    def load_params(self, state, params):
        return state._replace(weights=params["weights"])


@pytest.fixture(scope="module", autouse=True)
def as_built_in():
    """Makes "trivial" a built-in algorithm while one module's tests run, so it needs no trust."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ALGORITHMS, "trivial", Trivial)
        yield


def train(env="CartPole-v1", algo="trivial", **given):
    """Trains as `support.train` does, but with the trivial algorithm unless another is named."""
    return support.train(env, algo, **given)
