import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.ops.distributions import Categorical, Gaussian


def test_categorical_matches_its_probabilities():
    p = np.array([0.1, 0.6, 0.3])
    many = Categorical(jnp.tile(jnp.log(p) + 5, (20_000, 1)))
    action = many.sample(jax.random.key(0))
    np.testing.assert_allclose(np.bincount(action) / 20_000, p, atol=0.01)
    np.testing.assert_allclose(many.log_prob(action), np.log(p)[action], atol=1e-5)
    assert many.entropy()[0] == pytest.approx(stats.entropy(p), abs=1e-5)
    assert many.mode()[0] == 1


def test_gaussian_matches_scipy_for_actions_of_two_axes():
    mean, std = np.array([[1.0, -2], [0, 3]]), np.array([[0.5, 2], [1, 0.1]])
    many = Gaussian(jnp.tile(mean, (20_000, 1, 1)), jnp.log(std))
    action = many.sample(jax.random.key(0))
    np.testing.assert_allclose(action.mean(0), mean, atol=0.05)
    np.testing.assert_allclose(action.std(0), std, rtol=0.03)
    normal = stats.norm(mean, std)
    np.testing.assert_allclose(many.log_prob(action), normal.logpdf(action).sum((1, 2)), atol=1e-4)
    assert many.entropy()[0] == pytest.approx(normal.entropy().sum(), abs=1e-5)


def test_a_vanishing_deviation_keeps_log_probabilities_and_gradients_finite():
    def log_prob(mean, log_std):
        return Gaussian(mean, log_std).log_prob(jnp.ones(2))

    results = jax.value_and_grad(log_prob, (0, 1))(jnp.zeros(2), jnp.full(2, -1e6))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))
