import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl.algorithms.common.muon import orthogonalize, scale_by_muon
from jaxrl.networks import kernels


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_steps_and_the_state_are_those_of_optaxs_muon(platform):
    shapes = {"tall": (2592, 16), "wide": (6, 40), "square": (9, 9), "one": (8, 1), "bias": (7,)}
    rng = np.random.default_rng(0)
    ours = scale_by_muon(0.9, 1e-8)
    theirs = optax.contrib.muon(-1.0, ns_steps=4, beta=0.9, adam_b1=0.9, consistent_rms=0.2)
    weights = {name: jnp.zeros(shape) for name, shape in shapes.items()}
    our_state, their_state = ours.init(weights), theirs.init(weights)
    for _ in range(3):
        grads = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
        with kernels.for_gradients(platform):
            found, our_state = jax.jit(ours.update)(grads, our_state)
        expected, their_state = jax.jit(theirs.update)(grads, their_state, weights)
        chex.assert_trees_all_close(found, expected, atol=1e-4)
    chex.assert_trees_all_close(*map(jax.tree.leaves, (our_state, their_state)), atol=1e-6)


@pytest.mark.parametrize("size", [0, 1e-6, 1, 1e6])
def test_a_matrix_of_rank_one_gains_no_other_direction(size):
    rng = np.random.default_rng(0)
    x = size * np.outer(rng.normal(size=2592), rng.normal(size=256)).astype("float32")
    values = np.linalg.svd(jax.jit(orthogonalize)(x, 1e-8), compute_uv=False)
    assert values[0] == pytest.approx(1.09 if size else 0, abs=0.01)
    assert values[1] < 1e-3
