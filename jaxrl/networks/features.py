"""The first half of a network, which can be frozen: from observations to features.

The module names here are the tensor names of saved policies.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.types import PyTree
from jaxrl.networks import encoders, inputs, resnet, user_modules
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.inputs import Inputs, flattened
from jaxrl.spaces import Box, Leaf

ENCODER = "_encoder"  # in the name of each
_RGB = 3


class Features(NamedTuple):
    """What the encoders make of a batch."""

    actor: PyTree  # also the critic's, with a shared trunk
    critic: Array | None  # with a shared trunk, only those of `critic_keys`
    mask: Array | None
    maps: dict[str, Array] | None = None  # `fullyconv`'s of each image, `[B, H, W, C]`
    inputs: Inputs | None = None  # for the parts of a network that read those too


class Encoders(nn.Module):
    """Joins the features of an observation's parts."""

    config: NetworkConfig

    @nn.compact
    def __call__(self, x: Inputs) -> Features:
        settings, spec = self.config.settings, self.config.spec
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
            sides = {path: tuple(map(image.axis_size, "HW")) for path, image in spec.images.items()}
            maps = {
                path: flat[path].reshape(len(actor[0]), *own, -1) for path, own in sides.items()
            }
        joined = flattened(actor), flattened(critic) if critic else None
        return Features(*joined, x.mask, maps, x if self.config.reads_inputs else None)

    def _common(self, parts: dict[str, Array], owner: str) -> list[Array]:
        if not isinstance(code := self.config.settings.encoder, ObjectRef):
            return self._built_in(parts, owner)
        obs, batch = user_modules.observation(self.config.spec, parts), batch_size(parts)
        with user_modules.fast_gradients():
            y = self.config.user_module(code).copy(name=owner + ENCODER)(obs)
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
        config, settings = self.config, self.config.settings
        precision = settings.precision or "float32"
        if not isinstance(leaf, Box) or not leaf.layout:
            return x.reshape(len(x), -1)
        if not settings.convolves(leaf):
            strides = [1, *(settings.pixel_stride if axis in "HW" else 1 for axis in leaf.layout)]
            return jax.lax.slice(x, [0] * x.ndim, x.shape, strides).reshape(len(x), -1)
        if blocks := resnet.BLOCKS.get(str(settings.encoder)):
            module = resnet.ResNet(blocks, precision, name=name)
            return module(_as_rgb(leaf, x)).reshape(len(x), -1)
        shape = config.activation, config.platform
        stack: encoders.Impala | encoders.CNN
        if settings.encoder == "impala":
            stack = encoders.Impala(settings.channels or (), *shape, name=name)
        else:
            stack = encoders.CNN(
                settings.layers, *shape, settings.encoder == "fullyconv", name=name
            )
        return stack(inputs.channels_last(leaf, x.astype(precision))).astype(jnp.float32)


def _as_rgb(image: Box, x: Array) -> Array:
    """`[B * frames, H, W, 3]`. Unless there are three channels, each is a grey frame."""
    x = inputs.as_frames(image, x)
    if x.shape[-1] != _RGB:
        x = x.reshape(*x.shape[:3], -1, 1).repeat(_RGB, -1)
    return x.transpose(0, 3, 1, 2, 4).reshape(-1, *x.shape[1:3], _RGB)


def batch_size(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])
