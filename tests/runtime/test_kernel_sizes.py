import jax
import jax.numpy as jnp
import pytest

from jaxrl.runtime import xla


def steps_of(rows, turns):
    """Returns a program that writes a large array once, and `rows` of it in each of its turns."""

    def program(buffer):
        def turn(buffer, start):
            rows_read = jax.lax.dynamic_slice_in_dim(buffer, start, rows)
            return jax.lax.dynamic_update_slice_in_dim(buffer, jnp.sin(rows_read), start, 0), None

        return jax.lax.scan(turn, jnp.exp(buffer), jnp.arange(turns))[0]

    return program


@pytest.mark.skipif(
    jax.default_backend() != "cpu" or xla.cores() == 1, reason="inspects a CPU's threads"
)
@pytest.mark.parametrize(
    ("rows", "turns", "is_split"), [(8, 10_000, False), (8, 2, True), (2048, 10_000, True)]
)
def test_kernels_are_split_only_where_large_arrays_are_much_of_the_work(rows, turns, is_split):
    compiled = xla.compile_for(steps_of(rows, turns), jnp.zeros((4096, 64)))
    assert ('"outer_dimension_partitions":["' in compiled.as_text()) == is_split
