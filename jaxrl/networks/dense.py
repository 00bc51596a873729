"""A dense layer, in the form that is fast on each platform.

On a CPU, XLA's fast matrix product takes no transposed left side, which the gradient of a kernel
has. `cpu_product` makes that transpose itself. It has no forward-mode derivative, so only a loss on
a CPU uses it.
"""

import flax.linen as nn
import jax
from jax import Array, lax


@jax.custom_vjp
def cpu_product(x: Array, kernel: Array) -> Array:
    """`x @ kernel` for two matrices."""
    return x @ kernel


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ kernel, (x, kernel)


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    # Without the barriers XLA folds the transposes back into the products.
    pin = lax.optimization_barrier
    cheaper_to_turn_x = x.size <= dy.size + kernel.size
    return dy @ kernel.T, pin(x.T) @ dy if cheaper_to_turn_x else pin(pin(dy.T) @ x).T


cpu_product.defvjp(_forward, _backward)


class Dense(nn.Module):
    """`[B, inputs] -> [B, width]`, starting from an orthogonal kernel."""

    width: int
    cpu_gradient: bool
    gain: float = 2**0.5

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.width)
        kernel = self.param("kernel", nn.initializers.orthogonal(self.gain), shape, "float32")
        bias = self.param("bias", nn.initializers.zeros, (self.width,), "float32")
        return (cpu_product(x, kernel) if self.cpu_gradient else x @ kernel) + bias[None]
