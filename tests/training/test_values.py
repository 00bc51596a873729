"""Whole runs on an env whose values are known."""

import pytest

import jaxrl
from tests import probes
from tests.support import NORMALIZE_ALL, train

LONG = {"steps": 40_000, "num_envs": 16, "gamma": 0.9, "lr": 0.02, "lr_schedule": "linear"}


@pytest.mark.slow
def test_a_time_limit_is_no_end_of_the_rewards(backend):
    run = train(probes.ID, backend=backend, **LONG)
    assert run.policy.value([1, 0]) == pytest.approx(1 / (1 - 0.9), rel=0.02)


@pytest.mark.slow
def test_a_terminal_is_and_saved_values_are_in_the_envs_units(backend):
    env_kwargs = {"terminal_at": 5, "max_steps_in_episode": 99, "clock": 300.0, "reward": 50.0}
    policy = jaxrl.load(
        train(probes.ID, backend=backend, env_kwargs=env_kwargs, **LONG, **NORMALIZE_ALL)
    )
    assert policy.value([1, 0]) == pytest.approx(50 * 4.0951, rel=0.02)
    assert policy.value([1, 1200]) == pytest.approx(50, rel=0.05)


@pytest.mark.parametrize("backend", ["gymnax", "envpool"])
@pytest.mark.exhaustive
def test_the_preset_solves_cartpole(backend):
    run = jaxrl.train("ppo", "CartPole-v1", backend=backend, quiet=True)
    assert run.summary["members"][0]["mean_return"] >= 475
    assert jaxrl.evaluate(run.path, episodes=20).mean >= 475


@pytest.mark.slow
def test_a_loaded_policy_scores_on_raw_observations_as_it_did_in_training():
    run = jaxrl.train("ppo", "Acrobot-v1", steps=60_000, normalize_obs=True, quiet=True)
    trained = run.summary["members"][0]["mean_return"]
    assert trained > -150
    loaded = jaxrl.evaluate(run.path, episodes=64, stochastic=True)
    assert loaded.mean == pytest.approx(trained, rel=0.15)
