import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.ops import minibatches


@pytest.mark.parametrize(
    ("length", "num_envs", "count"), [(8, 4, 4), (100, 64, 8), (1, 6, 3), (5, 3, 15), (7, 1, 1)]
)
def test_an_epoch_deals_every_row_once_and_never_the_last_observation(length, num_envs, count):
    numbered = jnp.arange((length + 1) * num_envs).reshape(length + 1, num_envs)
    order = minibatches.shuffle(jax.random.key(0), length, num_envs, count)
    dealt = np.stack([minibatches.take(numbered, rows) for rows in order])
    assert dealt.shape == (count, length * num_envs // count)
    assert sorted(dealt.ravel()) == list(range(length * num_envs))


def test_each_env_is_shuffled_on_its_own_and_gives_an_equal_share():
    order = np.array(minibatches.shuffle(jax.random.key(0), 32, 4, 2))
    assert order.shape == (2, 4, 16)
    assert len({tuple(sorted(rows)) for rows in order[0]}) == 4


@pytest.mark.parametrize("most", [None, 4, 5, 12, 100])
def test_pieces_add_up_to_the_whole(most):
    total = minibatches.sum_in_pieces(lambda x: {"sum": (x**2).sum()}, jnp.arange(12.0), most)
    assert total == {"sum": 506}
