import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import chex
import envpool
import jax
import numpy as np
import pandas
import pytest

from jaxrl import UsageError, spaces
from jaxrl.config.fields import build
from jaxrl.core import keys
from jaxrl.envs import lookup
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.storage import migrations
from tests import probes
from tests.support import ROOT, python, train


def env_keys(num_envs):
    return jax.random.key_data(keys.per_env(jax.random.key(0), num_envs))[None]


@contextlib.contextmanager
def started(name, **values):
    env = lookup.make(lookup.find(name, "envpool"), build(EnvSettings, {"num_envs": 1, **values}))
    with contextlib.closing(env.start(env_keys(values.get("num_envs", 1)))) as pools:
        yield pools, pools.first[0]


def stream(env, first, actions):
    """Returns env 0's timesteps, without observations."""
    timesteps = [first]
    for action in actions:
        env.send(0, np.array([action], np.int32))
        timesteps.append(env.recv(0)._replace(obs=None))
    return jax.tree.map(lambda *x: np.stack(x)[:, 0], first._replace(obs=None), *timesteps[1:])


class ThreeLives:
    """Pays 7 in each life of two steps, and signals lives as envpool's Atari does."""

    def __init__(self, size):
        self.time = 0

    def reset(self):
        return np.zeros((1, 2)), {}

    def send(self, action):
        self.time += 1

    def recv(self):
        lost = np.array([self.time % 3 == 2])
        info = {"lives": None, "terminated": np.array([int(self.time % 9 == 8)])}
        return np.zeros((1, 2)), 7.0 * lost, lost, np.array([False]), info


def test_an_episode_of_three_lives_is_one_return_of_raw_rewards():
    env = probes.pools(ThreeLives, clip_rewards=True).start(env_keys(1))
    steps = stream(env, env.first[0], [0] * 18)
    assert steps.episode_return[steps.episode_last].tolist() == [21, 21]
    assert steps.length[steps.episode_last].tolist() == [6, 6]
    assert steps.reward[steps.terminated].tolist() == [1] * 6
    assert np.flatnonzero(steps.episode_first).tolist() == [0, 9, 18]


@pytest.mark.slow
def test_real_atari_returns_are_raw_and_cover_all_lives_under_clipping():
    actions = np.random.default_rng(0).integers(0, 6, 1200)
    with started("SpaceInvaders-v5", episodic_life=True, clip_rewards=True) as (env, first):
        steps = stream(env, first, actions)
    end = np.flatnonzero(steps.episode_last)[0]
    assert steps.terminated[: end + 1].sum() == 3
    assert steps.reward.max() == 1

    seeds = keys.integer_seeds(env_keys(1)[0])
    plain = envpool.make_gymnasium("SpaceInvaders-v5", seed=seeds, episodic_life=True)
    plain.reset()
    raw = sum(plain.step(np.array([action]))[4]["reward"][0] for action in actions[:end])
    assert steps.episode_return[end] == raw > steps.reward[: end + 1].sum() > 0
    assert steps.episode_first[end + 1]


def test_after_a_time_limit_the_next_episodes_return_starts_from_zero():
    values = {"episodic_life": True, "env_kwargs": {"max_episode_steps": 300}}
    with started("SpaceInvaders-v5", **values) as (env, first):
        steps = stream(env, first, np.random.default_rng(0).integers(0, 6, 320))
    (end,) = np.flatnonzero(steps.episode_last)
    assert steps.terminated[:end].any(), "the limit must count across a lost life"
    assert (steps.truncated[end], steps.length[end]) == (True, 300)
    assert steps.episode_return[end] > 0
    assert steps.episode_first[end + 1]
    assert (steps.episode_return[end + 1], steps.length[end + 1]) == (0, 0)


