import os
import uuid
from pathlib import Path

import jax
from jax._src.config import persistent_cache_min_compile_time_secs


def test_an_entry_that_was_cut_short_is_replaced():
    name = f"cut_short_{uuid.uuid4().hex}"  # The cache outlives a run of the tests.

    def compile_anew():
        def triple(x):
            return x * 3

        triple.__name__ = name
        with persistent_cache_min_compile_time_secs(0):
            return jax.jit(triple)(1.0)

    compile_anew()
    (entry,) = Path(jax.config.jax_compilation_cache_dir).glob(f"jit_{name}-*")
    os.truncate(entry, 20)
    assert compile_anew() == 3
    assert entry.stat().st_size > 20
    entry.unlink()
