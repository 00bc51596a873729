import jax
import numpy as np
import pytest

from jaxrl.algorithms import Normalizer
from jaxrl.spaces import Box, Discrete
from jaxrl.spaces.env_spec import EnvSpec


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 1.0), ("float32", 255.0)])
def test_a_pixel_that_never_changes_is_an_input_of_zero(dtype, white):
    """A fused multiply-add keeps the error of scaling it, which its deviation must not blow up."""
    spec = EnvSpec(Box((16, 16), dtype, layout="HW", white=white), Discrete(2))
    frames = np.broadcast_to(np.arange(256).reshape(16, 16), (3, 4, 16, 16)).astype(dtype)
    frames[0, :, 0, 0] = 9

    empty = Normalizer(normalize_obs=True).init(spec, lambda _: False, False)
    update = jax.jit(empty.update_obs_stats, static_argnums=0)
    statistics = update(spec.observation, frames, np.ones((3, 4), bool))
    # These tests compile without fused operations, so the error is put in here.
    mean = np.nextafter(statistics.obs.mean, 2 * statistics.obs.mean)
    statistics = statistics._replace(obs=statistics.obs._replace(mean=mean))
    seen = jax.jit(lambda stats, obs: stats.inputs(spec, obs).parts[""])(statistics, frames[0])
    assert seen[0, 0, 0] == pytest.approx(2**0.5, rel=1e-4)
    np.testing.assert_allclose(seen.reshape(4, -1)[:, 1:], 0, atol=2e-3)
