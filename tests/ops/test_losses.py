import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import losses


def test_the_surrogate_clips_only_changes_that_would_gain():
    ratio, advantage = jnp.array([1.5, 0.5, 1.5, 0.5, 1.1]), jnp.array([2.0, 2, -2, -2, 2])
    loss = losses.clipped_surrogate(jnp.log(ratio), advantage, 0.2)
    np.testing.assert_allclose(loss, [-2.4, -1, 3, 1.6, -2.2], rtol=1e-6)


@pytest.mark.parametrize(("clip", "expected"), [(None, [1, 25]), (0.5, [6.25, 25])])
def test_value_clipping_keeps_the_larger_error(clip, expected):
    loss = losses.value_loss(jnp.array([2.0, -2]), jnp.zeros(2), jnp.full(2, 3.0), clip)
    np.testing.assert_allclose(loss, expected)


def test_the_kl_estimate_averages_to_the_divergence():
    old, new = np.array([0.2, 0.8]), np.array([0.5, 0.5])
    estimate = (old * losses.approximate_kl(jnp.log(new / old))).sum()
    assert estimate == pytest.approx((old * np.log(old / new)).sum(), rel=1e-5)


def test_explained_variance_ignores_invalid_samples_and_constant_targets():
    target, valid = jnp.array([0.0, 2, 99]), jnp.array([True, True, False])
    assert losses.explained_variance(target, target / 2, valid) == pytest.approx(0.75)
    assert losses.explained_variance(jnp.ones(3), target, valid) == 0
