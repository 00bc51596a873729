"""The categorical value head, against values that are worked out by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ReplayBatch
from jaxrl.algorithms.common import twin_critics
from jaxrl.algorithms.common.largest_return import LargestReturn
from jaxrl.networks import Outputs
from jaxrl.ops import value_bins
from jaxrl.ops.returns import Transitions
from jaxrl.spaces import Box, Dict, Discrete, MultiBinary
from jaxrl.spaces.env_spec import EnvSpec
from tests import probes
from tests.support import (
    TWIN_CRITICS,
    env_for,
    exhaustive_but,
    experiment_for,
    known_to,
    lose_the_end,
    make_algorithm,
    sha,
    start,
    train,
)
from tests.units import Coins

KEY = jax.random.key(0)


def bins(*shares):
    """Returns the probabilities of 11 bins, which stand for -5 to 5, from a dict for each row."""
    return np.float32([[row.get(value, 0) for value in range(-5, 6)] for row in shares])


def logits(*shares):
    return jnp.log(bins(*shares) + 1e-30)


def test_a_backup_shares_each_moved_bin_between_its_neighbours_and_clips_at_the_ends():
    following = logits({-2: 0.5, 4: 0.5}, {3: 1}, {0: 0.25, 5: 0.75}, {-5: 1})
    found = value_bins.backup(following, jnp.array([0.25, -1.5, 2, -9]), jnp.array([0.5, 0, 1, 1]))
    expected = bins(
        {-1: 0.375, 0: 0.125, 2: 0.375, 3: 0.125}, {-2: 0.5, -1: 0.5}, {2: 0.25, 5: 0.75}, {-5: 1}
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_backup_narrows_only_a_wide_distribution_and_keeps_its_mean():
    following = logits({-3: 0.5, 5: 0.5}, {0: 0.5, 2: 0.5})
    found = value_bins.backup(following, jnp.zeros(2), jnp.ones(2), widest=2.0)
    np.testing.assert_allclose(found, bins({-1: 0.5, 3: 0.5}, {0: 0.5, 2: 0.5}), atol=1e-6)


@pytest.mark.parametrize("count", [21, 101])
def test_the_logits_that_fit_a_number_best_have_it_as_their_mean(count):
    targets = jnp.array([-3.9, -0.013, 0.0, 1.234, 4.0])
    gradient = jax.grad(lambda x: value_bins.regression_loss(x, targets).sum())
    best = 1 / count - gradient(jnp.zeros((5, count)))  # The gradient is softmax(x) - target.
    np.testing.assert_allclose(best @ value_bins.centers(count), targets, atol=1e-3)
    deviation = np.sqrt(best[2] @ value_bins.centers(count) ** 2)
    assert deviation == pytest.approx(0.75 * 10 / (count - 1), rel=0.01)


def test_twin_critics_learn_the_lower_critics_distribution_with_the_bonus():
    batch = ReplayBatch(None, None, jnp.ones(2), jnp.full(2, 0.5), None, jnp.full(2, 0.5), None)
    both = jnp.stack([logits({-4: 0.5, 4: 0.5}, {4: 1}), logits({2: 1}, {-2: 1})])
    q = value_bins.mean(both)
    following = Outputs(None, q.min(0), q, value_logits=both)

    def loss(x):
        outputs = Outputs(None, None, value_bins.mean(x), value_logits=x)
        return twin_critics.compare(outputs, following, batch, jnp.array([2.0, 0.0])).loss(batch)

    targets = 1 / 11 - 2 * jax.grad(loss)(jnp.zeros((2, 2, 11)))
    # The first row's -4 and 4 are narrowed to -1.25 and 1.25, and then move to 1.375 and 2.625.
    expected = bins({1: 0.3125, 2: 0.375, 3: 0.3125}, {0: 1})
    np.testing.assert_allclose(targets, [expected] * 2, atol=1e-6)


def with_head(params, name, rows):
    """Makes a head give these logits for any observation."""
    kernel = jnp.zeros_like(params.weights[name]["kernel"])
    return params.with_weights({name: {"kernel": kernel, "bias": jnp.ravel(rows)}})


def test_dqn_learns_the_targets_distribution_of_the_action_that_the_network_prefers():
    algorithm = make_algorithm(EnvSpec(Box((1,)), Discrete(2)), "dqn", value_bins=11)
    first = start(algorithm).params
    params = with_head(first, "policy_values", logits({0: 0.8, 3: 0.2}, {1: 1}))
    target = with_head(first, "policy_values", logits({5: 1}, {-2: 0.5, 4: 0.5}))
    obs, one = jnp.zeros((1, 1)), jnp.ones(1)
    batch = ReplayBatch(obs, jnp.zeros(1, int), one, one / 2, obs, one, None)
    loss, metrics = algorithm.loss(params, target, batch, KEY)
    assert loss[0] == pytest.approx(-0.5 * np.log(0.8) - 0.5 * np.log(0.2), abs=1e-4)
    assert metrics["td_error"][0] == pytest.approx(1.5 - 0.6, abs=1e-5)


def test_a_dueling_head_centres_the_logits_of_the_allowed_actions():
    space = Dict.of({"action_mask": MultiBinary((3,)), "x": Box((1,))})
    spec = EnvSpec(space, Discrete(3), mask="inside")
    algorithm = make_algorithm(spec, "dqn", value_bins=11, dueling=True)
    advantages, value = jax.random.normal(KEY, (3, 11)), jnp.arange(11.0) / 10
    params = with_head(start(algorithm).params, "policy_values", advantages)
    obs = {"action_mask": jnp.array([[1, 0, 1]], "int8"), "x": jnp.zeros((1, 1))}
    outputs = algorithm.apply(with_head(params, "value", value), obs)
    expected = value + (advantages[0] - advantages[2]) / 2
    np.testing.assert_allclose(outputs.value_logits[0, 0], expected, atol=1e-5)
    assert outputs.q[0, 1] < -1e8


def test_the_largest_return_goes_on_past_a_time_limit_and_ends_at_a_termination():
    """The first env has a time limit after two steps, and the second terminates there."""
    valid = jnp.array([[True] * 2, [True] * 2, [False] * 2, [True] * 2])
    discount = jnp.full((4, 2), 0.5).at[1, 1].set(0)
    batch = Transitions(-8.0 * valid, valid, discount, valid.at[1].set(False))
    largest, running = LargestReturn.none().add(batch, jnp.zeros(2), jnp.array(False))
    assert (largest.size, largest.reward_scale) == (14, 3.5)
    np.testing.assert_array_equal(running, [-7, -4])
    smaller = batch._replace(reward=batch.reward / 2)
    assert largest.add(smaller, running, jnp.array(False))[0].size == 14
    assert largest.add(smaller, running, jnp.array(True))[0].size == 7
    assert LargestReturn.none().reward_scale == 1


@pytest.mark.parametrize(
    ("later", "sizes"),
    [(300.0, [1000] * 3), (1.0, [4000 / 16, 4000 / 81, 4000 / 256]), (0.0, [1000] * 3)],
)
def test_the_scale_shrinks_only_once_the_rewards_are_far_smaller(later, sizes):
    largest, found = LargestReturn.none(), []
    for reward in [1000.0, later, later, later]:
        ones = jnp.ones((1, 1))
        batch = Transitions(reward * ones, ones > 0, 0 * ones, ones < 0)
        largest, _ = largest.add(batch, jnp.zeros(1), jnp.array(False))
        found.append(largest.size)
    np.testing.assert_allclose(found[1:], sizes, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algo", exhaustive_but("ppo", ["ppo", "pqn", "dqn", "td3"]))
@pytest.mark.parametrize("reward", [1.0, pytest.param(-1e4, marks=pytest.mark.exhaustive)])
def test_a_value_far_beyond_any_episodes_return_is_learnt_in_the_envs_units(
    algo, reward, monkeypatch
):
    """Each step has the same reward, and a time limit of 5 steps cuts a value of 10 rewards."""
    probes.install(monkeypatch)
    options = {"reward": reward, "continuous": algo in TWIN_CRITICS, "max_steps_in_episode": 5}
    values = {"steps": 24_000, "gamma": 0.9, "lr": 0.01, "lr_schedule": "linear", "tau": 0.2}
    values = known_to(algo, values | {"target_period": 200, "train_freq": 4})
    run = train(probes.ID, algo, env_kwargs=options, value_bins=51, **values)
    assert run.policy.value([1, 0]) == pytest.approx(10 * reward, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("algo", exhaustive_but("ppo", ["ppo", "pqn", "sac"]))
def test_a_population_resumes_exactly_exports_and_passes_its_head_on(algo):
    run = train(env_for(algo), algo, value_bins=21, seeds="0:2", steps=512, checkpoint_every=256)
    before = [sha(run, member) for member in range(2)]
    lose_the_end(run)
    resumed = jaxrl.resume(run, quiet=True)
    assert [sha(resumed, member) for member in range(2)] == before
    assert jaxrl.export(run, "policy.onnx").exists()
    child = train(env_for(algo), algo, init_from=run.path, lr=1e-12)
    chex.assert_trees_all_close(child.policy.params.weights, run.policy.params.weights, atol=1e-6)


@pytest.mark.parametrize("algo", ["flashsac", "rainbow"])
@pytest.mark.parametrize("count", [None, 51])
def test_a_users_rewards_are_normalised_unless_the_bins_scale_them(algo, count):
    settings = experiment_for(Coins(algo == "flashsac"), algo, value_bins=count).config.settings
    assert bool(settings.get("normalize_reward")) == (count is None)
