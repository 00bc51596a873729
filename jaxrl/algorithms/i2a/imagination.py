"""I2A's networks: a model of the env, a policy that plays in it, and the encoder of its rollouts.

They work on frames, `[B, H, W, C]`. An observation that is not one image is a frame of one cell.
"""

import functools
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config.fields import setting
from jaxrl.config.settings import Settings
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import inputs, recurrent
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.convolution import Conv
from jaxrl.networks.dense import Dense
from jaxrl.networks.inputs import Inputs
from jaxrl.spaces import Box
from jaxrl.spaces.env_spec import EnvSpec

COLLECTION = "imagination"  # of the weights that the policy's gradient does not reach
MODEL = f"constants/{COLLECTION}/side/weights/model/"  # what a saved policy calls the model's
_MAX_CHANNELS = 2048  # the model has their square in weights
_MAX_CELLS = 12  # along a side; a larger image is worked on in square patches


class Imagination(Settings):
    """Its call makes the module that the agent's network is joined to."""

    imagination_depth: int = setting(
        3, "steps of the rollout that follows each action", ge=1, le=16, shapes_policy=True
    )
    imagination_input: Literal["codes", "frames"] = setting(
        "codes",
        "the policy is given the model's encoded predictions, or its decoded frames",
        shapes_policy=True,
    )
    imagination_size: int = setting(
        32, "the width of the LSTM that encodes a rollout", ge=1, shapes_policy=True
    )
    model_channels: int = setting(16, "the model's width", ge=1, shapes_policy=True)

    def __call__(self, config: NetworkConfig, name: str) -> "Rollouts":
        return Rollouts(self, config, name=name)

    def check(self, spec: EnvSpec) -> None:
        size = jax.eval_shape(lambda: as_frame(spec, inputs.blank(spec))).shape[-1]
        if size > _MAX_CHANNELS:
            raise UsageError(
                f"i2a's model takes one image, or else up to {_MAX_CHANNELS:,} numbers, and this "
                f"observation has {size:,}. Leave one image with a wrapper or critic_keys, "
                "or resize it."
            )

    def model(self, config: NetworkConfig) -> "Model":
        return Model(config, self.model_channels, parent=None)

    def rollout_policy(self, config: NetworkConfig) -> "Glance":
        return Glance(
            config, self.model_channels, spaces.choices(config.spec.action), 0.01, parent=None
        )


class Prediction(NamedTuple):
    code: Array  # [B, cells, cells, channels]
    frame: Array
    reward: Array  # as `squashed` gives it


def squashed(reward: Array) -> Array:
    """So that large rewards do not drown out the frames."""
    return jnp.sign(reward) * jnp.log1p(jnp.abs(reward))


def as_frame(spec: EnvSpec, x: Inputs) -> Array:
    """Unnormalised, so that a model holds for another run, whose statistics are other ones."""
    parts = inputs.for_actor(spec, x.plain).values()
    if image := _lone_image(spec):
        return inputs.channels_last(image, *parts)
    return inputs.flattened(parts)[:, None, None]


def _lone_image(spec: EnvSpec) -> Box | None:
    seen = [path for path in spaces.leaves(spec.observation) if spec.seen_by(path) == "both"]
    return next(iter(spec.images.values()), None) if len(seen) == 1 else None


