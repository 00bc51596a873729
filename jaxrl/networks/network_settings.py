"""The settings that shape the network."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from jaxrl import spaces
from jaxrl.config import user_code
from jaxrl.config.fields import CONTINUOUS, Condition, setting
from jaxrl.config.settings import Settings
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.context import AlgorithmContext
from jaxrl.errors import UsageError
from jaxrl.networks import encoders, pretrained, resnet
from jaxrl.networks.encoders import Layer
from jaxrl.networks.team_settings import TeamSettings
from jaxrl.ops.distributions import LOG_STD_RANGE
from jaxrl.runtime.hardware import cpu_has_bfloat16
from jaxrl.spaces import Box, Leaf, Space, StructuredAction
from jaxrl.spaces.env_spec import EnvSpec

_CNNS = ("nature", "light", "motion", "impala", "cnn", "fullyconv")
_PLAIN_CNNS = ("nature", "light", "motion", "cnn", "fullyconv")
_LAYERS_OF = {"nature": encoders.NATURE, "light": encoders.LIGHT, "motion": encoders.LIGHT}
_ENCODERS = ("mlp", *_CNNS, *resnet.BLOCKS)
_MODULE = "a Flax module, written as file.py:Name or package.module:Name"
_LAYERS = ("hidden", "actor_hidden", "critic_hidden", "communication", "central_critic")
_SMALL = (3, 1)  # the size and stride of layers after Nature's, and of all for small images


def has_large_images(space: Space) -> bool:
    """Returns whether the space has an image that is large enough for the default CNN."""
    return _longest_side(space) >= encoders.smallest_side(encoders.NATURE)


def _longest_side(space: Space) -> int:
    """Returns the largest of the images' shorter sides, or 0 if there are no images."""
    return max((min(map(image.axis_size, "HW")) for image in spaces.images(space)), default=0)


def read_module(value: Any, form: str = _MODULE) -> ObjectRef:
    """Reads a Flax module, a function that makes one, or a reference to either."""
    return user_code.read_callable(value, form)


def _encoder(value: Any) -> str | ObjectRef:
    if isinstance(value, str) and value.strip().lower() in _ENCODERS:
        return value.strip().lower()
    return read_module(value, f"one of {', '.join(_ENCODERS)}, or {_MODULE}")


def _built_in(description: str, test: Callable[[Mapping[str, Any]], Any]) -> Condition:
    return Condition(
        f"{description} in a built-in network", lambda s: not s["network"] and bool(test(s))
    )


def _has_dense_layers(s: Mapping[str, Any]) -> bool:
    return bool(s["hidden"] or s["actor_hidden"] or s["critic_hidden"])


def _with(*names: str) -> Condition:
    return _built_in(f"encoder = {' or '.join(map(repr, names))}", lambda s: s["encoder"] in names)


