"""A CNN whose convolutions are matrix products, for a CPU.

XLA's CPU convolutions are slow with few channels, and unlike its products they do not use a
processor's bfloat16 instructions. So the image is cut into tiles of stride x stride pixels, which
leaves a convolution with a stride of 1 and few taps, the positions in its kernel. One product
multiplies every tile by every tap, and the result is a sum of shifted slices of that. No patches
are copied.

Activations have the layout `[H, C, W, B]`. With the batch last, every shift and every change of
tiles moves whole vectors, and each row of tiles is one product that fits in the cache.
"""

import functools
import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxrl.networks.convolution import Conv, fold_kernel
from jaxrl.networks.encoders import Activation, Layer
from jaxrl.ops.minibatches import divisor
from jaxrl.runtime.xla import stored

_CHANNELS = 1
_ROW_BYTES = 2048  # On jax 0.10, a product with longer rows on the left runs at half the rate.


class ProductCNN(nn.Module):
    """Computes the same as `encoders.CNN` without padding, and has the same parameters."""

    layers: tuple[Layer, ...]
    activation: Activation
    layer_norm: bool = False
    frames: int = 1

    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = images.transpose(1, 3, 2, 0)
        for index, (channels, size, stride) in enumerate(self.layers):
            frames = 1 if index else self.frames
            conv = Conv(channels, size, stride, "cpu", frames=frames, name=f"conv{index}")
            kernel, bias = conv.weights(x.shape[_CHANNELS])
            x = convolve(x, kernel, bias, stride, channels_last=index == 0)
            if self.layer_norm:
                axes = {"reduction_axes": _CHANNELS, "feature_axes": _CHANNELS}
                x = nn.LayerNorm(dtype=x.dtype, name=f"norm{index}", **axes)(x)  # type: ignore[arg-type]
            x = self.activation(x)
        return stored(stored(x).transpose(3, 0, 2, 1)).reshape(len(images), -1)


def convolve(x: Array, kernel: Array, bias: Array, stride: int, channels_last: bool) -> Array:
    """Convolves without padding. Products have the dtype of `x`, and their sums are float32.

    Args:
        x: The images, `[H, C, W, B]`.
        kernel: The kernel, in the layout HWIO.
        bias: A number for each output channel.
        stride: The stride along both axes.
        channels_last: Whether tiles are stored as `[H, W, B, C]`, which changes no result. That is
            faster for observations, whose batch axis comes first in memory: the product then makes
            the transpose, and is quicker at it than XLA is.
    """
    folded = fold_kernel(kernel, stride)
    for axis, size, taps in zip((0, 2), kernel.shape, folded.shape, strict=False):
        needed = ((x.shape[axis] - size) // stride + taps) * stride
        margins = [(0, needed - x.shape[axis] if n == axis else 0, 0) for n in range(x.ndim)]
        x = x if needed == x.shape[axis] else lax.pad(x, jnp.zeros((), x.dtype), margins)
    height, channels, width, batch = len(x) // stride, x.shape[1], x.shape[2] // stride, x.shape[3]
    x = x.reshape(height, stride, channels, width, stride, batch)
    if channels_last:
        tiles = stored(x.transpose(0, 3, 5, 1, 4, 2)).reshape(height, width * batch, -1)
    else:
        tiles = stored(x.transpose(0, 1, 4, 2, 3, 5)).reshape(height, -1, width * batch)
    return _unit_stride(2 if channels_last else 1, batch, tiles, folded, bias)


def _product(left: Array, right: Array, axis: int) -> Array:
    """Multiplies `[H, M, K]` by matrices that have K along `axis`, and returns `[H, M, N]`."""
    axes = (((2,), (axis,)), ((0,), (0,)))
    product = lax.dot_general(stored(left), stored(right), axes, preferred_element_type=jnp.float32)
    return stored(product)


def _for_each_row(matrix: Array, tiles: Array) -> Array:
    """Returns a copy of the matrix for each row of tiles, in their dtype."""
    return jnp.broadcast_to(stored(matrix.astype(tiles.dtype)), (len(tiles), *matrix.shape))


def _as_matrix(kernel: Array) -> Array:
    """Returns an HWIO kernel as `[taps * O, C]`."""
    return kernel.swapaxes(2, 3).reshape(-1, kernel.shape[2])


def _forward(
    axis: int, batch: int, tiles: Array, kernel: Array, bias: Array
) -> tuple[Array, tuple[Array, Array]]:
    """Convolves tiles, which have their channels along `axis`, and returns `[H, O, W, B]`."""
    rows, columns, _, channels = kernel.shape
    matrix = _as_matrix(kernel)
    if axis == 2:  # These rows join into one product, which jax 0.10 spreads over more cores.
        parts = _product(matrix.astype(tiles.dtype)[None], lax.collapse(tiles, 0, 2)[None], axis)
        parts = jnp.moveaxis(parts.reshape(rows, columns, channels, len(tiles), -1, batch), 3, 0)
    else:
        parts = _product(_for_each_row(matrix, tiles), tiles, axis)
        parts = parts.reshape(len(tiles), rows, columns, channels, -1, batch)
    height, width = len(tiles) - rows + 1, parts.shape[4] - columns + 1
    taps = itertools.product(range(rows), range(columns))
    y = functools.reduce(jnp.add, (parts[i : i + height, i, j, :, j : j + width] for i, j in taps))
    return (y + bias[None, :, None, None]).astype(tiles.dtype), (tiles, kernel)


def _shifts(x: Array, axis: int, count: int) -> Array:
    """Returns `x` shifted along an axis by 0 to `count - 1` places, joined along the channels."""
    margins = np.zeros((count, x.ndim, 2), int)
    margins[:, axis] = [(n, count - 1 - n) for n in range(count)]
    return jnp.concatenate([jnp.pad(x, each) for each in margins], _CHANNELS)


def _backward(axis: int, batch: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, ...]:
    tiles, kernel = saved
    rows, columns, _, channels = kernel.shape
    dy = stored(dy)
    parts = _shifts(stored(_shifts(dy, 2, columns)), 0, rows)
    transposed = _for_each_row(_as_matrix(kernel).T, tiles)
    d_tiles = _product(transposed, lax.collapse(stored(parts), 2, 4), 1).astype(tiles.dtype)
    if axis == 2:  # These rows are long, and can be cut into pieces without moving the tiles.
        d_tiles = d_tiles.mT
        width = divisor(parts.shape[2], _ROW_BYTES // (batch * dy.dtype.itemsize))
        parts = parts.reshape(*parts.shape[:2], -1, width, batch).swapaxes(1, 2)
        parts = lax.collapse(stored(parts), 0, 2)
        tiles = tiles.reshape(len(parts), width * batch, -1)
    by_row = _product(lax.collapse(stored(parts), 2, 4), tiles, 3 - axis)
    flat = by_row.reshape(1, len(by_row), -1)
    # XLA's own sums are slow, so these two are products with ones.
    d_kernel = _product(jnp.ones_like(by_row, shape=(1, 1, len(by_row))), flat, 1)
    dy = dy.reshape(1, len(dy) * channels, -1)
    d_bias = _product(dy, jnp.ones((1, dy.shape[2], 1), dy.dtype), 1).reshape(-1, channels).sum(0)
    return d_tiles, d_kernel.reshape(rows, columns, channels, -1).swapaxes(2, 3), d_bias


_unit_stride = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(0, 1))
_unit_stride.defvjp(_forward, _backward)
