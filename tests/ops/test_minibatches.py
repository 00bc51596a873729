import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import minibatches


@pytest.mark.parametrize(
    ("length", "num_envs", "count", "limit"),
    [
        (8, 4, 4, None),
        (100, 64, 8, None),
        (1, 6, 3, None),
        (5, 3, 15, 2),
        (7, 1, 1, 9),
        (4, 6, 2, 4),
    ],
)
def test_an_epoch_takes_every_sample_once_and_never_the_last_observation(
    length, num_envs, count, limit
):
    numbered = jnp.arange((length + 1) * num_envs).reshape(length + 1, num_envs)
    blocks = minibatches.count_blocks(length, num_envs, count, limit)
    assert blocks <= (limit or num_envs)
    (order,) = minibatches.shuffle(jax.random.key(0), 1, blocks, length * num_envs // blocks)
    taken = [minibatches.take(numbered, indices) for indices in jnp.split(order, count, axis=1)]
    assert sorted(np.ravel(taken)) == list(range(length * num_envs))


@pytest.mark.parametrize("size", [2, 7, 32, 100])
def test_a_shuffle_is_uniform_in_each_position_and_in_the_gaps_between_neighbours(size):
    orders = np.array(minibatches.shuffle(jax.random.key(0), 50, 400, size)).reshape(-1, size)

    def assert_uniform(samples, values):
        counts = np.bincount(samples, minlength=values)
        chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert chi_squared <= values - 1 + 5 * np.sqrt(2 * (values - 1))

    for place in (0, size // 2, size - 1):
        assert_uniform(orders[:, place], size)
    assert_uniform((orders[:, 1] - orders[:, 0]) % size - 1, size - 1)


@pytest.mark.parametrize("limit", [None, 1, 4, 5, 10, 12, 100])
def test_microbatches_add_up_to_the_whole(limit):
    indices = jnp.arange(12.0).reshape(2, 6)
    assert minibatches.sum_in_microbatches(lambda x: {"sum": (x**2).sum()}, indices, limit) == {
        "sum": 506
    }
