"""Playground's robots and the user's own: their files, their randomisers and what they keep."""

import functools
import json
import subprocess
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pandas
import pytest

import jaxrl
from jaxrl.algorithms.presets import EnvKind, preset
from jaxrl.cli import main
from jaxrl.envs import lookup
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.errors import UsageError
from tests.pages import follow
from tests.support import recorded_fps

pytestmark = pytest.mark.suites
FILE = Path(__file__).with_name("slider.py")
SLIDER = f"{FILE}:Slider"


@pytest.fixture
def slider():
    from tests.envs.jax_suites import slider

    return slider


def make(env, backend=None, **settings):
    return lookup.make(lookup.find(env, backend), EnvSettings(**settings))


@pytest.mark.shows("domain_randomization")
def test_each_episode_has_its_own_mass_and_keeps_the_preserved_info():
    env = make(SLIDER, domain_randomization=True)
    state, timestep = jax.jit(env.reset)(jax.random.split(jax.random.key(0), 4))
    step, seen = jax.jit(env.step), [timestep.obs]
    for _ in range(7):
        state, timestep = step(state, timestep, jnp.ones((4, 1)))
        seen.append(timestep.obs)
    speed, lifetime, mass = np.moveaxis(np.reshape(seen, (2, 4, 4, 3)), -1, 0)  # [episode, T, N]
    assert len(np.unique(mass)) == len(np.unique(mass[:, 0])) == 8
    assert 3 <= mass.min() < mass.max() <= 5
    np.testing.assert_allclose(speed, 0.1 * np.arange(4)[:, None] / mass, rtol=1e-5)
    np.testing.assert_array_equal(lifetime[:, 1:, 0], [[1, 2, 3], [4, 5, 6]])


def test_a_robot_trains_from_its_file_and_is_evaluated_with_its_nominal_model(capsys):
    sizes = "--num-envs 4 --rollout-length 4 --minibatches 1 --epochs 1 --hidden 8 --steps 32"
    randomizer = ["--domain-randomization", f"{FILE}:heavy"]
    main(["train", "ppo", SLIDER, *sizes.split(), *randomizer, "--out", "run"])
    assert tomllib.loads(Path("run/config.toml").read_text())["gamma"] == 0.97
    assert pandas.read_csv("run/metrics.csv")["info_mass"].dropna().between(30, 33).all()
    with pytest.raises(UsageError, match="trust"):
        jaxrl.evaluate("run", episodes=2)
    assert jaxrl.evaluate("run", episodes=2, trust=True).info["mass"] == [6, 6]
    written = onnx.load(jaxrl.export("run", "slider.onnx", quiet=True)).metadata_props
    facts = {x.key: json.loads(x.value) for x in written if x.key.startswith(("joint", "control"))}
    assert facts == {"joint_names": ["rail"], "control_period": 0.1}


def test_a_population_trains_on_warp_with_a_mass_for_each_episode():
    sizes = {"num_envs": 4, "rollout_length": 8, "minibatches": 1, "epochs": 1, "hidden": 8}
    returns = []
    for impl in ("jax", "warp"):
        options = {"env_kwargs": {"impl": impl}, "domain_randomization": True, "seeds": "0:2"}
        run = jaxrl.train("ppo", SLIDER, steps=64, quiet=True, **options, **sizes)
        returns.append([member["mean_return"] for member in run.summary["members"]])
    np.testing.assert_allclose(*returns, rtol=1e-3)


@pytest.mark.exhaustive(minutes=5)
def test_a_policy_trained_with_randomisation_is_better_on_a_model_that_neither_saw():
    puck = f"{FILE.with_name('puck.py')}:Puck"
    sizes = {"num_envs": 64, "hidden": (32, 32), "steps": 200_000, "seeds": "51:59", "quiet": True}
    unseen = {"env_kwargs": {"mass": 4.0, "friction": 0.1}, "episodes": 100, "trust": True}
    returns = []
    for is_randomized in (False, True):
        run = jaxrl.train("ppo", puck, domain_randomization=is_randomized, **sizes)
        returns.append([jaxrl.evaluate(run.path, member=n, **unseen).mean for n in range(8)])
    assert max(returns[0]) < min(returns[1])


def test_each_robot_has_the_sizes_and_rates_of_playgrounds_own_config():
    from mujoco_playground import locomotion, manipulation
    from mujoco_playground.config import locomotion_params, manipulation_params

    theirs = {name: locomotion_params.brax_ppo_config(name) for name in locomotion.ALL_ENVS}
    theirs |= {name: manipulation_params.brax_ppo_config(name) for name in manipulation.ALL_ENVS}
    assert len(theirs) == 29
    for name, config in theirs.items():
        ours = preset("ppo", EnvKind("jax_robots", name))
        for side, role in (("actor", "policy"), ("critic", "value")):
            widths = (*ours["hidden"], *ours.get(f"{side}_hidden", ()))
            assert widths == config.network_factory[f"{role}_hidden_layer_sizes"], name
        steps_per_update = config.unroll_length * config.batch_size * config.num_minibatches
        expected = {
            "steps": config.num_timesteps,
            "num_envs": config.num_envs,
            "rollout_length": steps_per_update / config.num_envs,
            "minibatches": config.num_minibatches,
            "epochs": config.num_updates_per_batch,
            "lr": config.learning_rate,
            "gamma": config.discounting,
            "entropy_coef": config.entropy_cost,
            "clip": config.get("clipping_epsilon", 0.3),  # This is the default of Brax's PPO.
        }
        assert {key: ours[key] for key in expected} == expected, name


