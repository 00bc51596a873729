"""A dense layer, in the form that is fast on each platform, and the initialiser of all kernels.

On a CPU, XLA's fast matrix product takes no transposed left side, which the gradient of a kernel
has. `cpu_product` makes that transpose itself. It has no forward-mode derivative, so only a loss on
a CPU uses it. `rounded_product` also computes its gradient from operands in bfloat16. Its result
stays exact, so a loss still sees the very policy that acted. `bfloat16_product` rounds for both.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.networks import kernels
from jaxrl.runtime import xla

# Rounding pays if no side of a product is shorter than this, and the kernel is above its square.
_WORTH_ROUNDING = 128
_STRIP = 32  # columns
_BFLOAT16_NAN = 0x7FC0


def orthogonal(gain: float) -> Callable[[Array, tuple[int, ...], Any], Array]:
    """Returns JAX's orthogonal initialiser, made to run sequentially under `vmap` on a CPU.

    On a CPU, a batched QR decomposition blocks one thread of XLA's pool while it waits for others.
    With as many layers as the pool has threads, that can deadlock.
    """

    def init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        def sample(key: Array) -> Array:
            return jax.nn.initializers.orthogonal(gain)(xla.computed_once(key), shape, dtype)

        if xla.platform() == "cpu":
            return jax.custom_batching.sequential_vmap(sample)(key)
        return sample(key)

    return init


@jax.custom_vjp
def cpu_product(x: Array, kernel: Array) -> Array:
    """Returns `x @ kernel` for two matrices, with a gradient that is fast on a CPU."""
    return x @ kernel


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ kernel, (x, kernel)


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return _input_gradient(kernel, dy), kernel_gradient(x, dy)


def _input_gradient(kernel: Array, dy: Array) -> Array:
    """Returns `dy @ kernel.T`. A product copies its right operand, so a large kernel goes left."""
    if 4 * len(dy) * sum(kernel.shape) > kernel.size:
        return dy @ kernel.T
    barrier = lax.optimization_barrier
    return barrier(kernel @ barrier(dy.T)).T


def _transposed_product(left: Array, right: Array) -> Array:
    barrier = lax.optimization_barrier  # or XLA folds the transposes back into the product
    return barrier(barrier(left.mT) @ right)


def _rounded_transposed_product(left: Array, right: Array) -> Array:
    """Returns `left.mT @ right`. It first cuts `left` into strips, which stay in the cache."""
    *chunks, length, width = left.shape
    strips = left.reshape(*chunks, length, -1, math.gcd(width, _STRIP)).swapaxes(-3, -2)
    transposed = xla.stored(xla.stored(_rounded(strips)).mT)
    return _product_of_bits(transposed.reshape(*chunks, width, length), _rounded(right))


def kernel_gradient(
    x: Array, dy: Array, product: Callable[[Array, Array], Array] = _transposed_product
) -> Array:
    """Returns `x.T @ dy`, the gradient of a dense layer's kernel, by calls of `product`."""
    # A sum over many samples falls out of the cache, so it is taken in chunks of about 256. We aim
    # for a multiple of eight chunks, so that samples sharded over devices seldom have to move.
    chunks = math.gcd(len(x), 8 * round(len(x) / 2000)) if len(x) > 1000 else 1

    def in_chunks(*operands: Array) -> Array:
        if chunks == 1:
            return product(*operands)
        return product(*(y.reshape(chunks, -1, y.shape[1]) for y in operands)).sum(0)

    cheaper_to_transpose_x = x.size <= dy.size + x.shape[1] * dy.shape[1]
    return in_chunks(x, dy) if cheaper_to_transpose_x else in_chunks(dy, x).T


def _product_of_bits(left: Array, right: Array, subscripts: str = "...ij,...jk") -> Array:
    """Multiplies two results of `_rounded`, with sums in float32."""
    left, right = (xla.stored(x.view(jnp.bfloat16)) for x in (left, right))
    product = jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)
    return xla.stored(product)


def _rounded(x: Array) -> Array:
    """Returns the bits of `x` in bfloat16. XLA casts to that type and transposes it slowly."""
    bits = (x.astype(jnp.float32).view(jnp.uint32) + 2**15) >> 16
    return jnp.where(jnp.isnan(x), _BFLOAT16_NAN, bits).astype(jnp.uint16)


@jax.custom_jvp
def _rounded_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    dx = _product_of_bits(_rounded(dy), _rounded(kernel), "ij,kj")
    d_kernel = kernel_gradient(x, dy, _rounded_transposed_product)
    return dx.astype(x.dtype), d_kernel.astype(kernel.dtype)


@jax.custom_jvp
def _rounded_result(x: Array, kernel: Array) -> Array:
    return _product_of_bits(_rounded(x), _rounded(kernel)).astype(jnp.result_type(x, kernel))


# Bits have no derivative, so a gradient of a gradient takes the exact form.
_rounded_result.defjvp(lambda primals, tangents: jax.jvp(jnp.matmul, primals, tangents))
_rounded_backward.defjvp(lambda primals, tangents: jax.jvp(_backward, primals, tangents))
cpu_product.defvjp(_forward, _backward)
rounded_product = jax.custom_vjp(lambda x, kernel: x @ kernel)
rounded_product.defvjp(_forward, _rounded_backward)
bfloat16_product = jax.custom_vjp(lambda x, kernel: _rounded_result(x, kernel))
bfloat16_product.defvjp(lambda *operands: (_rounded_result(*operands), operands), _rounded_backward)


def fastest_product(x: Array, kernel: Array) -> Array:
    """Returns `x @ kernel`, in the form that suits the platform and the pass."""
    if not kernels.in_cpu_gradient():
        return x @ kernel
    is_large = min(len(x), *kernel.shape) >= _WORTH_ROUNDING and kernel.size > _WORTH_ROUNDING**2
    if not (is_large and kernels.may_round_gradients()):
        return cpu_product(x, kernel)
    return (bfloat16_product if kernels.may_round_results() else rounded_product)(x, kernel)


class Dense(nn.Module):
    """A linear layer with an orthogonal initial kernel and a zero initial bias.

    Calling it maps `[B, inputs]` to `[B, width]`, with exactly one batch axis. During training on a
    CPU, it uses a faster gradient than Flax's `Dense` does.

    Attributes:
        width: The number of outputs.
        gain: The scale of the initial kernel. The default, √2, suits a hidden layer.
        use_bias: Whether it has a bias.
    """

    width: int
    gain: float = 2**0.5
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (x.shape[-1], self.width)
        kernel = self.param("kernel", orthogonal(self.gain), shape, "float32")
        if not self.use_bias:
            return fastest_product(x, kernel)
        bias = self.param("bias", nn.initializers.zeros, (self.width,), "float32")
        return fastest_product(x, kernel) + bias[None]
