import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import minibatches


@pytest.mark.parametrize(
    ("length", "num_envs", "count", "most"),
    [
        (8, 4, 4, None),
        (100, 64, 8, None),
        (1, 6, 3, None),
        (5, 3, 15, 2),
        (7, 1, 1, 9),
        (4, 6, 2, 4),
    ],
)
def test_an_epoch_deals_every_row_once_and_never_the_last_observation(
    length, num_envs, count, most
):
    numbered = jnp.arange((length + 1) * num_envs).reshape(length + 1, num_envs)
    blocks = minibatches.count_blocks(length, num_envs, count, most)
    assert blocks <= (most or num_envs)
    (order,) = minibatches.shuffle(jax.random.key(0), 1, blocks, length * num_envs // blocks)
    dealt = [minibatches.take(numbered, rows) for rows in jnp.split(order, count, axis=1)]
    assert sorted(np.ravel(dealt)) == list(range(length * num_envs))


@pytest.mark.parametrize("rows", [2, 7, 32, 100])
def test_a_row_is_as_likely_at_any_place_and_neighbours_part_as_by_chance(rows):
    orders = np.array(minibatches.shuffle(jax.random.key(0), 50, 400, rows)).reshape(-1, rows)

    def assert_uniform(samples, values):
        counts = np.bincount(samples, minlength=values)
        chi_squared = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        assert chi_squared <= values - 1 + 5 * np.sqrt(2 * (values - 1))

    for place in (0, rows // 2, rows - 1):
        assert_uniform(orders[:, place], rows)
    assert_uniform((orders[:, 1] - orders[:, 0]) % rows - 1, rows - 1)


@pytest.mark.parametrize("most", [None, 1, 4, 5, 10, 12, 100])
def test_pieces_add_up_to_the_whole(most):
    rows = jnp.arange(12.0).reshape(2, 6)
    assert minibatches.sum_in_microbatches(lambda x: {"sum": (x**2).sum()}, rows, most) == {
        "sum": 506
    }
