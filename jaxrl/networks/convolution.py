"""A convolution without padding, in the form that is fast on each platform.

Inside a loop, XLA's CPU back end runs the gradient of a convolution 8 to 100 times slower than
outside: there it does not rewrite the backward convolutions into the one layout that its fast
kernels take. `cpu_convolve` writes them in that layout itself. Accelerators get the plain form.
"""

from typing import Any

import flax.linen as nn
import jax
from jax import Array, lax

from jaxrl.networks.initializers import orthogonal


def convolve(x: Array, kernel: Array, stride: int = 1, padding: Any = "VALID") -> Array:
    """`x` is NHWC and `kernel` is HWIO."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def cpu_convolve(x: Array, kernel: Array, stride: int) -> Array:
    """`convolve`, with each stride x stride tile folded into the channels.

    The stride must divide the kernel's size. What remains has a stride of 1, so neither backward
    convolution is dilated.
    """
    tiles = kernel.shape[0] // stride
    kernel = kernel.reshape(tiles, stride, tiles, -1, kernel.shape[-1]).swapaxes(1, 2)
    batch, height, width = len(x), x.shape[1] // stride, x.shape[2] // stride
    x = x[:, : height * stride, : width * stride].reshape(batch, height, stride, width, -1)
    return _unit_stride(
        x.swapaxes(2, 3).reshape(batch, height, width, -1),
        kernel.reshape(tiles, tiles, -1, kernel.shape[-1]),
    )


@jax.custom_vjp
def _unit_stride(x: Array, kernel: Array) -> Array:
    return convolve(x, kernel)


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return convolve(x, kernel), (x, kernel)


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    # Without the barriers XLA folds the transposes back into the convolutions.
    pin = lax.optimization_barrier
    flipped = pin(kernel[::-1, ::-1].swapaxes(2, 3))
    dx = convolve(dy, flipped, padding=[(size - 1, size - 1) for size in kernel.shape[:2]])
    dkernel = pin(convolve(pin(x.swapaxes(0, 3)), pin(dy.transpose(1, 2, 0, 3))))
    return dx, dkernel.transpose(1, 2, 0, 3)


_unit_stride.defvjp(_forward, _backward)


class Conv(nn.Module):
    """Computes in the dtype of its input, with float32 parameters."""

    channels: int
    size: int
    stride: int
    platform: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.channels)
        kernel = self.param("kernel", orthogonal(2**0.5), shape, "float32")
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), "float32")
        apply = cpu_convolve if self.platform == "cpu" else convolve
        y = apply(x, kernel.astype(x.dtype), self.stride)
        return y + bias.astype(x.dtype).reshape(1, 1, 1, -1)