def _keep_inputs_of_frozen_encoder(user_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Turns off `normalize_obs` for a user's frozen encoder, which was trained without it."""
    return {"normalize_obs": False} if isinstance(user_settings.get("encoder"), ObjectRef) else {}


SCALAR_VALUES = Condition("values without value_bins", lambda s: not s.get("value_bins"))
_BUILT_IN = Condition("a built-in network", lambda s: not s["network"])
_ENCODER = _built_in("an encoder other than mlp", lambda s: s["encoder"] != "mlp")


class NetworkSettings(Settings):
    """The layers of the built-in network, or the user's own module in its place.

    An observation passes through the encoder, the hidden layers and any recurrent core, and then
    through the actor's and the critic's own layers.
    """

    title = "Network"
    team: TeamSettings = dataclasses.field(default_factory=TeamSettings)
    encoder: str | ObjectRef | None = setting(
        None,
        "the network's first stage. mlp flattens the observation; nature, light, motion, impala, "
        "cnn and fullyconv convolve its images; FILE.py:NAME is your own Flax module. Default: "
        "fullyconv for actions with points, else nature for images of 36x36 or more, else mlp",
        parser=_encoder,
        metavar="NAME",
        shapes_policy=True,
        condition=_BUILT_IN,
    )
    channels: tuple[int, ...] | None = setting(
        None,
        "the number of channels of each convolution, or of each of impala's stages. Default: "
        "32,64,64, for impala 16,32,32, and for fullyconv 16,32",
        shapes_policy=True,
        condition=_with("cnn", "impala", "fullyconv"),
    )
    kernels: tuple[int, ...] | None = setting(
        None,
        "the kernel size of each convolution. Default: 8,4,3 (for fullyconv 5,3) and then 3, or "
        "always 3 for small images",
        shapes_policy=True,
        condition=_with("cnn", "fullyconv"),
    )
    strides: tuple[int, ...] | None = setting(
        None,
        "the stride of each convolution. Default: 4,2 and then 1, or always 1 for small images",
        shapes_policy=True,
        condition=_with("cnn"),
    )
    pretrained: str | None = setting(
        None,
        "the encoder's initial weights: a timm ResNet on the Hugging Face hub or in a folder, or "
        "a file for your own module",
        metavar="ID|PATH",
        is_path=True,
        only_at_start=True,
        stored_if_set=True,
        shapes_policy=True,
        condition=_BUILT_IN,
        adjusts_preset=lambda _: {"encoder": None},
    )
    freeze_encoder: bool = setting(
        False,
        "do not train the encoder. Without replay, it then runs only once per observation",
        condition=_ENCODER,
        adjusts_preset=_keep_inputs_of_frozen_encoder,
    )
    pixel_stride: int = setting(
        1,
        "show the mlp encoder only every n-th row and column of an image",
        ge=1,
        shapes_policy=True,
        condition=_built_in(
            "images and encoder = 'mlp'",
            lambda s: s["encoder"] == "mlp" and spaces.images(s["spec"].observation),
        ),
    )
    hidden: tuple[int, ...] = setting(
        (64, 64),
        "the widths of the dense layers after the encoder",
        affects_memory=True,
        shapes_policy=True,
        condition=_BUILT_IN,
    )
    core: Literal["lstm", "ln-lstm", "gru"] | None = setting(
        None,
        "a recurrent layer after the hidden layers; ln-lstm has layer normalisation. Default: none",
        shapes_policy=True,
        condition=_BUILT_IN,
    )
    core_size: int = setting(
        128,
        "the width of the recurrent core",
        ge=1,
        shapes_policy=True,
        condition=_built_in("a core", lambda s: s["core"]),
    )
    shared_trunk: bool | None = setting(
        None,
        "let the actor and the critic share the encoder, hidden layers and core; with twin "
        "critics, only the encoder. Default: on for those, DQN and PQN, off in TRPO, and otherwise "
        "on unless the encoder is mlp or critic_keys or central_critic is set",
        shapes_policy=True,
        condition=_built_in(
            "a CNN, a core, communication or hidden layers",
            lambda s: s["encoder"] != "mlp" or s["hidden"] or s["core"] or s["communication"],
        ),
    )
    actor_hidden: tuple[int, ...] = setting(
        (),
        "the widths of further dense layers that only the actor has",
        shapes_policy=True,
        condition=_BUILT_IN,
    )
    critic_hidden: tuple[int, ...] = setting(
        (),
        "the widths of further dense layers that only the critic has",
        shapes_policy=True,
        condition=_BUILT_IN,
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "tanh",
        "the nonlinearity of the encoder and the dense layers",
        shapes_policy=True,
        condition=_built_in(
            "a CNN or a hidden layer", lambda s: s["encoder"] in _CNNS or any(map(s.get, _LAYERS))
        ),
    )
    layer_norm: bool = setting(
        False,
        "normalise each dense layer before its activation, and each convolution but impala's",
        shapes_policy=True,
        condition=_built_in(
            "a plain CNN, or dense layers without residual",
            lambda s: s["encoder"] in _PLAIN_CNNS or (_has_dense_layers(s) and not s["residual"]),
        ),
    )
    residual: bool = setting(
        False,
        "make each dense layer one of SimBa's residual blocks, which has eight times the weights",
        shapes_policy=True,
        condition=_built_in("dense layers", _has_dense_layers),
    )
    noisy: bool = setting(
        False,
        "explore by learnt noise on the weights of the dense layers and of a categorical head",
        shapes_policy=True,
        condition=_built_in(
            "dense layers without residual", lambda s: _has_dense_layers(s) and not s["residual"]
        ),
    )
    value_bins: int | None = setting(
        None,
        "learn each value as a distribution over this many bins, by cross-entropy. Rewards are "
        "then scaled so that the largest return so far fits the bins. Default: a single number",
        ge=11,
        le=1001,
        shapes_policy=True,
        # The entropy bonus is a part of the value, and so must fit the bins too.
        adjusts_preset=lambda _: {"temperature": 0.01},
    )
    network: ObjectRef | None = setting(
        None,
        "your own Flax module, which replaces the built-in encoder, dense layers and core",
        parser=read_module,
        metavar="FILE.py:NAME",
        stored_if_set=True,
        shapes_policy=True,
        adjusts_preset=lambda _: {"value_bins": None},
    )
    autoregressive: bool = setting(
        True,
        "let each argument of an action depend on its function and on the earlier arguments",
        shapes_policy=True,
        condition=Condition(
            "structured actions", lambda s: isinstance(s["spec"].action, StructuredAction)
        ),
    )
    log_std_init: float = setting(
        0.0,
        "the log of the initial standard deviation of continuous actions",
        ge=LOG_STD_RANGE[0],
        le=LOG_STD_RANGE[1],
        condition=Condition(
            "continuous actions, in a run without init_from",
            lambda s: CONTINUOUS.test(s) and not s["init_from"],
        ),
    )
    precision: Literal["float32", "bfloat16"] | None = setting(
        None,
        "the network's precision: bfloat16 for a CNN's convolutions, or full float32 in every "
        "product. Default: on accelerators, bfloat16 convolutions and the device's fast mode for "
        "other products; on a CPU with instructions for it, bfloat16 for a CNN with strides and "
        "for large dense layers in training; and else float32",
        condition=Condition(
            "a built-in CNN",
            lambda s: (
                s["precision"] == "float32" or (s["encoder"] in _ENCODERS[1:] and not s["network"])
            ),
        ),
    )

    def validate(self, context: AlgorithmContext, shared: bool | None = None) -> "NetworkSettings":
        """Returns the settings with their defaults chosen and the user's modules imported.

        Args:
            context: The env's spaces and the platform, on which the defaults depend.
            shared: The algorithm's own default for `shared_trunk`, if it has one.

        Raises:
            UsageError: If the settings do not fit each other or the env.
        """
        encoder = self._resolved_encoder(context.spec)
        team = self.team.validate(context.spec, not self.network)
        if shared is None:
            shared = encoder != "mlp" and not context.spec.critic_keys and not team.central_critic
        resolved = dataclasses.replace(
            self,
            team=team,
            encoder=encoder,
            network=self.network and self.network.loaded(),
            shared_trunk=shared if self.shared_trunk is None else self.shared_trunk,
        )._with_layers(_longest_side(context.spec.observation))
        if not self.precision and encoder in _ENCODERS[1:] and not self.network:
            gains = context.platform != "cpu" or (resolved.has_strided_cnn and cpu_has_bfloat16())
            resolved = dataclasses.replace(resolved, precision="bfloat16" if gains else "float32")
        resolved._check_compatibility(context.spec)
        return resolved

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The encoder's layers if it is a plain stack of convolutions, and otherwise `()`."""
        if self.encoder in ("cnn", "fullyconv"):
            channels = self.channels or ()
            strides = self.strides if self.encoder == "cnn" else (1,) * len(channels)
            return tuple(zip(channels, self.kernels or (), strides or (), strict=True))
        return _LAYERS_OF.get(str(self.encoder), ())

    @property
    def has_strided_cnn(self) -> bool:
        """Whether the encoder is a plain stack of convolutions whose first has a stride."""
        return bool(self.layers) and self.layers[0][2] > 1 and not self.network

    def convolves(self, leaf: Leaf) -> bool:
        """Returns whether a built-in CNN takes this part of the observation. If not, it is flat."""
        if self.encoder not in _ENCODERS[1:] or not isinstance(leaf, Box) or not leaf.layout:
            return False
        return min(map(leaf.axis_size, "HW")) >= self._smallest_side

    @property
    def _smallest_side(self) -> int:
        return 1 if self.encoder == "fullyconv" else encoders.smallest_side(self.layers)

    def _check_compatibility(self, spec: EnvSpec) -> None:
        if self.network and spec.critic_keys:
            raise UsageError(
                "critic_keys cannot be kept from the actor of your own network. Leave it out, or "
                "give your module as encoder. A robot drops its own with the option "
                "privileged_state=false."
            )
        if self.network and isinstance(spec.action, StructuredAction):
            raise UsageError(
                "network cannot give the arguments of structured actions, which depend on their "
                "function. Give your module as encoder."
            )
        if self.network and self.value_bins:
            raise UsageError(
                "network gives each value as one number, so it cannot have value_bins. Give your "
                "module as encoder."
            )
        if self.team.central_critic and self.shared_trunk:
            raise UsageError("central_critic has a trunk of its own. Turn shared_trunk off.")
        leaves = spaces.leaves(spec.observation).values()
        side = self._smallest_side
        convolves = self.encoder in _ENCODERS[1:] and not self.network
        if convolves and not any(map(self.convolves, leaves)):
            shapes = " and ".join(str(leaf.shape) for leaf in leaves)
            raise UsageError(
                f"encoder = {self.encoder!r} needs images of {side}x{side} or more, but "
                f"observations have shape {shapes}. Use encoder = 'mlp', or 'cnn' with smaller "
                "kernels."
            )

    def _resolved_encoder(self, spec: EnvSpec) -> str | ObjectRef:
        if self.network:
            return self.encoder or "mlp"
        if isinstance(self.encoder, ObjectRef):
            return self.encoder.loaded()
        if self.encoder and bool(self.pretrained) != (self.encoder in resnet.BLOCKS):
            raise UsageError(
                f"encoder = {self.encoder!r} and pretrained = {self.pretrained!r} do not go "
                "together. pretrained takes a ResNet, such as timm/resnet18.a1_in1k, and then "
                "chooses the encoder itself."
            )
        if self.pretrained:
            return self.encoder or pretrained.architecture(self.pretrained)
        if isinstance(spec.action, StructuredAction) and spec.action.points:
            return self.encoder or "fullyconv"
        return self.encoder or ("nature" if has_large_images(spec.observation) else "mlp")

    def _with_layers(self, side: int) -> "NetworkSettings":
        """Fills in the default channels, kernels and strides for images with this side."""
        if self.encoder not in ("impala", "cnn", "fullyconv"):
            return self
        if () in (self.channels, self.kernels, self.strides):
            raise UsageError("channels, kernels and strides need at least one number.")
        if self.encoder == "impala":
            return dataclasses.replace(self, channels=self.channels or encoders.IMPALA_CHANNELS)
        keeps_size = self.encoder == "fullyconv"
        published = encoders.FULLYCONV if keeps_size else encoders.NATURE
        channels = self.channels or tuple(layer[0] for layer in published)
        small = [(0, *_SMALL)] * len(channels)
        usual = [*published, *small][: len(channels)]
        fits = keeps_size or side >= max(map(encoders.smallest_side, (usual, published)))
        defaults = usual if fits else small
        _, kernels, strides = zip(*defaults, strict=True)
        kernels = self.kernels or kernels
        strides = strides if keeps_size else self.strides or strides
        if keeps_size and not all(size % 2 for size in kernels):
            raise UsageError(
                f"kernels = {kernels}: fullyconv needs odd ones, to keep an image's size."
            )
        if not len(channels) == len(kernels) == len(strides):
            rest = (
                f" and kernels = {kernels}"
                if keeps_size
                else f", kernels = {kernels} and strides = {strides}"
            )
            raise UsageError(
                f"channels = {channels}{rest} must have one number for each convolution."
            )
        return dataclasses.replace(self, channels=channels, kernels=kernels, strides=strides)
