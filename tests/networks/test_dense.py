import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.networks.dense import cpu_product
from jaxrl.runtime.xla import compile_for


@pytest.mark.parametrize(
    ("rows", "inputs", "width"),
    [(9, 4, 6), (50, 30, 2), (1, 1, 1), (2048, 3, 4), (1500, 9, 2), (3, 70, 40)],
)
def test_the_cpu_form_has_the_gradients_of_a_product(rows, inputs, width):
    rng = np.random.default_rng(0)
    shapes = ((rows, inputs), (inputs, width), (rows, width))
    x, kernel, dy = (rng.normal(size=shape).astype("float32") for shape in shapes)
    y, pull_back = jax.vjp(cpu_product, x, kernel)
    for ours, plain in zip((y, *pull_back(dy)), (x @ kernel, dy @ kernel.T, x.T @ dy), strict=True):
        np.testing.assert_allclose(ours, plain, atol=2e-4)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects the CPU's program")
def test_a_kernels_gradient_goes_to_the_fast_library():
    def left_to_eigen(form):
        gradient = jax.grad(lambda kernel, x: jnp.tanh(form(x, kernel)).sum())
        text = compile_for(gradient, jnp.ones((64, 64)), jnp.ones((512, 64))).as_text()
        return len(re.findall(r" dot\(", text[text.index("ENTRY") :]))

    assert left_to_eigen(cpu_product) == 0
    assert left_to_eigen(jnp.matmul) == 1, "XLA no longer needs the CPU form"
