"""A network that tells an expert's steps from a policy's."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.networks import inputs
from jaxrl.networks.actor_critic import Blueprint, Encoders
from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import MLP
from jaxrl.networks.inputs import Inputs
from jaxrl.networks.settings import NetworkSettings, has_large_images
from jaxrl.spaces import Box, Space
from jaxrl.spec import EnvSpec
from jaxrl.types import PyTree


class Pairs(NamedTuple):
    """A batch of observations and actions, in floats."""

    parts: dict[str, Array]
    action: Array


def action_features(space: Space, action: PyTree) -> Array:
    """Of actions as the env takes them: one-hot, or scaled to their bounds."""
    parts = zip(spaces.leaves(space).values(), spaces.values(space, action), strict=True)
    floats = (
        leaf.as_unit(x) if isinstance(leaf, Box) else inputs.as_floats(leaf, x) for leaf, x in parts
    )
    return jnp.concatenate([x.reshape(len(x), -1) for x in floats], 1)


class Discriminator(nn.Module):
    """The log-odds that each pair is the expert's. Large images pass through a small CNN."""

    spec: EnvSpec
    widths: tuple[int, ...]
    platform: str

    @nn.compact
    def __call__(self, x: Pairs) -> Array:
        encoder = "light" if has_large_images(self.spec.observation) else "mlp"
        settings = NetworkSettings(encoder=encoder, shared_trunk=True, activation="relu")
        seen = Encoders(Blueprint(settings, self.spec, self.platform))(Inputs(x.parts, None))
        features = [y for y in (seen.actor, seen.critic, x.action) if y is not None]
        y = MLP(self.widths, nn.tanh, False, name="trunk")(jnp.concatenate(features, 1))
        return Dense(1, False, 0.1, name="logit")(y)[:, 0]
