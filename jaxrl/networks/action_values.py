"""The parts of a network that value actions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import PyTree
from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import MLP, Activation
from jaxrl.ops.distributions import RULED_OUT


def dueling(value: Array, advantages: Array) -> Array:
    """Q = V + A - mean(A), over the actions that are not ruled out (Wang et al. 2016, eq. 9)."""
    allowed = advantages > RULED_OUT
    shift = value - jnp.where(allowed, advantages, 0.0).sum(-1) / allowed.sum(-1)
    return jnp.where(allowed, advantages + shift[:, None], RULED_OUT)


class TwinCritics(nn.Module):
    """Two values, `[2, B]`, of features and of actions as a squashed Gaussian draws them."""

    widths: tuple[int, ...]
    activation: Activation
    cpu_gradient: bool

    @nn.compact
    def __call__(self, features: Array, action: PyTree) -> Array:
        parts = [jnp.tanh(x).reshape(len(x), -1) for x in jax.tree.leaves(action)]
        x = jnp.concatenate([features, *parts], 1)

        def critic(number: int) -> Array:
            y = MLP(self.widths, self.activation, self.cpu_gradient, name=f"trunk{number}")(x)
            return Dense(1, self.cpu_gradient, 1.0, name=f"value{number}")(y)[:, 0]

        return jnp.stack([critic(0), critic(1)])