@pytest.mark.exhaustive
def test_a_robot_whose_file_imports_mujoco_is_drawn_without_a_display():
    assert recorded_fps(SLIDER, "playground", "--trust") == 10


def test_a_class_an_object_a_factory_and_a_registered_id_are_all_robots(slider, monkeypatch):
    from mujoco_playground import locomotion

    monkeypatch.setitem(locomotion._envs, "MySlider", slider.Slider)
    monkeypatch.setitem(locomotion._cfgs, "MySlider", slider.default_config)
    built = slider.Slider(slider.default_config(), {"impl": "jax"})
    sources = [
        slider.Slider,
        functools.partial(slider.Slider),
        built,
        f"{FILE}:MySlider",
        "MySlider",
    ]
    found = [*map(lookup.find, sources), lookup.find(lambda: built, "playground")]
    assert {(env.backend, env.family) for env in found} == {("playground", "jax_robots")}
    assert make(built)._env.time_limit == 3
    assert make(f"{FILE}:MySlider", env_kwargs={"episode_length": 9})._env.time_limit == 9


def without_in_axes(model, keys):
    return model


def unmarked(model, keys):
    masses = jnp.ones((len(keys), 2))
    return model.replace(body_mass=masses), jax.tree.map(lambda _: None, model)


def one_number(model, keys):
    in_axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
    return model.replace(body_mass=jnp.ones(len(keys))), in_axes


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (SLIDER, {"domain_randomization": without_in_axes}, r"must return \(model, in_axes\)"),
        (
            SLIDER,
            {"domain_randomization": unmarked},
            r"body_mass the shape \(7, 2\) and in_axes None",
        ),
        (SLIDER, {"domain_randomization": one_number}, r"shape \(7,\) .* the shape \(7, 2\)"),
        (SLIDER, {"env_kwargs": {"xml": "<mujoco><worldbody>"}}, "XML parse error"),
        (
            SLIDER,
            {"env_kwargs": {"xml": "<mujoco><asset><mesh file='leg.stl'/></asset></mujoco>"}},
            "leg.stl",
        ),
        (SLIDER, {"env_kwargs": {"episode_lenght": 4}}, "Did you mean episode_length"),
        ("CartpoleBalance", {"domain_randomization": True}, "has no randomiser"),
        ("CartPole-v1", {"domain_randomization": True}, "needs an env of the back end playground"),
    ],
)
def test_a_mistake_is_named_before_the_run_starts(env, settings, message):
    with pytest.raises(UsageError, match=message):
        jaxrl.train("ppo", env, out="run", **settings)
    assert not Path("run").exists()


def test_robots_find_their_files_without_a_download_and_describe_their_motors(monkeypatch):
    from mujoco_playground import registry

    from jaxrl.envs.jax_suites import controls, menagerie

    monkeypatch.setattr(subprocess, "Popen", None)
    with menagerie.from_envpool():
        robots = [registry.load(x, None, {"impl": "jax"}) for x in ("Go1Getup", "Op3Joystick")]
    assert [robot.action_size for robot in robots] == [12, 20]
    go1 = controls.describe(robots[0], action_repeat=2)
    assert go1["joint_names"][:3] == ["FR_hip_joint", "FR_thigh_joint", "FR_calf_joint"]
    assert (go1["control_period"], go1["action_scale"]) == (0.04, 0.5)
    assert (set(go1["joint_stiffness"]), set(go1["joint_damping"])) == ({35}, {0.5})
    np.testing.assert_allclose(go1["default_joint_pos"][:3], [0.1, 0.9, -1.8], rtol=1e-6)


@pytest.mark.exhaustive(minutes=2)
@pytest.mark.parametrize("env", ["Go1JoystickFlatTerrain", "LeapCubeReorient"])
def test_a_robot_trains_with_playgrounds_randomiser(env):
    sizes = {"num_envs": 2, "rollout_length": 4, "minibatches": 1, "epochs": 1, "hidden": 8}
    run = jaxrl.train(
        "ppo", env, domain_randomization=True, time_limit=3, steps=16, quiet=True, **sizes
    )
    assert np.isfinite(run.summary["members"][0]["mean_return"])


@pytest.mark.exhaustive(minutes=1)
def test_the_pages_examples_run():
    assert follow("docs/robots.md")["data"].time == pytest.approx(2.5)
