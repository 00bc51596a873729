"""The policy and value network, and the settings that shape it."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.errors import UsageError
from jaxrl.networks import encoders
from jaxrl.networks.dense import Dense
from jaxrl.networks.heads import PolicyHead
from jaxrl.ops.distributions import LOG_STD_RANGE, Distribution
from jaxrl.settings import Needs, pytree, setting
from jaxrl.spaces import Box, EnvSpec
from jaxrl.types import Job, PyTree

_CPU_IMAGE_BATCH = 64  # the activations of more images fall out of the cache


@pytree
@dataclass(frozen=True)
class NetworkSettings:
    """The shape of the network."""

    title = "Network"
    encoder: Literal["mlp", "nature"] | None = setting(
        None,
        "mlp flattens the observation; nature is the Atari CNN. Default: nature for images",
        shapes_policy=True,
    )
    pixel_stride: int = setting(
        1,
        "the mlp encoder sees every n-th row and column of an image",
        least=1,
        shapes_policy=True,
        needs=Needs(
            "images and encoder = 'mlp'",
            lambda s: (
                s["encoder"] == "mlp" and bool(getattr(s["spec"].observation, "layout", None))
            ),
        ),
    )
    hidden: tuple[int, ...] = setting(
        (64, 64), "widths of the dense layers after the encoder", shapes_policy=True
    )
    shared_trunk: bool | None = setting(
        None,
        "actor and critic share the encoder and hidden layers. Default: on with a CNN",
        shapes_policy=True,
        needs=Needs("a CNN or hidden layers", lambda s: s["encoder"] != "mlp" or s["hidden"]),
    )
    actor_hidden: tuple[int, ...] = setting(
        (), "widths of further layers for the actor alone", shapes_policy=True
    )
    critic_hidden: tuple[int, ...] = setting(
        (), "widths of further layers for the critic alone", shapes_policy=True
    )
    activation: Literal["tanh", "relu", "elu", "gelu", "silu"] = setting(
        "tanh",
        "the nonlinearity of every layer",
        shapes_policy=True,
        needs=Needs(
            "a network with a CNN or a hidden layer",
            lambda s: (
                s["encoder"] != "mlp"
                or any(s[name] for name in ("hidden", "actor_hidden", "critic_hidden"))
            ),
        ),
    )
    log_std_init: float = setting(
        0.0,
        "log of the first deviation of continuous actions",
        least=LOG_STD_RANGE[0],
        most=LOG_STD_RANGE[1],
        needs=Needs(
            "continuous actions and no init_from",
            lambda s: isinstance(s["spec"].action, Box) and not s["init_from"],
        ),
    )
    precision: Literal["float32", "bfloat16"] | None = setting(
        None,
        "the dtype of convolutions. Default: bfloat16 on accelerators, float32 on a CPU",
        needs=Needs("a CNN encoder", lambda s: s["encoder"] != "mlp"),
    )

    def checked(self, job: Job) -> "NetworkSettings":
        """These settings with their defaults chosen for the spaces and the platform."""
        fits = encoders.fits_nature(job.spec.observation)
        encoder = self.encoder or ("nature" if fits else "mlp")
        if encoder == "nature" and not fits:
            side = encoders.NATURE_SMALLEST
            raise UsageError(
                f"encoder = 'nature' needs images of {side}x{side} or more, but observations "
                f"have shape {job.spec.observation.shape}. Use encoder = 'mlp'."
            )
        return dataclasses.replace(
            self,
            encoder=encoder,
            shared_trunk=encoder != "mlp" if self.shared_trunk is None else self.shared_trunk,
            precision=self.precision or ("float32" if job.platform == "cpu" else "bfloat16"),
        )

    def values_later(self, job: Job) -> bool:
        """Whether it is cheaper to run the critic on a whole rollout than at each step."""
        as_floats_is_larger = job.spec.observation.dtype == "uint8"
        return self.encoder == "mlp" and not self.shared_trunk and not as_floats_is_larger

    def batch_limit(self, job: Job) -> int | None:
        """The most rows whose gradient is worth computing at once."""
        return _CPU_IMAGE_BATCH if job.platform == "cpu" and self.encoder != "mlp" else None


class Outputs(NamedTuple):
    policy: Distribution
    value: Array


class ActorCritic(nn.Module):
    """Maps a carry and a batch of inputs to the next carry and `Outputs`.

    The module names here are the tensor names of saved policies.
    """

    settings: NetworkSettings
    spec: EnvSpec
    platform: str
    in_loss: bool = False  # whether its gradient is about to be taken

    @nn.compact
    def __call__(self, carry: PyTree, x: Array) -> tuple[PyTree, Outputs]:
        settings = self.settings
        if settings.shared_trunk:
            actor = critic = self._trunk(x, "shared")
        else:
            actor, critic = self._trunk(x, "actor"), self._trunk(x, "critic")
        actor = self._layers(actor, settings.actor_hidden, "actor_hidden")
        critic = self._layers(critic, settings.critic_hidden, "critic_hidden")
        policy = PolicyHead(
            self.spec.action, settings.log_std_init, self._cpu_gradient, name="policy"
        )(actor)
        return carry, Outputs(policy, Dense(1, self._cpu_gradient, 1.0, name="value")(critic)[:, 0])

    @property
    def _cpu_gradient(self) -> bool:
        return self.in_loss and self.platform == "cpu"

    def _trunk(self, x: Array, owner: str) -> Array:
        layout = getattr(self.spec.observation, "layout", None)
        if self.settings.encoder == "nature":
            x = encoders.NatureCNN(
                layout == "CHW",
                getattr(nn, self.settings.activation),
                self.settings.precision or "float32",
                self.platform,
                name=f"{owner}_encoder",
            )(x)
        elif layout:
            strides = [1, *(self.settings.pixel_stride if axis in "HW" else 1 for axis in layout)]
            x = jax.lax.slice(x, [0] * x.ndim, x.shape, strides)
        return self._layers(jnp.reshape(x, (len(x), -1)), self.settings.hidden, f"{owner}_trunk")

    def _layers(self, x: Array, widths: tuple[int, ...], name: str) -> Array:
        return encoders.MLP(
            widths, getattr(nn, self.settings.activation), self._cpu_gradient, name=name
        )(x)
