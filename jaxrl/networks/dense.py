"""A dense layer, in the form that is fast on each platform.

On a CPU, XLA's fast matrix product takes no transposed left side, which the gradient of a kernel
has. `cpu_product` makes that transpose itself. It has no forward-mode derivative, so only a loss on
a CPU uses it.
"""

import math

import flax.linen as nn
import jax
from jax import Array, lax

from jaxrl.networks import kernels
from jaxrl.networks.initializers import orthogonal


@jax.custom_vjp
def cpu_product(x: Array, kernel: Array) -> Array:
    """`x @ kernel` for two matrices."""
    return x @ kernel


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ kernel, (x, kernel)


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return _input_gradient(kernel, dy), kernel_gradient(x, dy)


def _input_gradient(kernel: Array, dy: Array) -> Array:
    """`dy @ kernel.T`. A product copies its right side, so a large kernel goes on the left."""
    if 4 * len(dy) * sum(kernel.shape) > kernel.size:
        return dy @ kernel.T
    pin = lax.optimization_barrier
    return pin(kernel @ pin(dy.T)).T


def kernel_gradient(x: Array, dy: Array) -> Array:
    """`x.T @ dy`."""
    # A sum over many rows falls out of the cache, so it is taken in pieces of about 256. They
    # come in eights, so that rows which are spread over devices seldom have to move.
    pieces = math.gcd(len(x), 8 * round(len(x) / 2000)) if len(x) > 1000 else 1

    def turned_product(left: Array, right: Array) -> Array:
        pin = lax.optimization_barrier  # or XLA folds the transposes back into the product
        if pieces == 1:
            return pin(pin(left.T) @ right)
        left, right = (side.reshape(pieces, -1, side.shape[1]) for side in (left, right))
        return pin(pin(left.mT) @ right).sum(0)

    cheaper_to_turn_x = x.size <= dy.size + x.shape[1] * dy.shape[1]
    return turned_product(x, dy) if cheaper_to_turn_x else turned_product(dy, x).T


cpu_product.defvjp(_forward, _backward)


class Dense(nn.Module):
    """`[B, inputs] -> [B, width]`, starting from an orthogonal kernel."""

    width: int
    gain: float = 2**0.5

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.width)
        kernel = self.param("kernel", orthogonal(self.gain), shape, "float32")
        bias = self.param("bias", nn.initializers.zeros, (self.width,), "float32")
        return (cpu_product(x, kernel) if kernels.in_cpu_gradient() else x @ kernel) + bias[None]
