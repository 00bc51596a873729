import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.engine import loops
from jaxrl.networks import config, dense
from jaxrl.networks.dense import bfloat16_product, cpu_product, rounded_product
from jaxrl.planning.population import Member
from jaxrl.runtime.mesh import DeviceMesh
from jaxrl.runtime.xla import compile_for
from tests.support import experiment_for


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


def operands(rows, inputs, width):
    rng = np.random.default_rng(0)
    shapes = ((rows, inputs), (inputs, width), (rows, width))
    return [jnp.asarray(rng.normal(size=shape), "float32") for shape in shapes]


@pytest.mark.parametrize("sizes", [(128, 256, 256), (2048, 130, 140), (600, 512, 3)])
def test_the_rounded_form_has_an_exact_result_and_unbiased_gradients(sizes):
    x, kernel, dy = operands(*sizes)
    y, pull_back = jax.vjp(rounded_product, x, kernel)
    np.testing.assert_array_equal(y, x @ kernel)
    for ours, plain in zip(jax.jit(pull_back)(dy), (dy @ kernel.T, x.T @ dy), strict=True):
        assert 1e-3 < np.linalg.norm(ours - plain) / np.linalg.norm(plain) < 3e-3
        assert np.vdot(ours, plain) / np.vdot(plain, plain) == pytest.approx(1, abs=3e-4)


def test_the_bfloat16_form_rounds_its_result_without_a_bias_and_has_the_same_gradients():
    x, kernel, dy = operands(128, 256, 160)
    y, pull_back = jax.vjp(bfloat16_product, x, kernel)
    plain = x @ kernel
    np.testing.assert_array_equal(y, bfloat16_product(x, kernel))
    assert 1e-3 < np.linalg.norm(y - plain) / np.linalg.norm(plain) < 3e-3
    assert np.vdot(y, plain) / np.vdot(plain, plain) == pytest.approx(1, abs=3e-4)
    expected = jax.vjp(rounded_product, x, kernel)[1](dy)
    jax.tree.map(np.testing.assert_array_equal, pull_back(dy), expected)


@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFFFFFFF, 0x7FFFFFFF, 0x7F800001, 0x7F800000])
def test_rounding_keeps_what_is_not_finite(bits):
    x, kernel, dy = operands(4, 3, 2)
    dy = dy.view("uint32").at[1, 0].set(np.uint32(bits)).view("float32")
    dx, d_kernel = jax.vjp(rounded_product, x, kernel)[1](dy)
    np.testing.assert_array_equal(np.isfinite(dx), np.isfinite(dy @ kernel.T))
    np.testing.assert_array_equal(np.isfinite(d_kernel), np.isfinite(x.T @ dy))


def test_a_penalty_on_a_rounded_gradient_has_a_gradient():
    x, kernel, _ = operands(16, 8, 8)

    def penalty(kernel, form):
        return jnp.square(jax.grad(lambda x: jnp.tanh(form(x, kernel)).sum())(x)).sum()

    ours, plain = (jax.grad(penalty)(kernel, form) for form in (rounded_product, jnp.matmul))
    np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-3)
    both_rounded = jax.grad(penalty)(kernel, bfloat16_product)
    np.testing.assert_allclose(both_rounded, plain, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects the CPU's program")
@pytest.mark.parametrize(
    ("has_instructions", "settings", "rounds"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"precision": "float32"}, False),
        (True, {"hidden": [128, 128]}, False),
    ],
)
def test_only_a_wide_network_on_a_suitable_cpu_rounds(
    has_instructions, settings, rounds, monkeypatch, request
):
    monkeypatch.setattr(config, "cpu_has_bfloat16", lambda: has_instructions)
    # JAX would reuse the trace that another case made for another processor.
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    experiment = experiment_for("CartPole-v1", **{"hidden": [256, 256]} | settings)
    fixed = loops.FixedInputs.of([Member(0, {}, experiment)])
    programs = loops.lower_for_device(experiment.env, DeviceMesh(jax.devices()[:1]), fixed)
    assert any("xbf16>" in program.as_text() for _, program in programs) == rounds


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects the CPU's program")
@pytest.mark.parametrize(("algo", "rounds"), [("ppo", False), ("pqn", True), ("dqn", True)])
def test_only_a_loss_without_a_ratio_of_policies_rounds_its_results(
    algo, rounds, monkeypatch, request
):
    monkeypatch.setattr(config, "cpu_has_bfloat16", lambda: True)
    calls = []
    monkeypatch.setattr(dense, "bfloat16_product", lambda x, y: calls.append(x) or x @ y)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    size = {"batch_size" if algo == "dqn" else "minibatch_size": 128}
    experiment = experiment_for("CartPole-v1", algo=algo, hidden=[256, 256], **size)
    fixed = loops.FixedInputs.of([Member(0, {}, experiment)])
    list(loops.lower_for_device(experiment.env, DeviceMesh(jax.devices()[:1]), fixed))
    assert bool(calls) == rounds
