"""The settings that shape the network."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from jaxrl import imports, spaces
from jaxrl.errors import UsageError
from jaxrl.imports import Code
from jaxrl.networks import encoders, pretrained, resnet
from jaxrl.networks.encoders import Layer
from jaxrl.ops.distributions import LOG_STD_RANGE
from jaxrl.settings import Needs, pytree, setting
from jaxrl.spaces import Box, Leaf, Space
from jaxrl.types import Job

_CNNS = ("nature", "light", "impala", "cnn")
_ENCODERS = ("mlp", *_CNNS, *resnet.BLOCKS)
_MODULE = "a Flax module, written as file.py:Name or package.module:Name"
_LAYERS = ("hidden", "actor_hidden", "critic_hidden")
_SMALL = (3, 1)  # the size and stride of layers after Nature's, and of all for small images


def has_large_images(space: Space) -> bool:
    """Whether the default encoder is a CNN."""
    return _longest_side(space) >= encoders.smallest_side(encoders.NATURE)


def _longest_side(space: Space) -> int:
    """Of the shorter sides of the images."""
    return max((min(map(image.side, "HW")) for image in spaces.images(space)), default=0)


def read_module(given: Any, form: str = _MODULE) -> Code:
    code = Code.of(given)
    if not (callable(code.value) or code.is_lost or imports.is_reference(code.name)):
        raise ValueError(form)
    return code


def _encoder(given: Any) -> str | Code:
    if isinstance(given, str) and given.strip().lower() in _ENCODERS:
        return given.strip().lower()
    return read_module(given, f"one of {', '.join(_ENCODERS)}, or {_MODULE}")


def _built_in(description: str, test: Callable[[Mapping[str, Any]], Any]) -> Needs:
    return Needs(f"{description}, and no network", lambda s: not s["network"] and bool(test(s)))


_NO_NETWORK = Needs("no network", lambda s: not s["network"])
_CNN = _built_in("encoder = 'cnn'", lambda s: s["encoder"] == "cnn")
_ENCODER = _built_in("an encoder other than mlp", lambda s: s["encoder"] != "mlp")


@pytree
@dataclass(frozen=True)
class NetworkSettings:
    """Encoder, hidden layers, core, and then the actor's and the critic's own layers."""

    title = "Network"
    encoder: str | Code | None = setting(
        None,
        "mlp flattens the observation. nature, light, impala and cnn convolve its images, and "
        "FILE.py:NAME is your own Flax module. Default: nature for images of 36x36 or more",
        parser=_encoder,
        metavar="NAME",
        shapes_policy=True,
        needs=_NO_NETWORK,
    )
    channels: tuple[int, ...] | None = setting(
        None,
        "of each convolution, or of each of impala's stages. Default: 32,64,64 or 16,32,32",
        shapes_policy=True,
        needs=_built_in("encoder = 'cnn' or 'impala'", lambda s: s["encoder"] in ("cnn", "impala")),
    )
    kernels: tuple[int, ...] | None = setting(
        None,
        "the side of each convolution. Default: 8,4,3,3... or for small images 3",
        shapes_policy=True,
        needs=_CNN,
    )
    strides: tuple[int, ...] | None = setting(
        None,
        "the stride of each convolution. Default: 4,2,1,1... or for small images 1",
        shapes_policy=True,
        needs=_CNN,
    )
    pretrained: str | None = setting(
        None,
        "the encoder's first weights: a timm ResNet on the Hugging Face hub or in a folder, or a "
        "file for your own module",
        metavar="ID|PATH",
        shapes_policy=True,
        needs=_NO_NETWORK,
    )
    freeze_encoder: bool = setting(
        False,
        "keep the encoder's weights. Without replay, it then runs once per observation",
        needs=_ENCODER,
    )
    pixel_stride: int = setting(
        1,
        "the mlp encoder sees every n-th row and column of an image",
        least=1,
        shapes_policy=True,
        needs=_built_in(
            "images, encoder = 'mlp'",
            lambda s: s["encoder"] == "mlp" and spaces.images(s["spec"].observation),
        ),
    )
    hidden: tuple[int, ...] = setting(
        (64, 64),
        "widths of the dense layers after the encoder",
        shapes_policy=True,
        needs=_NO_NETWORK,
    )
    core: Literal["lstm", "ln-lstm", "gru"] | None = setting(
        None,
        "a memory after the hidden layers; ln-lstm has layer normalisation. Default: none",
        shapes_policy=True,
        needs=_NO_NETWORK,
    )
    core_size: int = setting(
        128,
        "its width",
        least=1,
        shapes_policy=True,
        needs=_built_in("a core", lambda s: s["core"]),
    )
    shared_trunk: bool | None = setting(
        None,
        "actor and critic share the encoder, hidden layers and core. Default: on, but for mlp and "
        "with critic_keys; in DQN on, and in TRPO off. In SAC they share only the encoder",
        shapes_policy=True,
        needs=_built_in(
            "a CNN, a core or hidden layers",
            lambda s: s["encoder"] != "mlp" or s["hidden"] or s["core"],
        ),
    )
    actor_hidden: tuple[int, ...] = setting(
        (), "widths of further layers for the actor alone", shapes_policy=True, needs=_NO_NETWORK
    )
    critic_hidden: tuple[int, ...] = setting(
        (), "widths of further layers for the critic alone", shapes_policy=True, needs=_NO_NETWORK
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "tanh",
        "the nonlinearity of every layer",
        shapes_policy=True,
        needs=_built_in(
            "a CNN or a hidden layer", lambda s: s["encoder"] in _CNNS or any(map(s.get, _LAYERS))
        ),
    )
    network: Code | None = setting(
        None,
        "your own Flax module in place of all of the above",
        parser=read_module,
        metavar="FILE.py:NAME",
        shapes_policy=True,
    )
    log_std_init: float = setting(
        0.0,
        "log of the first deviation of continuous actions",
        least=LOG_STD_RANGE[0],
        most=LOG_STD_RANGE[1],
        needs=Needs(
            "continuous actions and no init_from",
            lambda s: bool(spaces.boxes(s["spec"].action)) and not s["init_from"],
        ),
    )
    precision: Literal["float32", "bfloat16"] | None = setting(
        None,
        "the dtype of convolutions. Default: bfloat16 on accelerators, float32 on a CPU",
        needs=_built_in("a built-in CNN", lambda s: s["encoder"] in _ENCODERS[1:]),
    )

    def checked(self, job: Job, shared: bool | None = None) -> "NetworkSettings":
        """These settings with their defaults chosen, and the user's modules imported.

        `shared` is an algorithm's own default for `shared_trunk`.
        """
        encoder = self._chosen_encoder(job.spec.observation)
        shared = (encoder != "mlp" and not job.spec.critic_keys) if shared is None else shared
        made = dataclasses.replace(
            self,
            encoder=encoder,
            network=self.network and self.network.loaded(),
            shared_trunk=shared if self.shared_trunk is None else self.shared_trunk,
            precision=self.precision or ("float32" if job.platform == "cpu" else "bfloat16"),
        )._with_layers(_longest_side(job.spec.observation))
        if self.network and job.spec.critic_keys:
            raise UsageError(
                "critic_keys cannot be kept from the actor of your own network. Leave it out, or "
                "give your module as encoder."
            )
        leaves = spaces.leaves(job.spec.observation).values()
        if encoder in _ENCODERS[1:] and not self.network and not any(map(made.convolves, leaves)):
            side = encoders.smallest_side(made.layers)
            shapes = " and ".join(str(leaf.shape) for leaf in leaves)
            raise UsageError(
                f"encoder = {encoder!r} needs images of {side}x{side} or more, but observations "
                f"have shape {shapes}. Use encoder = 'mlp', or 'cnn' with smaller kernels."
            )
        return made

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Those of an encoder that is a plain stack of convolutions."""
        if self.encoder == "cnn":
            parts = self.channels or (), self.kernels or (), self.strides or ()
            return tuple(zip(*parts, strict=True))
        return {"nature": encoders.NATURE, "light": encoders.LIGHT}.get(str(self.encoder), ())

    def convolves(self, leaf: Leaf) -> bool:
        """Whether a built-in CNN takes this part of the observation. Others are flattened."""
        if self.encoder not in _ENCODERS[1:] or not isinstance(leaf, Box) or not leaf.layout:
            return False
        return min(map(leaf.side, "HW")) >= encoders.smallest_side(self.layers)

    def _chosen_encoder(self, space: Space) -> str | Code:
        if self.network:
            return self.encoder or "mlp"
        if isinstance(self.encoder, Code):
            return self.encoder.loaded()
        if self.encoder and bool(self.pretrained) != (self.encoder in resnet.BLOCKS):
            raise UsageError(
                f"encoder = {self.encoder!r} and pretrained = {self.pretrained!r} do not go "
                "together. pretrained takes a ResNet, such as timm/resnet18.a1_in1k, and then "
                "chooses the encoder itself."
            )
        if self.pretrained:
            return self.encoder or pretrained.architecture(self.pretrained)
        return self.encoder or ("nature" if has_large_images(space) else "mlp")

    def _with_layers(self, side: int) -> "NetworkSettings":
        if self.encoder not in ("impala", "cnn"):
            return self
        if () in (self.channels, self.kernels, self.strides):
            raise UsageError("channels, kernels and strides need at least one number.")
        if self.encoder == "impala":
            return dataclasses.replace(self, channels=self.channels or encoders.IMPALA_CHANNELS)
        channels = self.channels or tuple(layer[0] for layer in encoders.NATURE)
        small = [(0, *_SMALL)] * len(channels)
        usual = [*encoders.NATURE, *small][: len(channels)]
        large = side >= max(map(encoders.smallest_side, (usual, encoders.NATURE)))
        usual = usual if large else small
        _, kernels, strides = zip(*usual, strict=True)
        kernels, strides = self.kernels or kernels, self.strides or strides
        if not len(channels) == len(kernels) == len(strides):
            raise UsageError(
                f"channels = {channels}, kernels = {kernels} and strides = {strides} must have "
                "one number for each convolution."
            )
        return dataclasses.replace(self, channels=channels, kernels=kernels, strides=strides)
