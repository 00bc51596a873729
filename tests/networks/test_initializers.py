import re

import jax
import numpy as np
import pytest

from tests.support import IMAGES, make_algorithm


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="inspects the CPU's program")
def test_a_population_gets_its_lone_weights_without_the_batched_qr_that_can_deadlock():
    def batch_axes(function, keys):
        lines = jax.jit(jax.vmap(function)).lower(keys).as_text().splitlines()
        calls = [line for line in lines if re.search(r"@lapack_s(geqrf|orgqr)", line)]
        return {re.search(r'num_batch_dims = "(\d)"', line)[1] for line in calls}

    agent, keys = make_algorithm(IMAGES), jax.random.split(jax.random.key(0), 2)
    assert batch_axes(agent.init, keys) == {"0"}
    assert batch_axes(lambda key: jax.random.orthogonal(key, 4), keys) == {"1"}
    together, alone = jax.jit(jax.vmap(agent.init))(keys), jax.jit(agent.init)(keys[1])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a[1], b, atol=1e-6), together, alone)
