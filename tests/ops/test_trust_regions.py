import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.ops.trust_regions import backtrack, conjugate_gradient, held_near

SEEDS = st.integers(0, 2**31)
solve = jax.jit(lambda a, b, n: conjugate_gradient(lambda x: a @ x, b, n))


@given(SEEDS, st.sampled_from([1, 2, 3, 6, 40]))
def test_conjugate_gradient_gives_the_best_solution_in_its_krylov_space(seed, iterations):
    rng = np.random.default_rng(seed)
    root, b = rng.normal(size=(6, 6)), rng.normal(size=6)
    a = root @ root.T / 6 + np.eye(6)
    krylov = [np.linalg.matrix_power(a, k) @ b for k in range(min(iterations, 6))]
    basis = np.linalg.qr(np.transpose(krylov))[0]
    expected = basis @ np.linalg.solve(basis.T @ a @ basis, basis.T @ b)
    x, curvature = solve(a, b, iterations)
    np.testing.assert_allclose(x, expected, atol=1e-4)
    assert curvature == pytest.approx(expected @ a @ expected, rel=1e-4)


def test_conjugate_gradient_of_zero_is_zero():
    assert not solve(np.eye(6), np.zeros(6), 3)[0].any()


@pytest.mark.parametrize(("limit", "expected"), [(2, 1), (0.3, 0.25), (0.01, 0)])
def test_backtracking_takes_the_first_step_size_that_is_accepted(limit, expected):
    assert backtrack(lambda x: (x < limit, 3 * x), 0.5, 4) == (expected, 3 * expected)


@given(SEEDS)
def test_acers_trust_region_is_the_nearest_gradient_that_meets_its_constraint(seed):
    rng = np.random.default_rng(seed)
    probs, average = rng.dirichlet(np.full(4, 5.0), (2, 9))
    g, k = rng.normal(size=(9, 4)), -average / probs
    expected = [
        x if y @ x <= 0.3 else x - (y @ x - 0.3) / (y @ y) * y for x, y in zip(g, k, strict=True)
    ]
    z = held_near(*map(jnp.asarray, (g * probs, probs, average)), 0.3) / probs
    np.testing.assert_allclose(z, expected, atol=1e-4)
    assert (k * z).sum(-1).max() < 0.3 + 1e-4
