"""First episodes end at different steps, and the ones that were cut are not results."""

import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import jaxrl
from jaxrl.envs import lookup
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.storage import migrations
from tests.support import train


class Clock(jaxrl.JaxEnv):
    observation_space = jaxrl.spaces.Box((1,))
    action_space = jaxrl.spaces.Discrete(2)
    time_limit = 5

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return state + 1, jaxrl.EnvStep(state + 1, reward=1.0)


def test_only_the_first_episode_is_cut_and_the_next_ones_are_whole():
    env = lookup.make(lookup.find(Clock), EnvSettings(stagger_episodes=True))

    def step(before, _):
        after = env.step(*before, jnp.zeros(64, int))
        return after, after[1]

    start = env.reset(jax.random.split(jax.random.key(0), 64))
    steps = jax.device_get(jax.lax.scan(step, start, length=18)[1])
    first_lengths = steps.truncated.argmax(0) + 1
    assert set(first_lengths) == {1, 2, 3, 4, 5}
    for n, length in enumerate(first_lengths):
        clock = [*range(1, length + 1), *[0, 1, 2, 3, 4, 5] * 3][:18]
        assert steps.obs[:, n, 0].tolist() == steps.episode_return[:, n].tolist() == clock
    np.testing.assert_array_equal(steps.episode_last, steps.obs[..., 0] == 5)
    np.testing.assert_array_equal(steps.first[1:], steps.truncated[:-1])
    assert not steps.terminated.any()


@pytest.mark.shows("stagger_episodes")
def test_a_run_logs_and_evaluates_only_whole_episodes():
    logs = {}
    for staggered in (False, True):
        train(
            Clock, stagger_episodes=staggered, num_envs=16, rollout_length=6, steps=192, out="run"
        )
        assert tomllib.loads(Path("run/config.toml").read_text())["stagger_episodes"] is staggered
        logs[staggered] = pandas.read_csv("run/metrics.csv")
        assert set(logs[staggered]["episode_return"].dropna()) == {5}
        Path("run").rename(f"run-{staggered}")
    assert logs[True]["episodes"].sum() < logs[False]["episodes"].sum() == 32
    assert set(jaxrl.evaluate("run-True", env=Clock, episodes=8).returns) == {5}


def test_a_run_says_that_an_env_without_a_time_limit_is_not_staggered():
    endless = type("Endless", (Clock,), {"time_limit": None})
    resources = EnvResources(0)
    lookup.make(lookup.find(endless), EnvSettings(stagger_episodes=True), resources)
    assert "not staggered" in resources.notices[0]


@pytest.mark.parametrize("backend", ["playground", "own_suite"])
def test_a_robots_run_from_before_the_setting_goes_on_without_it(backend):
    stored = migrations.settings(3, "Go1Getup", {"backend": backend})
    assert stored["stagger_episodes"] is False
