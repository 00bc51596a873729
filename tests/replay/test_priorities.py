import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.core.timestep import Rollout
from jaxrl.replay import sum_tree
from jaxrl.replay.circular import CircularBuffer, Indices
from jaxrl.replay.priorities import Priorities
from jaxrl.runtime import xla
from tests.support import DISCRETE, random_steps


@pytest.mark.parametrize(
    ("size", "platform"), [(5, "cpu"), (16, "cpu"), (300, "cpu"), (20_000, "cpu"), (20_000, "gpu")]
)
def test_the_tree_holds_numpys_sums_and_draws_in_proportion(size, platform):
    rng, tree, weights = np.random.default_rng(0), sum_tree.init(size), np.zeros(size)
    for _ in range(6):
        slots, new = rng.integers(size, size=40), rng.integers(4, size=40).astype(np.float32)
        with xla.building_for(platform):
            tree, weights[slots] = jax.jit(sum_tree.put)(tree, slots, new), 0
        np.maximum.at(weights, slots, new)
    np.testing.assert_array_equal(sum_tree.get(tree, np.arange(size)), weights)
    assert {float(level.sum()) for level in tree} == {weights.sum()}
    drawn = jax.jit(sum_tree.sample, static_argnums=2)(tree, jax.random.key(0), 200_000)
    counts, expected = np.bincount(drawn, minlength=size), weights / weights.sum() * 200_000
    assert (abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.exhaustive
def test_after_a_million_updates_no_empty_slot_is_drawn_and_the_weights_are_right():
    buffer, priorities = (
        CircularBuffer(DISCRETE, 1, 5000, 1),
        Priorities(prioritized=True, priority_alpha=1.0, priority_beta=1.0),
    )
    steps = random_steps(np.random.default_rng(0), 4, 1, ends=0)
    stored = buffer.add(buffer.init(), Rollout(steps, np.zeros((4, 1), np.int32), (), ()))
    priority_state = priorities.add(buffer, stored, priorities.init(buffer), 4)
    indices = Indices(jnp.arange(50) % 5, jnp.zeros(50, int))  # the fifth holds no transition

    def update(priority_state, errors):
        return priorities.update(buffer, priority_state, indices, errors), None

    errors = 10 ** np.random.default_rng(0).uniform(-6, 8, (25_000, 50))
    priority_state = jax.lax.scan(
        update, priority_state, jnp.r_[errors, np.array([[1, -2, 3, 4, 5] * 10])]
    )[0]
    drawn, weights = jax.jit(lambda key: priorities.sample(buffer, priority_state, key, 100_000))(
        jax.random.key(0)
    )
    np.testing.assert_allclose(np.bincount(drawn.time) / 100_000, [0.1, 0.2, 0.3, 0.4], atol=0.005)
    np.testing.assert_allclose(weights, 1 / (drawn.time + 1), rtol=1e-5)