class _OfFrames(nn.Module):
    config: NetworkConfig
    channels: int

    def convolve(
        self, x: Array, size: int, name: str, width: int = 0, gain: float = 2**0.5
    ) -> Array:
        width = width or self.channels
        if size > 1 and x.shape[1:3] != (1, 1):
            return Conv(width, size, 1, self.config.platform, size // 2, gain, name=name)(x)
        y = Dense(width, gain, name=name)(x.reshape(-1, x.shape[-1]))
        return y.reshape(*x.shape[:-1], width)

    def look(self, frame: Array) -> Array:
        patch, (_, height, width, _) = _patch(frame), frame.shape
        x = jnp.pad(frame, [(0, 0), (0, -height % patch), (0, -width % patch), (0, 0)])
        x = x.reshape(len(x), x.shape[1] // patch, patch, x.shape[2] // patch, -1).swapaxes(2, 3)
        return self.convolve(x.reshape(*x.shape[:3], -1), 3 if patch == 1 else 1, "look")


def _patch(frame: Array) -> int:
    return -(-max(frame.shape[1:3]) // _MAX_CELLS)


class Model(_OfFrames):
    """Predicts the change to a frame, and the reward, that an action brings."""

    @nn.compact
    def __call__(self, frame: Array, action: Array) -> Prediction:
        batch, height, width, depth = frame.shape
        seen = nn.relu(self.look(frame))
        chosen = jax.nn.one_hot(action, spaces.choices(self.config.spec.action))[:, None, None]
        everywhere = jnp.concatenate([seen.max((1, 2), keepdims=True), chosen], -1)
        told = nn.relu(seen + self.convolve(everywhere, 1, "inject", gain=0.5))
        code = nn.relu(self.convolve(told, 3, "step"))

        patch = _patch(frame)
        change = self.convolve(code, 1, "decode", patch * patch * depth, 0.01)
        change = change.reshape(*code.shape[:3], patch, -1).swapaxes(2, 3)
        change = change.reshape(batch, code.shape[1] * patch, -1, depth)[:, :height, :width]
        # Channels can move into others, as the frames of a stack do.
        moved = self.convolve(frame, 1, "move", depth, 0.01)
        reward = self.convolve(code.max((1, 2), keepdims=True), 1, "reward", 1, 0.01)
        return Prediction(code, frame + moved + change, reward.reshape(batch))


class Glance(_OfFrames):
    """A convolution and a dense layer."""

    width: int
    gain: float

    @nn.compact
    def __call__(self, frame: Array) -> Array:
        seen = nn.relu(self.look(frame)).reshape(len(frame), -1)
        return Dense(self.width, self.gain, name="dense")(seen)


class Rollouts(nn.Module):
    """Imagines a rollout that starts with each action, and encodes it from its end backwards."""

    settings: Imagination
    config: NetworkConfig

    @nn.compact
    def __call__(self, x: Inputs) -> Array:
        settings, config, size = self.settings, self.config, self.settings.imagination_size
        frame, actions = as_frame(config.spec, x), spaces.choices(config.spec.action)
        model, policy = settings.model(config), settings.rollout_policy(config)
        action, frame = jnp.tile(jnp.arange(actions), len(frame)), frame.repeat(actions, 0)

        def first_weights() -> PyTree:
            keys = jax.random.split(self.make_rng("params"))
            made = {
                "model": model.init(keys[0], frame, action),
                "policy": policy.init(keys[1], frame),
            }
            return {name: own["params"] for name, own in made.items()}

        weights = self.variable(COLLECTION, "weights", first_weights).value
        predict: Any = functools.partial(model.apply, {"params": weights["model"]})
        steps, sides = [], (1, 2, 3)
        darkest = frame.min(sides, keepdims=True).clip(max=0)
        brightest = frame.max(sides, keepdims=True).clip(min=1)
        for _ in range(settings.imagination_depth):
            code, frame, reward = predict(frame, action)
            frame = frame.clip(darkest, brightest) if _lone_image(config.spec) else frame
            steps.append((code if settings.imagination_input == "codes" else frame, reward))
            action = jnp.argmax(policy.apply({"params": weights["policy"]}, frame), -1)  # type: ignore[arg-type]

        seen, rewards = jax.tree.map(lambda *y: recurrent.by_sequence(jnp.stack(y)), *steps[::-1])
        if settings.imagination_input == "codes":
            seen = Dense(size, name="codes")(seen.reshape(len(seen), -1))
        else:
            seen = Glance(config, settings.model_channels, size, 2**0.5, name="frames")(seen)
        start = jax.vmap(lambda: recurrent.initial_carry("lstm", size), axis_size=len(frame))()
        core = recurrent.Core("lstm", size, config.core_gradient, name="core")
        never = jnp.zeros((len(frame), len(steps)), bool)
        (encoded, _), _ = core(start, inputs.flattened([nn.relu(seen), rewards]), never)
        return encoded.reshape(-1, actions * size)