@pytest.mark.parametrize(("name", "sticky"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_atari_settings_reach_the_pool(name, sticky):
    with started(name, frame_stack=2) as (env, first):
        assert env._pools[0].config["repeat_action_probability"] == sticky
        assert (first.obs.shape, first.obs.dtype) == ((1, 2, 84, 84), np.uint8)


@pytest.mark.parametrize(
    ("name", "action", "error", "message"),
    [
        ("Pong-v5", [0, np.nan], ValueError, "must be finite"),
        ("Pong-v5", [0, 6], ValueError, "from 0 to 5"),
        ("Pong-v5", [-1, 0], ValueError, "from 0 to 5"),
        ("Pong-v5", [0], ValueError, r"shape \(1,\), not \(2,\)"),
        ("Hopper-v4", [[0, 0, np.inf], [0, 0, 0]], ValueError, "must be finite"),
        ("Hopper-v4", [[0.0, 0], [0, 0]], ValueError, r"not \(2, 3\)"),
    ],
)
def test_bad_actions_never_reach_the_pool(name, action, error, message):
    with started(name, num_envs=2) as (env, _), pytest.raises(error, match=message):
        env.send(0, np.array(action))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env_kwargs", "message"),
    [
        ("Pong-v5", {"noop_max": 0}, "noop_max = 0.*at least 1"),
        ("Pong-v5", {"img_width": -3}, "img_width = -3"),
        ("Pong-v5", {"stack_num": 0}, "Use the setting frame_stack"),
        ("Pong-v5", {"seed": 3}, "Use the setting seed"),
        ("Pong-v5", {"max_num_players": 2}, "no option 'max_num_players'"),
        ("Pong-v5", {"frameskip": 2}, "Did you mean frame_skip"),
        ("Pong-v5", {"frame_skip": "two"}, "of type int"),
        ("Pong-v5", {"repeat_action_probability": 2}, "from 0 to 1"),
        ("Pong-v5", {"mode": 99}, "cannot run Pong-v5 with env_kwargs = {'mode': 99}"),
        ("Hopper-v4", {"xml_file": "absent.xml"}, "cannot run Hopper-v4.*absent.xml"),
    ],
)
def test_options_that_would_crash_envpool_are_named(name, env_kwargs, message):
    with pytest.raises(UsageError, match=message):
        lookup.make(lookup.find(name), EnvSettings(env_kwargs=env_kwargs))


@pytest.mark.slow
def test_sound_options_pass_their_trial_and_shape_the_spaces():
    env_kwargs = {"img_height": 40.0, "gray_scale": False, "full_action_space": True}
    with started("Pong-v5", env_kwargs=env_kwargs) as (env, first):
        assert first.obs.shape[1:] == env.spec.observation.shape == (12, 40, 84)
        assert env.spec.action.n == 18


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        *("CheetahRun-v1", "MiniGrid-DoorKey-5x5-v0", "D1Basic-v1", "Highway-v0"),
        *("LunarLander-v3", "CoinrunEasy-v0", "FetchPush-v4", "Snake-v1"),
    ],
)
def test_the_other_families_train_by_id(name):
    try:
        run = train(name, steps=64, epochs=1)
    except UsageError as error:
        if name != "CoinrunEasy-v0" or "Qt 5" not in str(error):
            raise
        pytest.skip("Procgen in envpool 1.2.5 needs the system's Qt 5, as the error says")
    assert 'backend = "envpool"' in (run.path / "config.toml").read_text()
    assert run.summary["transitions"] > 16


def test_images_are_greyed_resized_and_stacked():
    with started("CarRacing-v3", greyscale=True, resize=(40, 48), frame_stack=2) as (env, first):
        env.send(0, np.float32([[0, 1, 0]]))
        second = env.recv(0)
    assert (first.obs.shape, first.obs.dtype) == ((1, 2, 40, 48), np.uint8)
    np.testing.assert_array_equal(second.obs[0, 0], first.obs[0, 1])
    assert (second.obs[0, 1] != first.obs[0, 1]).any()


@pytest.mark.slow
def test_doom_leaves_nothing_in_the_working_directory_and_finds_a_map_in_it():
    shutil.copy(envpool.make_spec("D1Basic-v1").config.wad_path, "map.wad")
    with started("D1Basic-v1", num_envs=2, env_kwargs={"wad_path": "map.wad"}) as (_, first):
        assert first.obs.any()
    assert os.listdir() == ["map.wad"]


@pytest.mark.parametrize(
    ("name", "limit", "action"),
    [("Pendulum-v1", 203, [0.0]), ("CliffWalking-v1", 3, 0), ("MiniGrid-Empty-5x5-v0", 103, 2)],
)
def test_time_limit_replaces_envpools_own(name, limit, action):
    with started(name, time_limit=limit) as (env, first):
        timesteps = []
        for _ in range(2 * limit + 1):
            env.send(0, np.array([action]))
            timesteps.append(env.recv(0))
    assert [t for t, timestep in enumerate(timesteps) if timestep.truncated[0]] == [
        limit - 1,
        2 * limit,
    ]
    assert not any(timestep.terminated[0] for timestep in timesteps)
    if name != "Pendulum-v1":  # which starts anywhere
        chex.assert_trees_all_equal(timesteps[limit].obs, first.obs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("Humanoid-v4", {}), ("HumanoidStandup-v4", {}), ("Ant-v4", {"use_contact_force": True})],
)
def test_contact_forces_are_observed_as_in_gymnasium(name, options):
    with started(name, env_kwargs=options) as (env, _):
        forces = []
        for _ in range(20):
            env.send(0, np.zeros((1, *env.spec.action.shape), np.float32))
            forces.append(env.recv(0).obs[0, -84:])
    assert np.abs(forces).max() >= 1


