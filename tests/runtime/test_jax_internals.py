"""JAX's private modules: where they are used, and that they still do what jaxrl needs.

The slow tests in `test_multihost.py` cover the functions for several processes, and
`tests/rollout/test_env_loops.py` covers those for the compiled rollout.
"""

import re
import tomllib

import jax
import numpy as np

from jaxrl.runtime import xla
from tests.support import ROOT, python


def test_only_one_file_uses_them():
    private = re.compile(r"jax\._src|from jaxlib|import jaxlib|\._lowering|_private_parameters")
    users = [
        path.name for path in (ROOT / "jaxrl").rglob("*.py") if private.search(path.read_text())
    ]
    assert users == ["jax_internals.py"]


def test_no_untested_release_of_jax_can_be_installed():
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (bounds,) = (x for x in requirements if re.match(r"jax\W", x))
    assert re.fullmatch(r"jax>=[\d.]+,<=\d+\.\d+\.\d+", bounds)


def test_asking_whether_jax_has_started_does_not_start_it():
    code = """
import jax
from jaxrl.runtime.jax_internals import has_started, process_index_and_count
print(process_index_and_count(), has_started(), bool(jax.devices()), has_started())
"""
    assert python("-c", code, cwd=ROOT) == "(0, 1) False True True\n"


def test_a_cpu_draws_the_same_random_bits_without_a_loop():
    def draw(key):
        return jax.random.normal(jax.random.split(key)[1], (5,))

    key = jax.random.key(3)
    np.testing.assert_array_equal(xla.compile_for(draw, key)(key), draw(key))
    assert "while" not in xla.lower(draw, key).as_text()
