import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxrl import UsageError
from jaxrl.algorithms.common.batches import Minibatches
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.ppo import KLAdaptiveOptimizer
from jaxrl.config import schedules
from tests.support import (
    CONTINUOUS,
    DISCRETE,
    IMAGES,
    NORMALIZE_ALL,
    learn,
    make_algorithm,
    random_rollout,
    start,
)


def test_the_first_ratio_of_every_update_is_one_although_actions_leave_their_bounds():
    algorithm = make_algorithm(CONTINUOUS, epochs=1, minibatches=1, lr=0.01, **NORMALIZE_ALL)
    state = start(algorithm)
    for seed in range(3):
        rollout = random_rollout(algorithm, state, seed)
        assert abs(rollout.action).max() > 0.5
        state, metrics = learn(algorithm, state, rollout)
        assert metrics["approx_kl"] < 1e-10
        assert metrics["clip_fraction"] == 0


@pytest.mark.slow
def test_statistics_count_valid_steps_only():
    for spec, scale in ((DISCRETE, 1), (IMAGES, 255)):
        algorithm = make_algorithm(spec, epochs=2, **NORMALIZE_ALL)
        rollout = random_rollout(algorithm, start(algorithm))
        valid = np.array(~rollout.steps.last[:-1])
        statistics = learn(algorithm, start(algorithm), rollout)[0].params.statistics
        assert [moments.count for moments in statistics[:3]] == [valid.sum()] * 3
        seen = np.array(rollout.steps.obs)[:-1][valid] / scale
        np.testing.assert_allclose(statistics.obs.mean, seen.mean(0), atol=1e-5)
        np.testing.assert_allclose(statistics.obs.var, seen.var(0), atol=1e-5)


@pytest.mark.slow
def test_the_update_ends_before_the_first_step_whose_kl_passes_the_target():
    values = {"lr": 0.1, "minibatches": 1, "lr_schedule": "adaptive", "adaptive_kl": 1e3}
    once, limited = (
        make_algorithm(DISCRETE, epochs=1, lr=0.1, minibatches=1),
        make_algorithm(DISCRETE, epochs=6, target_kl=1e-6, **values),
    )
    state = start(once)
    rollout = random_rollout(once, state)
    stopped, metrics = learn(limited, state, rollout)
    chex.assert_trees_all_close(stopped.params, learn(once, state, rollout)[0].params, atol=1e-6)
    assert metrics["minibatches"] == 2
    assert metrics["lr"] == pytest.approx(0.1 * 1.5**2)  # skipped epochs adapt nothing


def test_the_adaptive_rate_falls_when_steps_are_too_large():
    algorithm = make_algorithm(DISCRETE, epochs=3, lr=0.1, lr_schedule="adaptive", adaptive_kl=1e-9)
    _, metrics = learn(algorithm, start(algorithm), random_rollout(algorithm, start(algorithm)))
    assert metrics["lr"] == pytest.approx(0.1 / 1.5**3)


@pytest.mark.parametrize(
    ("scale", "kl", "expected"),
    [(3, 0.021, 2), (3, 0.01, 3), (3, 0.004, 4.5), (9, 0, 10), (0.011, 1, 0.01)],
)
def test_the_adaptive_scale_follows_the_kl_within_its_range(scale, kl, expected):
    optimizer = KLAdaptiveOptimizer(lr_schedule="adaptive", adaptive_kl=0.01)
    state = OptimizerState((), jnp.float32(scale), True)
    adapted = optimizer.adapt(state, {"approx_kl": kl, "minibatches": 1})
    assert adapted.lr_scale == pytest.approx(expected)


@pytest.mark.slow
def test_the_cpus_small_batches_give_the_update_of_whole_ones():
    values = {
        "rollout_length": 40,
        "minibatches": 1,
        "epochs": 1,
        "optimizer": "rmsprop",
        "lr": 0.1,
    }
    in_microbatches = make_algorithm(IMAGES, precision="float32", **values)
    whole = make_algorithm(IMAGES, platform="gpu", precision="float32", **values)
    assert in_microbatches.actor.network.batch_limit < 160
    state = start(whole)
    rollout = random_rollout(whole, state)
    expected = learn(whole, state, rollout)
    chex.assert_trees_all_close(
        learn(in_microbatches, state, rollout), expected, atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("adam", optax.adam(0.05, eps=1e-5)),
        ("adamw", optax.adamw(0.05, eps=1e-5, weight_decay=0.3)),
        ("rmsprop", optax.rmsprop(0.05, decay=0.99, eps=1e-5, initial_scale=1.0)),
    ],
)
def test_optimisers_match_optax_halfway_through_a_linear_schedule(name, reference):
    ours = Optimizer(optimizer=name, lr=0.1, lr_schedule="linear", weight_decay=0.3)
    ours = schedules.applied(ours, jnp.int32(5), 10.0, 64)
    reference = optax.chain(optax.clip_by_global_norm(0.5), reference)
    params = expected = {"a": jnp.array([1.0, -2]), "b": jnp.array([[3.0]])}
    state, reference_state = ours.init(params), reference.init(params)
    for _ in range(3):
        grads = jax.tree.map(jnp.sin, expected)
        params, state = ours.step(params, state, grads)
        updates, reference_state = reference.update(grads, reference_state, expected)
        expected = optax.apply_updates(expected, updates)
    chex.assert_trees_all_close(params, expected, atol=1e-6)


def test_muon_steps_as_far_along_a_kernels_weak_direction_as_along_its_strong_one():
    optimizer = Optimizer(optimizer="muon", lr=0.1, max_grad_norm=None)
    kernel = jnp.zeros((4, 2)).at[0, 0].set(10.0).at[3, 1].set(-1.0)
    grads = {"dense": kernel, "bias": jnp.array([5.0, -0.1])}
    weights = jax.tree.map(jnp.zeros_like, grads)
    stepped, _ = optimizer.step(weights, optimizer.init(weights), grads)
    # Both singular values become about 1, and a step is 0.2 * sqrt(4 inputs) * lr times that.
    np.testing.assert_allclose(stepped["dense"], -0.04 * jnp.sign(kernel), rtol=0.35)
    np.testing.assert_allclose(stepped["bias"][0], -stepped["bias"][1], rtol=1e-3)
    assert stepped["bias"][0] < 0


def test_a_step_is_the_same_on_many_weights_that_are_not_joined_into_one_vector():
    params = {"a": jnp.linspace(-1, 1, 100_000), "b": jnp.ones((2, 2))}
    optimizer, grads = Optimizer(lr=0.1), jax.tree.map(jnp.sin, params)
    joined, apart = (
        optimizer.step(params, optimizer.init(params, x), grads) for x in (False, True)
    )
    chex.assert_trees_all_close(joined[0], apart[0], atol=1e-6)
    assert len(jax.tree.leaves(apart[1])) > len(jax.tree.leaves(joined[1]))


def test_an_impossible_batch_offers_the_nearest_that_fit():
    with pytest.raises(UsageError, match=r"64 \* 100 = 6400 .* 7 minibatches.* 5 or 8\."):
        Minibatches(minibatches=7).count(64, 100)
    with pytest.raises(UsageError, match=r"minibatches of 9000.*minibatch_size to 6400\."):
        Minibatches(minibatch_size=9000).count(64, 100)
    assert Minibatches(minibatch_size=800).count(64, 100) == 8
