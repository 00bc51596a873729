import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.networks.convolution import Conv, convolve, cpu_convolve, max_pool
from jaxrl.runtime.xla import compile_for


@pytest.mark.parametrize(
    ("size", "stride", "height", "width", "padding"),
    [
        *((8, 4, 84, 84, "VALID"), (8, 4, 39, 50, "VALID"), (4, 2, 9, 20, "VALID")),
        *((3, 1, 5, 7, "SAME"), (7, 2, 15, 16, [(3, 3)] * 2), (1, 2, 5, 6, "VALID")),
        (2, 3, 10, 11, "VALID"),
    ],
)
def test_the_cpu_form_has_the_values_and_gradients_of_the_plain_one(
    size, stride, height, width, padding
):
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.normal(size=(2, height, width, 3)), "float32")
    kernel = jnp.asarray(rng.normal(size=(size, size, 3, 5)) / size, "float32")

    def results(form):
        y, pull_back = jax.vjp(lambda x, kernel: form(x, kernel, stride, padding), x, kernel)
        return y, *pull_back(jnp.cos(jnp.arange(y.size, dtype="float32")).reshape(y.shape))

    for ours, plain in zip(results(cpu_convolve), results(convolve), strict=True):
        np.testing.assert_allclose(ours, plain, atol=3e-4)


def test_pooling_by_slices_is_flaxs_pooling():
    x = jax.random.normal(jax.random.key(0), (2, 7, 8, 3))
    np.testing.assert_array_equal(max_pool(x), nn.max_pool(x, (3, 3), (2, 2), [(1, 1)] * 2))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects the CPU's program")
def test_gradients_in_a_loop_keep_the_layout_and_library_that_are_fast():
    def in_a_loop(form):
        def gradient(kernel, x):
            dx, dkernel = jax.grad(lambda x, k: (form(x, k, 2) ** 2).sum(), (0, 1))(x, kernel)
            return kernel + dkernel, dx

        kernel, xs = jnp.ones((4, 4, 32, 64)), jnp.ones((2, 16, 20, 20, 32))
        return compile_for(lambda *args: jax.lax.scan(gradient, *args), kernel, xs).as_text()

    def layouts(text):
        return set(re.findall(r" convolution\(.*dim_labels=([\w>-]+)", text))

    ours = in_a_loop(cpu_convolve)
    assert layouts(ours) == {"b01f_01io->b01f"}
    assert "ynn_fusion" not in ours
    assert layouts(in_a_loop(convolve)) != layouts(ours), "XLA no longer needs the CPU form"


def test_a_layers_gradients_are_the_same_on_every_platform():
    x = jax.random.normal(jax.random.key(0), (3, 9, 8, 2))
    variables = Conv(5, 3, 2, "cpu").init(jax.random.key(1), x)

    def gradients(platform):
        layer = Conv(5, 3, 2, platform)
        return jax.grad(lambda *given: jnp.sin(layer.apply(*given)).sum(), (0, 1))(variables, x)

    chex.assert_trees_all_close(gradients("cpu"), gradients("gpu"), atol=1e-4)
