"""Batch normalisation, and the layers of CrossQ and FlashSAC that use it."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import EXPANSION, Activation

BATCH_STATS = "batch_stats"
_MOMENTUM = 0.99
# Weights of unit norm give a hidden layer a variance near 1, unless the inputs hardly vary. Then a
# small epsilon would magnify the lag of the running mean, and acting would differ from training.
_HIDDEN_EPSILON = 0.1
_WARM_UP = 100_000  # For so many batches it is plain batch normalisation.
_MAX_SCALE = 3.0
_MAX_SHIFT = 5.0


class BatchRenorm(nn.Module):
    """Batch renormalisation of features `[B, F]` (Ioffe 2017, arXiv:1702.03275).

    It uses its running statistics, unless its collection is mutable. Then it updates them, and
    uses those of the batch, with a correction towards the running ones that has no gradient.
    """

    epsilon: float = 1e-3

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (1, x.shape[-1])
        mean = self.variable(BATCH_STATS, "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable(BATCH_STATS, "var", jnp.ones, shape, jnp.float32)
        count = self.variable(BATCH_STATS, "count", jnp.zeros, (), jnp.int32)
        std = jnp.sqrt(var.value + self.epsilon)
        if self.is_mutable_collection(BATCH_STATS) and not self.is_initializing():
            batch_mean = x.mean(0, keepdims=True)
            batch_var = jnp.square(x - batch_mean).mean(0, keepdims=True)
            batch_std = jnp.sqrt(batch_var + self.epsilon)
            scale = jnp.clip(batch_std / std, 1 / _MAX_SCALE, _MAX_SCALE)
            shift = jnp.clip((batch_mean - mean.value) / std, -_MAX_SHIFT, _MAX_SHIFT)
            is_warm = count.value >= _WARM_UP
            y = (x - batch_mean) * (stop_gradient(jnp.where(is_warm, scale, 1.0)) / batch_std)
            y += stop_gradient(jnp.where(is_warm, shift, 0.0))
            mean.value = _MOMENTUM * mean.value + (1 - _MOMENTUM) * batch_mean
            var.value = _MOMENTUM * var.value + (1 - _MOMENTUM) * batch_var
            count.value = jnp.minimum(count.value + 1, _WARM_UP)
        else:
            y = (x - mean.value) * (1 / std)
        gain = self.param("scale", nn.initializers.ones, shape, "float32")
        return y * gain + self.param("bias", nn.initializers.zeros, shape, "float32")


class BatchNormResidualMLP(nn.Module):
    """FlashSAC's residual MLP, in which every layer's result is batch-normalised.

        x ← x + layer(layer(x)),  where layer(x) = activation(BatchRenorm(Dense(x)))

    It has such a block for each of `widths`, between a batch normalisation of the input and an RMS
    normalisation of the result. A linear layer leads into the first block, and into each that
    changes the width.
    """

    widths: tuple[int, ...]
    activation: Activation

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, width: int, name: str) -> Array:
            # A bias would have no effect, and Adam would magnify its gradient's rounding errors.
            y = Dense(width, 1.0, use_bias=False, name=name)(x)
            return self.activation(BatchRenorm(_HIDDEN_EPSILON, name=f"{name}_norm")(y))

        x = BatchRenorm(name="input_norm")(x)
        for index, width in enumerate(self.widths):
            if index == 0 or width != x.shape[-1]:
                x = Dense(width, 1.0, name=f"embed{index}")(x)
            x = x + layer(layer(x, EXPANSION * width, f"expand{index}"), width, f"project{index}")
        return nn.RMSNorm(name="last_norm")(x)
