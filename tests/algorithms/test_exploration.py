"""Exploration by held noise and by noisy layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.convention import first_timestep
from jaxrl.networks.noisy import NoisyDense
from tests.support import DISCRETE, SQUASHED, lose_the_end, make_algorithm, sha, start, train

KEY = jax.random.key(0)


def actions(algorithm, first):
    """Returns what the explorer does on one observation, at steps that may start episodes."""
    params, explorer = algorithm.policy_params(start(algorithm)), algorithm.explorer
    step = first_timestep(jnp.ones(3), jnp.zeros(()))

    def act(carry, inputs):
        key, is_first = inputs
        action, carry, _ = explorer.act(params, key, carry, step._replace(first=is_first))
        return carry, action

    keys = jax.random.split(KEY, len(first))
    return np.asarray(jax.lax.scan(act, explorer.initial_carry(), (keys, first))[1])


def test_noise_is_held_for_k_steps_with_a_probability_proportional_to_one_over_k_squared():
    found = actions(make_algorithm(SQUASHED, "sac", noise_hold=3), np.zeros(20_000, bool))[:, 0]
    lengths = np.diff(np.flatnonzero(np.diff(found)))
    shares = np.bincount(lengths) / len(lengths)
    np.testing.assert_allclose(shares, np.array([0, 36, 9, 4]) / 49, atol=0.015)
    assert found.std() == pytest.approx(1, abs=0.05)


def test_each_episode_starts_with_new_noise():
    found = actions(make_algorithm(SQUASHED, "sac", noise_hold=100), np.ones(200, bool))
    assert len(np.unique(found[:, 0])) == 200


def test_a_held_random_action_is_as_likely_as_before_and_is_repeated():
    def random_actions(hold):
        algorithm = make_algorithm(DISCRETE, "dqn", epsilon=0.4, noise_hold=hold)
        found = actions(algorithm, np.zeros(40_000, bool))
        is_other = found != np.bincount(found).argmax()
        return is_other.mean(), (found[1:] == found[:-1])[is_other[:-1]].mean()

    assert random_actions(1) == pytest.approx((0.3, 0.1), abs=0.02)
    assert random_actions(3) == pytest.approx((0.3, 17 / 66 + 0.1 * 49 / 66), abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gymnax", "envpool"])
def test_held_noise_resumes_exactly_and_is_no_part_of_the_policy(backend):
    values = {"backend": backend} | ({"exact_resume": True} if backend == "envpool" else {})
    run = train("Pendulum-v1", "td3", noise_hold=100, checkpoint_every=128, **values)
    assert sha(run) != sha(train("Pendulum-v1", "td3", noise_hold=1, **values))
    lose_the_end(run)
    assert sha(jaxrl.resume(run, quiet=True)) == sha(run)
    assert jaxrl.load(run).act(np.ones(3)).shape == (1,)  # A recurrent policy would refuse.


def test_a_noisy_layer_has_factorised_noise_in_training_and_none_otherwise():
    layer, x = NoisyDense(2), jnp.array([[0.0, 0, 0, 0], [1, 0, 0, 0], [0, 2, 0, 0]])
    variables = layer.init(KEY, x)
    plain = layer.apply(variables, x)
    np.testing.assert_allclose(plain, x @ variables["params"]["kernel"], atol=1e-6)
    keys = jax.random.split(KEY, 20_000)
    noise = jax.vmap(lambda key: layer.apply(variables, x, rngs={"noise": key}))(keys) - plain
    # The noise starts at 0.5 / √4, and each factor has a mean square of E|u| = √(2/π).
    factor = np.sqrt(2 / np.pi)
    variances = factor * (1 + np.array([0, 1, 4]) * factor) / 16
    np.testing.assert_allclose(noise.var(0), np.tile(variances[:, None], 2), rtol=0.05)
    np.testing.assert_allclose(np.linalg.det(noise[:, :2]), 0, atol=1e-5)


def test_rainbow_explores_without_random_actions_and_evaluates_without_noise():
    values = {"noisy": True, "value_bins": 11, "epsilon": 0.0}
    algorithm = make_algorithm(DISCRETE, "rainbow", **values)
    assert len(np.unique(actions(algorithm, np.zeros(200, bool)))) == 4
    params, step = (
        algorithm.policy_params(start(algorithm)),
        first_timestep(jnp.ones(3), jnp.zeros(())),
    )
    greedy = jax.vmap(lambda key: algorithm.actor.act(params, key, (), step, greedy=True)[0])
    assert len(np.unique(greedy(jax.random.split(KEY, 200)))) == 1
