"""The first half of a network, which maps observations to features and can be frozen.

The module names here are part of the tensor names in saved policies, and must not change.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.combinations import Combinations
from jaxrl.core.types import PyTree
from jaxrl.networks import encoders, inputs, resnet, training_mode, user_modules
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.conv_products import ProductCNN
from jaxrl.networks.inputs import Inputs, flattened
from jaxrl.spaces import Box, Leaf

ENCODER = "_encoder"  # part of every encoder's module name
_RGB = 3


class Features(NamedTuple):
    """The encoders' outputs for a batch of observations.

    Attributes:
        actor: The actor's features, `[B, F]`, which a shared trunk also gives to the critic. For
            the user's own `network`, it is the observation itself.
        critic: The critic's features. With a shared trunk, they cover only the `critic_keys`.
        mask: Which actions are allowed, `[B, choices]`.
        maps: The feature map of each image, `[B, H, W, C]`, if the encoder is `fullyconv`.
        inputs: The encoders' inputs, if a later layer reads them too.
    """

    actor: PyTree
    critic: Array | None
    mask: Array | None
    maps: dict[str, Array] | None = None
    inputs: Inputs | None = None


class Encoders(nn.Module):
    """Encodes each part of an observation, and concatenates the features."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, x: Inputs) -> Features:
        settings = self.config.settings
        spec = self.config.spec
        if x.mask is not None and isinstance(spec.action, Combinations):
            x = x._replace(mask=spec.action.allowed(x.mask))
        common = inputs.for_actor(spec, x.parts)
        private = {path: y for path, y in x.parts.items() if path not in common}
        if settings.network:
            return Features(user_modules.observation(spec, common), None, x.mask)
        actor = self._common(common, "shared" if settings.shared_trunk else "actor")
        critic = [] if settings.shared_trunk else self._common(common, "critic")
        critic += self._built_in(private, "critic")
        maps = None
        if settings.encoder == "fullyconv":
            flat = dict(zip(map(spec.inner, common), actor, strict=True))
            maps = {
                path: flat[path].reshape(len(actor[0]), *map(image.axis_size, "HW"), -1)
                for path, image in spec.images.items()
            }
        return Features(
            actor=flattened(actor),
            critic=flattened(critic) if critic else None,
            mask=x.mask,
            maps=maps,
            inputs=x if self.config.reads_inputs else None,
        )

    def _common(self, parts: dict[str, Array], owner: str) -> list[Array]:
        """Encodes the parts that both the actor and the critic see."""
        code = self.config.settings.encoder
        if not isinstance(code, ObjectRef):
            return self._built_in(parts, owner)
        obs = user_modules.observation(self.config.spec, parts)
        batch = batch_size(parts)
        module = self.config.user_module(code).copy(name=owner + ENCODER)
        training = training_mode.is_on(self)
        with user_modules.adapted_layers(training):
            y = module(obs, **training_mode.call_arguments(module, training))
        fits = isinstance(y, Array) and y.ndim > 1 and len(y) == batch
        user_modules.check_output(code, "features", y, fits, "one array, [batch, features]")
        return [y.reshape(batch, -1).astype(jnp.float32)]

    def _built_in(self, parts: dict[str, Array], owner: str) -> list[Array]:
        space = self.config.spec.observation
        return [
            self._part(leaf, parts[path], f"{owner}{ENCODER}{index if path else ''}")
            for index, (path, leaf) in enumerate(spaces.leaves(space).items())
            if path in parts
        ]

    def _part(self, leaf: Leaf, x: Array, name: str) -> Array:
        config = self.config
        settings = self.config.settings
        precision = settings.precision or "float32"
        if not isinstance(leaf, Box) or not leaf.layout:
            return x.reshape(len(x), -1)
        if not settings.convolves(leaf):
            strides = [1, *(settings.pixel_stride if axis in "HW" else 1 for axis in leaf.layout)]
            return jax.lax.slice(x, [0] * x.ndim, x.shape, strides).reshape(len(x), -1)
        blocks = resnet.BLOCKS.get(str(settings.encoder))
        if blocks:
            module = resnet.ResNet(blocks, precision, name=name)
            return module(_as_rgb(leaf, x)).reshape(len(x), -1)
        stacked = "S" if "S" in leaf.layout else "C"  # Grey frames are stacked as channels.
        frames = leaf.axis_size(stacked) if settings.encoder == "motion" else 1
        stack: nn.Module
        if settings.encoder == "impala":
            channels = settings.channels or ()
            stack = encoders.Impala(channels, config.activation, config.platform, name=name)
        elif config.convolves_by_products:
            stack = ProductCNN(
                settings.layers, config.activation, settings.layer_norm, frames, name=name
            )
        else:
            padded = settings.encoder == "fullyconv"
            stack = encoders.CNN(
                settings.layers,
                config.activation,
                config.platform,
                padded,
                settings.layer_norm,
                frames,
                name=name,
            )
        return stack(inputs.channels_last(leaf, x.astype(precision))).astype(jnp.float32)


def _as_rgb(image: Box, x: Array) -> Array:
    """Returns images as `[B * frames, H, W, 3]`. Channels other than RGB count as grey frames."""
    x = inputs.as_frames(image, x)
    if x.shape[-1] != _RGB:
        x = x.reshape(*x.shape[:3], -1, 1).repeat(_RGB, -1)
    return x.transpose(0, 3, 1, 2, 4).reshape(-1, *x.shape[1:3], _RGB)


def batch_size(tree: PyTree) -> int:
    """Returns the length of the leading axis of the arrays in `tree`."""
    return len(jax.tree.leaves(tree)[0])
