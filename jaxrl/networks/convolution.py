"""Convolution and pooling, in the forms that are fast on each platform.

Inside a loop, XLA's CPU back end runs the gradient of a convolution 8 to 100 times slower than
outside: there it does not rewrite the backward convolutions into the one layout that its fast
kernels take. `cpu_convolve` writes them in that layout itself. Accelerators get the plain form.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxrl.networks import kernels
from jaxrl.networks.dense import orthogonal
from jaxrl.runtime.xla import stored

STILL_GAIN = 0.25  # With `Conv.frames`, what does not change between frames is scaled by this.


def convolve(x: Array, kernel: Array, stride: int = 1, padding: Any = "VALID") -> Array:
    """Convolves `x`, in the layout NHWC, with `kernel`, in the layout HWIO."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=layout)


def cpu_convolve(x: Array, kernel: Array, stride: int, padding: Any = "VALID") -> Array:
    """Computes the same as `convolve`, in a form whose gradient is fast on a CPU.

    Each tile of stride x stride pixels is folded into the channels, and the kernel is padded with
    zeros to whole tiles. The remaining convolution has a stride of 1, so neither of its backward
    convolutions is dilated.
    """
    sizes = kernel.shape[:2]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:3], sizes, (stride, stride), padding)
    if sizes == (1, 1) and not any(map(any, padding)):
        x = x[:, ::stride, ::stride]
        stride = 1
    fill = [-size % stride for size in sizes]
    margins = [(low, high + more) for (low, high), more in zip(padding, fill, strict=True)]
    x = _padded(x, [(0, 0), *margins, (0, 0)])
    batch = len(x)
    height = x.shape[1] // stride
    width = x.shape[2] // stride
    x = x[:, : height * stride, : width * stride].reshape(batch, height, stride, width, stride, -1)
    tiles = stored(x.swapaxes(2, 3)) if stride > 1 else x
    return _unit_stride(tiles.reshape(batch, height, width, -1), fold_kernel(kernel, stride))


def fold_kernel(kernel: Array, stride: int) -> Array:
    """Returns the HWIO kernel for images with each tile of stride x stride pixels as one pixel."""
    kernel = _padded(kernel, [*((0, -size % stride) for size in kernel.shape[:2]), (0, 0), (0, 0)])
    tiles = kernel.shape[0] // stride, kernel.shape[1] // stride
    kernel = kernel.reshape(tiles[0], stride, tiles[1], -1, kernel.shape[-1]).swapaxes(1, 2)
    return kernel.reshape(*tiles, -1, kernel.shape[-1])


def cpu_conv_general_dilated(
    x: Array, kernel: Array, strides: Any, padding: Any, **options: Any
) -> Array:
    """Replaces `lax.conv_general_dilated` in Flax's layers, with `cpu_convolve` if it applies."""
    dilations = (*options["lhs_dilation"], *options["rhs_dilation"])
    is_plain = {*dilations, options["feature_group_count"]} == {1}
    if x.ndim == 4 and strides[0] == strides[1] and is_plain:
        return cpu_convolve(x, kernel, strides[0], padding)
    return lax.conv_general_dilated(x, kernel, strides, padding, **options)


def max_pool(x: Array) -> Array:
    """Takes the maximum over 3x3 pixels, with a stride of 2 and a padding of 1.

    It is written as maxima of slices, because the gradient of XLA's own pooling is slow on a CPU
    and not deterministic on a GPU.
    """
    for axis in (1, 2):
        size = x.shape[axis]
        x = _padded(x, [(1, 1) if n == axis else (0, 0) for n in range(x.ndim)], -jnp.inf)
        shifted = (lax.slice_in_dim(x, start, start + size, 2, axis) for start in range(3))
        x = functools.reduce(jnp.maximum, shifted)
    return x


def _padded(x: Array, widths: list[tuple[int, int]], value: float = 0.0) -> Array:
    if not any(map(any, widths)):
        return x
    return lax.pad(x, jnp.array(value, x.dtype), [(*margins, 0) for margins in widths])


@jax.custom_vjp
def _unit_stride(x: Array, kernel: Array) -> Array:
    return convolve(x, kernel)


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return convolve(x, kernel), (x, kernel)


def _backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    # Without the barriers XLA folds the transposes back into the convolutions.
    barrier = lax.optimization_barrier
    flipped = barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    dx = convolve(dy, flipped, padding=[(size - 1, size - 1) for size in kernel.shape[:2]])
    dkernel = barrier(convolve(barrier(x.swapaxes(0, 3)), barrier(dy.transpose(1, 2, 0, 3))))
    return dx, dkernel.transpose(1, 2, 0, 3)


_unit_stride.defvjp(_forward, _backward)


def _add_bias(y: Array, bias: Array) -> Array:
    return y + bias.reshape(1, 1, 1, -1)


def _bias_gradient(_: None, dy: Array) -> tuple[Array, Array]:
    """Sums `dy` over its leading axes by a product, which is three times as fast as XLA's sum."""
    ones = lax.optimization_barrier(jnp.ones((1, len(dy)), dy.dtype))
    return dy, (ones @ dy.reshape(len(dy), -1)).reshape(-1, dy.shape[-1]).sum(0)


_cpu_add_bias = jax.custom_vjp(_add_bias)
_cpu_add_bias.defvjp(lambda y, bias: (_add_bias(y, bias), None), _bias_gradient)


class Conv(nn.Module):
    """A square convolution of `[B, H, W, C]`, in its input's dtype and with float32 parameters.

    If `frames` is above 1, the channels are those of so many stacked frames, and the layer damps
    the frames' mean. Consecutive frames are nearly equal, so without that the differences between
    them, which show motion, are a small part of the input and are learnt slowly. The layer is
    linear, so it damps the kernel's mean instead, which costs nothing for each image.
    """

    channels: int
    size: int
    stride: int
    platform: str
    padding: int = 0
    gain: float = 2**0.5
    frames: int = 1

    @nn.compact
    def weights(self, inputs: int) -> tuple[Array, Array]:
        """Returns the kernel, in the layout HWIO, and the bias, for `inputs` input channels."""
        shape = (self.size, self.size, inputs, self.channels)
        kernel = self.param("kernel", orthogonal(self.gain), shape, "float32")
        if self.frames > 1:
            by_frame = kernel.reshape(self.size, self.size, self.frames, -1)
            kernel = (by_frame - (1 - STILL_GAIN) * by_frame.mean(2, keepdims=True)).reshape(shape)
        return kernel, self.param("bias", nn.initializers.zeros, (self.channels,), "float32")

    def __call__(self, x: Array) -> Array:
        kernel, bias = self.weights(x.shape[-1])
        on_cpu = self.platform == "cpu" and not kernels.in_forward_mode()
        apply = cpu_convolve if on_cpu else convolve
        add = _cpu_add_bias if on_cpu else _add_bias
        y = apply(x, kernel.astype(x.dtype), self.stride, [(self.padding, self.padding)] * 2)
        return add(y, bias.astype(x.dtype))