@pytest.mark.exhaustive
def test_doom_starts_while_openblas_has_threads():
    code = """
import numpy as np, scipy.linalg
from tests.envs.test_envpool import started
for _ in range(8):
    scipy.linalg.blas.dgemm(1, square := np.ones((400, 400)), square @ square)
    with started("D1Basic-v1", num_envs=2) as (_, first):
        print(len(first.reward))
"""
    printed = python("-c", code, env=os.environ | {"PYTHONPATH": str(ROOT)}, timeout=120)
    assert printed.split() == ["2"] * 8


@pytest.mark.slow
def test_no_game_of_doom_outlives_the_command(tmp_path):
    sizes = "--num-envs=1 --rollout-length=4 --minibatches=1 --steps=4 --encoder=mlp --hidden=4"
    marked = os.environ | {"STARTED_BY": str(tmp_path)}
    command = [sys.executable, "-m", "jaxrl", "train", "ppo", "Basic-v1", *sizes.split()]
    subprocess.run(command, env=marked, check=True, stdout=subprocess.DEVNULL)
    left = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):  # The process has ended, or is another user's.
            if f"STARTED_BY={tmp_path}".encode() in file.read_bytes():
                left.append(int(file.parent.name))
    for process in left:
        os.kill(process, signal.SIGKILL)
    assert left == []


def robot(name, **values):
    if name not in envpool.list_all_envs():
        pytest.skip(f"this envpool lacks {name}")
    return lookup.make(lookup.find(name, "envpool"), build(EnvSettings, values)).spec


@pytest.mark.parametrize(
    ("name", "sensed", "privileged"),
    [
        ("Go1JoystickFlatTerrain-v1", "state", "privileged_state"),
        ("Mjlab-Velocity-Flat-Unitree-Go1-v0", "actor", "critic"),
    ],
)
def test_only_the_critic_sees_a_robots_privileged_state(name, sensed, privileged):
    spec = robot(name)
    assert (spec.seen_by(sensed), spec.seen_by(privileged)) == ("both", "critic")
    assert robot(name, critic_keys=()).seen_by(privileged) == "both"
    without = robot(name, env_kwargs={"privileged_state": False})
    assert list(spaces.leaves(without.observation)) == [sensed]


@pytest.mark.parametrize(
    "loop", ["stepwise", pytest.param("compiled", marks=pytest.mark.exhaustive)]
)
def test_a_robots_reward_terms_are_logged_as_sums_that_make_up_the_return(loop):
    """This task's reward is the sum of its terms, each with the weight of Playground's config."""
    weights = {
        "gripper_box": 4,
        "box_target": 8,
        "no_floor_collision": 0.25,
        "robot_target_qpos": 0.3,
    }
    given = {"log_info": [f"reward_{x}" for x in weights], "time_limit": 5, "env_loop": loop}
    train("PandaPickCube-v1", num_envs=2, rollout_length=8, steps=48, out="run", **given)
    episodes = pandas.read_csv("run/monitor.csv", skiprows=1)
    terms = episodes.filter(like="reward_")
    assert len(episodes) == 8
    np.testing.assert_allclose(terms @ np.array([*weights.values()]), episodes["r"], rtol=1e-6)


def test_a_robot_without_a_privileged_state_has_none_to_leave_out():
    assert robot("PandaPickCube-v1").critic_keys == ()
    with pytest.raises(UsageError, match="has no privileged_state to leave out"):
        robot("PandaPickCube-v1", env_kwargs={"privileged_state": False})


def test_the_migration_knows_every_robot_that_has_a_privileged_state():
    robots = [env.id for env in lookup.search("playground", "envpool")]
    old = {x: migrations.settings(3, x, {"backend": "envpool"}) for x in robots}
    migrated = [x for x in robots if "critic_keys" in old[x]]
    assert migrated == [x for x in robots if robot(x).critic_keys]
    assert len(migrated) >= 32


def test_empty_critic_keys_of_an_earlier_config_leave_the_envs_own_in_force():
    stored = {"backend": "playground", "critic_keys": []}
    assert "critic_keys" not in migrations.settings(3, "Go1JoystickFlatTerrain", stored)
    assert migrations.settings(4, "Go1JoystickFlatTerrain", stored) == stored


def test_a_vector_of_rewards_is_refused_by_name(monkeypatch):
    name = "mo-mountaincar-timespeed-v0"
    if name not in envpool.list_all_envs():  # Only the latest releases of envpool have such envs.
        name = "MountainCar-v0"
        spec = envpool.make_spec(name)
        arrays = spec.state_array_spec | {"reward": SimpleNamespace(shape=[-1, 2])}
        monkeypatch.setattr(type(spec), "state_array_spec", arrays)
    with pytest.raises(UsageError, match="gives a vector of 2 rewards at each step"):
        train(name, backend="envpool")
