"""A network that tells an expert's steps from a policy's."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import MLP
from jaxrl.networks.features import Encoders
from jaxrl.networks.inputs import Inputs
from jaxrl.networks.network_settings import NetworkSettings, has_large_images
from jaxrl.spaces.env_spec import EnvSpec


class Pairs(NamedTuple):
    """A batch of observations and actions, as floats."""

    parts: dict[str, Array]
    action: Array


class Discriminator(nn.Module):
    """Gives the log-odds, `[B]`, that each pair is the expert's. Large images pass a small CNN."""

    spec: EnvSpec
    widths: tuple[int, ...]
    platform: str

    @nn.compact
    def __call__(self, x: Pairs) -> Array:
        encoder = "light" if has_large_images(self.spec.observation) else "mlp"
        settings = NetworkSettings(encoder=encoder, shared_trunk=True, activation="relu")
        config = NetworkConfig(settings, self.spec, self.platform)
        encoded = Encoders(config)(Inputs(x.parts, None, x.parts))
        features = [y for y in (encoded.actor, encoded.critic, x.action) if y is not None]
        y = MLP(self.widths, nn.tanh, name="trunk")(jnp.concatenate(features, 1))
        return Dense(1, 0.1, name="logit")(y)[:, 0]
