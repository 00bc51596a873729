import jax
import jax.numpy as jnp
import pytest

from jaxrl.algorithms.common.updates import repeat
from jaxrl.runtime import xla


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_exactly_the_steps_that_are_due_are_taken_in_order(platform):
    def step(number, taken):
        return taken.at[taken.argmin()].set(number), {"number": number.astype("float32")}

    with xla.building_for(platform):
        repeated = jax.jit(lambda count: repeat(count, 4, step, jnp.full(12, -1)))
        for count in (0, 3, 4, 11):
            taken, metrics = repeated(jnp.int32(count))
            assert taken.tolist() == [*range(count), *[-1] * (12 - count)]
            assert tuple(metrics["number"]) == (sum(range(count)), count)
