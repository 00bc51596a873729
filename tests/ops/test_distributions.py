import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl.ops.distributions import RULED_OUT, Categorical, Gaussian, Joint, Squashed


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


def test_a_squashed_gaussian_has_the_density_and_entropy_of_its_bounded_actions():
    u = np.linspace(-7, 7, 4001)[:, None]
    squashed = Squashed(jnp.full(u.shape, 0.7), jnp.array([-0.3]), 1)
    log_density, actions = np.asarray(squashed.log_prob(u), float), np.tanh(u[:, 0])
    assert np.trapezoid(np.exp(log_density), actions) == pytest.approx(1, abs=1e-4)
    entropy = -np.trapezoid(np.exp(log_density) * log_density, actions)
    assert squashed.entropy()[0] == pytest.approx(entropy, abs=1e-3)


def test_independent_parts_add_up_and_a_choice_that_is_ruled_out_is_never_sampled():
    logits = jnp.array([[0, 0, RULED_OUT], [0, 0, 0]])
    joint = Joint({"a": Categorical(logits, rank=1), "b": Categorical(jnp.zeros(5))})
    samples = jax.vmap(joint.sample)(jax.random.split(jax.random.key(0), 500))
    assert [set(x.tolist()) for x in samples["a"].T] == [{0, 1}, {0, 1, 2}]
    assert joint.entropy() == pytest.approx(np.log(2 * 3 * 5))
    assert joint.log_prob(joint.mode()) == pytest.approx(-np.log(2 * 3 * 5))


@pytest.mark.slow
def test_a_kl_divergence_is_the_mean_log_ratio_of_samples():
    def joint(seed, batch):
        x = jnp.broadcast_to(np.random.default_rng(seed).normal(size=(3, 2)) / 2, (batch, 3, 2))
        squashed = Squashed(x[:, 0], x[:, 1], 1)
        return Joint((Categorical(x, 1), Gaussian(x[:, 2], x[0, 1]), squashed))

    p, q = joint(0, 200_000), joint(1, 200_000)
    action = p.sample(jax.random.key(0))
    estimate = (p.log_prob(action) - q.log_prob(action)).mean()
    assert joint(0, 1).kl(joint(1, 1))[0] == pytest.approx(float(estimate), rel=0.02)
    assert joint(0, 1).kl(joint(0, 1)) == 0
