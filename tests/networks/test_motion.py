"""The motion encoder is the light one, on frames whose mean is scaled by a quarter."""

import jax
import numpy as np
import pytest

from jaxrl.spaces import Box, Discrete
from jaxrl.spaces.env_spec import EnvSpec
from tests.support import make_algorithm, start


@pytest.mark.parametrize(
    ("shape", "layout", "precision", "tolerance"),
    [((4, 20, 20), "CHW", "bfloat16", 0.03), ((2, 20, 20, 3), "SHWC", "float32", 1e-4)],
)
def test_it_gives_what_light_gives_on_damped_frames(shape, layout, precision, tolerance):
    spec = EnvSpec(Box(shape, layout=layout), Discrete(3))
    motion, light = (
        make_algorithm(spec, encoder=name, precision=precision) for name in ("motion", "light")
    )
    params = start(motion).params
    obs = jax.random.uniform(jax.random.key(0), (16, *shape))
    found = params.encode(motion.net, obs).actor
    expected = params.encode(light.net, obs - 0.75 * obs.mean(1, keepdims=True)).actor
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)
