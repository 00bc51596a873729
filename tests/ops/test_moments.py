import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.ops import moments


@pytest.mark.slow
@given(st.integers(0, 2**31), st.floats(0.1, 1))
def test_merged_batches_have_the_moments_of_all_their_valid_samples(seed, share):
    rng = np.random.default_rng(seed)
    x, valid = rng.normal(3, 2, (5, 8, 2)).astype("float32"), rng.random((5, 8)) < share
    valid[0], valid[1, 0] = False, True
    x[~valid] = np.nan
    total = moments.init((2,))
    for batch in zip(x, valid, strict=True):
        total = moments.merge(total, moments.of(*batch))
    assert total.count == valid.sum()
    np.testing.assert_allclose(total.mean, x[valid].mean(0), atol=1e-5)
    np.testing.assert_allclose(total.var, x[valid].var(0), atol=1e-4)


def test_a_large_mean_does_not_swamp_the_deviation_in_float32():
    total = moments.init()
    for batch in np.random.default_rng(0).normal(1800, 2, (100, 2048)).astype("float32"):
        total = moments.merge(total, moments.of(batch, np.ones(2048, bool)))
    assert total.std == pytest.approx(2, rel=0.01)
    assert total.restore(total.standardize(np.float32(1804))) == pytest.approx(1804)


@pytest.mark.parametrize("constant", [0.1, 1e-6, 30_000.7])
def test_a_constant_is_standardised_to_zero(constant):
    x = np.full((999, 3), constant, np.float32)
    seen = moments.of(x, np.ones(999, bool))
    assert not moments.merge(moments.merge(moments.init((3,)), seen), seen).standardize(x).any()


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_any_scale_is_standardised_to_one(scale):
    x = np.float32([-scale, scale])
    np.testing.assert_allclose(moments.of(x, np.ones(2, bool)).standardize(x), [-1, 1], rtol=1e-4)
