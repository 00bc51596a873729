"""What is read from Python envs besides observations and rewards, and resets without a seed."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from tests import toys
from tests.envs.stepping import running, timesteps_of


class WithInfo(toys.Walk):
    def step(self, action):
        info = {"a": {"b": self.time + 1}, "c.d": True, "one": np.array(2.5), "many": np.ones(2)}
        return *super().step(action)[:4], info | {"text": "3"}


@pytest.mark.parametrize("make", [lambda: WithInfo, lambda: SyncVectorEnv([WithInfo])])
def test_nested_info_is_read_at_every_step_and_what_is_no_number_is_nan(make):
    steps = timesteps_of(make(), [0] * 6, log_info="a.b c.d one many text a.x typo")
    np.testing.assert_array_equal(steps.info[6, 0], [6, 1, 2.5, *[np.nan] * 4])
    assert steps.info[3, 0, 0] == 3


def test_the_episode_of_a_failed_worker_has_no_info():
    options = {"who": 0, "at": 2, "times": 1}
    steps = timesteps_of(toys.Faulty, [0] * 2, workers=1, env_kwargs=options, log_info="x")
    assert steps.episode_last[2, 0]
    assert np.isnan(steps.info[2, 0, 0])


class AllAtOnce(gymnasium.vector.VectorWrapper):
    def action_masks(self):
        return np.stack([env.mask for env in self.env.envs])


@pytest.mark.parametrize("kind", ["sync", "async", "wrapped", "its own"])
def test_the_masks_of_a_vector_env_are_obeyed(kind):
    makers = [lambda: toys.Masked("info" if kind == "its own" else "method")] * 2
    vector = AsyncVectorEnv(makers, context="spawn") if kind == "async" else SyncVectorEnv(makers)
    wrap = {"wrapped": gymnasium.wrappers.vector.RecordEpisodeStatistics, "its own": AllAtOnce}
    with running(wrap.get(kind, lambda x: x)(vector), 2) as (started, _, env_resources):
        timestep = started.first[0]
        for _ in range(9):
            assert timestep.obs["action_mask"].sum(-1).tolist() == [2, 2]
            started.send(0, timestep.obs["action_mask"].argmax(-1))
            timestep = started.recv(0)
        assert env_resources.failure is None
    vector.close()


class Seedless(toys.Walk):
    def reset(self):
        return super().reset()


class Bare(toys.Walk):
    def reset(self):
        return super().reset()[0]

    def step(self, action):
        obs, reward, _, cut, _ = super().step(action)
        return obs, reward, cut, {"TimeLimit.truncated": cut}


class SeedlessWrapper(gymnasium.Wrapper):
    def reset(self):
        return self.env.reset()


@pytest.mark.parametrize(
    ("source", "given"),
    [
        (Seedless, {}),
        (Bare, {}),
        ("Seedless-v0", {}),
        (lambda: TimeLimit(Seedless(), 9), {}),
        (lambda: SyncVectorEnv([Seedless]), {}),
        (toys.Walk, {"wrapper": SeedlessWrapper}),
    ],
)
def test_a_reset_that_takes_no_seed_is_seeded_all_the_same(source, given, monkeypatch):
    spec = EnvSpec("Seedless-v0", Seedless, max_episode_steps=9)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    steps = timesteps_of(source, [0] * 8, **given)
    usual = timesteps_of(toys.Walk, [0] * 8)
    np.testing.assert_array_equal(steps.obs, usual.obs)
    np.testing.assert_array_equal(steps.truncated, usual.truncated)
