"""Flax modules as users write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp

ROWS = []  # the size of each batch that `Counted` has really run on


class Eye(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = nn.Conv(4, (5, 5), strides=3)(obs["camera"])
        x = nn.relu(nn.BatchNorm(use_running_average=True)(x))
        return jnp.concatenate([nn.Dense(6)(x.reshape(len(x), -1)), obs["place"]], 1)


class Counted(nn.Module):
    @nn.compact
    def __call__(self, obs):
        jax.debug.callback(lambda x: ROWS.append(len(x)), obs)
        return nn.Dense(4)(obs)


class Whole(nn.Module):
    action_size: int

    @nn.compact
    def __call__(self, obs):
        x = nn.tanh(nn.Dense(8)(obs))
        return nn.Dense(self.action_size)(x), nn.Dense(1)(x)


class Remembering(nn.Module):
    action_size: int

    def initial_carry(self):
        return jnp.ones(8)

    @nn.compact
    def __call__(self, carry, obs):
        carry, x = nn.GRUCell(8)(carry, obs)
        return carry, (nn.Dense(self.action_size)(x), nn.Dense(1)(x))
