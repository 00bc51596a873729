"""A dense layer whose weights have learnt noise (Fortunato et al. 2018, arXiv:1706.10295)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.networks import training_mode
from jaxrl.networks.dense import Dense, fastest_product

_FIRST_NOISE = 0.5  # The noise starts at this, over the root of the number of inputs.


class NoisyDense(Dense):
    """A `Dense` layer that in training mode adds factorised Gaussian noise to its weights.

        y = x (W + σ ⊙ f(u) f(v)ᵀ) + b + σ_b ⊙ f(v),  where f(u) = sign(u) √|u|

    The noisy kernel is never formed, so envs that each have their own noise share one product.
    """

    @nn.compact
    def __call__(self, x: Array) -> Array:
        inputs = x.shape[-1]
        start = nn.initializers.constant(_FIRST_NOISE / inputs**0.5)
        kernel_noise = self.param("kernel_noise", start, (inputs, self.width), "float32")
        bias_noise = self.param("bias_noise", start, (self.width,), "float32")
        y = super().__call__(x)
        if not training_mode.is_on(self):
            return y
        normal = jax.random.normal(self.make_rng("noise"), (1, inputs + self.width), jnp.float32)
        u, v = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [inputs], axis=1)
        return y + v * (fastest_product(x * u, kernel_noise) + bias_noise[None])
