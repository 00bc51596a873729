"""What a release wrote must open in every later one. Never regenerate a sample: add one."""

import json
import shutil
import tomllib
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.config import tables
from jaxrl.data import dataset
from jaxrl.policy.policy import description_of
from jaxrl.spaces.env_spec import EnvSpec
from tests import toys, units
from tests.support import ROOT, experiment_for, rows, sha

SAMPLES = ROOT / "tests/storage/samples"


def assert_resumed_as_before(name, run):
    """Compares with the weights that the same resume gave before the code was rearranged.

    Swapped or lost optimiser moments would move the weights by about the learning rate.
    """
    weights = jax.tree.leaves(jaxrl.load(run, member=0).params.weights)
    expected = np.load(SAMPLES / "resumed-weights.npz")[name]
    np.testing.assert_allclose(np.concatenate(list(map(np.ravel, weights))), expected, atol=2e-5)


def test_a_version_1_policy_gives_the_answers_that_it_gave():
    expected = json.loads((SAMPLES / "v1-answers.json").read_text())
    policy = jaxrl.load(SAMPLES / "v1")
    np.testing.assert_allclose(policy.act(expected["obs"]), expected["action"], atol=1e-5)
    np.testing.assert_allclose(policy.value(expected["obs"]), expected["value"], rtol=1e-5)


def test_a_version_1_checkpoint_opens_whole_and_carries_on():
    shutil.copytree(SAMPLES / "v1", "run")
    stored = json.loads((SAMPLES / "v1/summary.json").read_text())
    assert jaxrl.resume("run", quiet=True).summary["members"] == stored["members"]
    longer = jaxrl.resume("run", steps=320, quiet=True)
    assert [row["step"] for row in rows("run/metrics.csv")] == ["64", "128", "192", "256", "320"]
    assert sha(longer) != stored["members"][0]["params_sha256"]
    assert_resumed_as_before("v1", "run")


def test_a_version_1_config_trains_what_it_trained():
    stored = json.loads((SAMPLES / "v1/summary.json").read_text())
    run = jaxrl.train(SAMPLES / "v1/config.toml", quiet=True)
    assert (run.summary["steps"], run.summary["transitions"]) == (256, stored["transitions"])
    assert stored.keys() <= run.summary.keys()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_stored_population_acts_as_it_did_and_carries_on(version):
    shutil.unpack_archive(SAMPLES / f"{version}.zip", "run")
    expected = json.loads((SAMPLES / f"{version}-answers.json").read_text())
    stored = json.loads(Path("run/summary.json").read_text())
    for member, (action, value) in enumerate(
        zip(expected["action"], expected["value"], strict=True)
    ):
        policy = jaxrl.load("run", member=member)
        np.testing.assert_allclose(policy.act(expected["obs"]), action, atol=1e-5)
        np.testing.assert_allclose(policy.value(expected["obs"]), value, rtol=1e-5)
    members = jaxrl.resume("run", quiet=True).summary["members"]
    assert [tables.without(x, "eval_return") for x in members] == stored["members"]  # It is newer.
    logged = rows("run/metrics.csv")
    assert jaxrl.resume("run", steps=320, quiet=True).summary["steps"] == 320
    assert rows("run/metrics.csv")[: -len(stored["members"])] == logged
    assert_resumed_as_before(version, "run")
    if version == "v3":
        assert len(rows("run/evaluations.csv")) == 6
        assert jaxrl.load("run", best=True).act(expected["obs"]).shape == (2,)


def test_a_version_1_dataset_opens_whole():
    stored = dataset.read(SAMPLES / "dataset-v1.npz")
    assert stored.description["env"] == "CartPole-v1"
    assert stored.episode_lengths.tolist() == stored.game_returns.tolist() == [5, 5]
    assert (stored.observations.shape, stored.actions.shape) == ((12, 4), (10,))
    assert np.flatnonzero(stored.truncated).tolist() == [4, 9]


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("config.toml", "format_version = 1", "format_version = 99"),
        ("checkpoints/256/record.json", '"format_version": 1', '"format_version": 99'),
    ],
)
def test_a_newer_format_is_named(file, old, new, tmp_path):
    path = shutil.copytree(SAMPLES / "v1", tmp_path / "run") / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(jaxrl.UsageError, match=r"format version 99.*Upgrade"):
        jaxrl.resume("run", quiet=True)


@pytest.mark.slow
def test_a_run_with_nested_spaces_and_a_memory_opens_whole():
    """It has a version 2 config, a version 3 policy and a version 2 dataset."""
    shutil.unpack_archive(SAMPLES / "v4.zip", "run")
    expected = json.loads((SAMPLES / "v4-answers.json").read_text())
    policy, carry = jaxrl.load("run"), None
    for obs, value in zip(expected["obs"], expected["value"], strict=True):
        obs = {"camera": np.full((30, 44, 3), obs, np.uint8), "place": np.full(3, obs / 99)}
        assert policy.value(obs, carry) == pytest.approx(value, rel=1e-4)
        carry = policy.step(obs, carry)[1]
    recorded = dataset.read(Path("run/games.npz"))
    assert recorded.observations["camera"].shape == (3, 2, 4, 6)
    assert recorded.episode_lengths.tolist() == [2]
    assert jaxrl.resume("run", env=toys.Camera, steps=192, quiet=True).summary["steps"] == 192
    assert_resumed_as_before("v4", "run")


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["a2c", "trpo", "acer", "dqn", "sac", "bc", "gail"])
def test_each_other_algorithms_run_acts_as_it_did_and_resumes(algo):
    shutil.unpack_archive(SAMPLES / "algorithms.zip", ".")
    stored = json.loads(Path("answers.json").read_text())[algo]
    actual = jaxrl.load(algo).log_prob(stored["obs"], stored["action"])
    np.testing.assert_allclose(actual, stored["log_prob"], rtol=1e-4)
    again = {"expert": "expert.npz"} if algo in ("bc", "gail") else {}
    assert jaxrl.resume(algo, steps=64, quiet=True, **again).summary["steps"] == 64
    assert_resumed_as_before(f"algorithms-{algo}", algo)


@pytest.mark.parametrize("name", ["team", "structured", "i2a"])
def test_a_version_4_policy_acts_as_it_did(name):
    shutil.unpack_archive(SAMPLES / "v5.zip", ".")
    stored, policy = json.loads(Path("answers.json").read_text())[name], jaxrl.load(name)
    actual = policy.log_prob(stored["obs"], stored["action"])
    np.testing.assert_allclose(actual, stored["log_prob"], rtol=1e-4)
    np.testing.assert_allclose(policy.value(stored["obs"]), stored["value"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["team", "structured", "i2a"])
def test_the_runs_of_those_policies_resume(name):
    shutil.unpack_archive(SAMPLES / "v5.zip", ".")
    assert jaxrl.resume(name, steps=64, quiet=True).summary["steps"] == 64
    assert_resumed_as_before(f"v5-{name}", name)


def test_a_version_3_dataset_has_structured_actions():
    shutil.unpack_archive(SAMPLES / "v5.zip", ".")
    stored = dataset.read(Path("games.npz"))
    assert stored.episode_lengths.tolist() == [3, 3]
    shapes = {name: part.shape for name, part in stored.actions.items()}
    assert shapes == {"function": (6,), "minimap": (6, 2), "screen": (6, 2)}


def assert_answers_as_stored(algo):
    stored = json.loads(Path("answers.json").read_text())[algo]
    policy, env = jaxrl.load(algo), units.Boiler(algo)
    for seed, expected in enumerate(stored["action"]):
        obs = env.reset(seed=seed)[0]
        action = policy.act(obs)
        np.testing.assert_allclose(np.hstack(jax.tree.leaves(action)), expected, rtol=1e-5)
        assert policy.value(obs) == pytest.approx(stored["value"][seed], rel=1e-5)
        assert policy.log_prob(obs, action) == pytest.approx(stored["log_prob"][seed], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "algo"),
    [
        ("v6", "ppo"),
        ("v6", "dqn"),
        ("v7", "ppo"),
        ("v7", "dqn"),
        pytest.param("v6", "sac", marks=pytest.mark.slow),
    ],
)
def test_a_run_in_odd_units_acts_plays_and_resumes_with_the_scaling_that_it_began_with(
    sample, algo
):
    """v6 has config 2, policy 4 and checkpoint 3, from before actions and rewards were scaled.

    v7 has config 3, policy 5, checkpoint 4 with a replay buffer, and version 1 of the best scores.
    """
    shutil.unpack_archive(SAMPLES / f"{sample}.zip", ".")
    before = description_of(jaxrl.load(algo))
    assert_answers_as_stored(algo)
    assert jaxrl.evaluate(algo, units.Boiler, episodes=2).mean > 95
    stored = json.loads(Path(algo, "summary.json").read_text())["members"][0]
    again = jaxrl.resume(algo, env=units.Boiler, quiet=True).summary["members"][0]
    assert (again["mean_return"], again.get("best")) == (stored["mean_return"], stored.get("best"))
    assert_answers_as_stored(algo)
    after = description_of(jaxrl.resume(algo, env=units.Boiler, steps=96, quiet=True).policy)
    assert_resumed_as_before(f"{sample}-{algo}", algo)
    assert EnvSpec.from_json(after["spec"]) == EnvSpec.from_json(before["spec"])
    off = {"time_limit": None, "layer_norm": False, "residual": False}
    off |= {"noisy": False, "value_bins": None, "noise_hold": 1}
    assert off | after["settings"] == off | before["settings"]


def test_a_dataset_from_before_the_scaling_is_cloned():
    shutil.unpack_archive(SAMPLES / "v6.zip", ".")
    stored = dataset.read(Path("games.npz"))
    expert = experiment_for(units.Boiler, "bc", expert="games.npz").algorithm.context.data
    for ours, its in zip(expert.action, stored.actions, strict=True):
        np.testing.assert_array_equal(ours[~expert.last], its)


def test_a_run_of_an_outside_algorithm_opens_without_its_code_and_resumes_with_it():
    """It has a version 5 checkpoint with a loss term and a reward transform in it."""
    shutil.unpack_archive(SAMPLES / "v8.zip", ".")
    stored = json.loads(Path("answers.json").read_text())
    policy = jaxrl.load("run")
    np.testing.assert_allclose(policy.probabilities(stored["obs"]), stored["probabilities"], 1e-5)
    code = {
        "algo": "mine.py:Mine",
        "loss_terms": "mine.py:Pull",
        "reward_transforms": "mine.py:Count",
    }
    run = jaxrl.resume("run", steps=96, quiet=True, **code)
    assert [float(row["calls"]) for row in rows("run/metrics.csv")] == [1, 2, 3]
    assert float(rows("run/metrics.csv")[-1]["x"]) == pytest.approx(stored["x"], rel=1e-5)
    np.testing.assert_allclose(run.policy.probabilities(stored["obs"]), stored["resumed"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["pqn", "td3", "crossq"])
def test_a_run_resumes_with_the_layers_that_it_began_with(algo):
    """PQN's has residual blocks, TD3's layer normalisation, and CrossQ's batch statistics."""
    shutil.unpack_archive(SAMPLES / "v9.zip", ".")
    stored = json.loads(Path("answers.json").read_text())[algo]
    policy = jaxrl.load(algo)
    np.testing.assert_allclose(policy.value(stored["obs"]), stored["value"], atol=1e-5, rtol=1e-4)
    resumed = jaxrl.resume(algo, steps=48, quiet=True).policy
    np.testing.assert_allclose(resumed.value(stored["obs"]), stored["resumed"], 1e-3, atol=1e-4)
    assert description_of(resumed)["settings"]["noise_hold"] == 1  # Today's presets hold it.


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["rainbow", "flashsac"])
def test_a_run_resumes_with_its_bins_and_its_held_noise(algo):
    shutil.unpack_archive(SAMPLES / "value-bins.zip", ".")
    stored = json.loads(Path("answers.json").read_text())[algo]
    assert jaxrl.load(algo).value(stored["obs"]) == pytest.approx(stored["value"], 1e-3, 1e-4)
    resumed = jaxrl.resume(algo, steps=48, quiet=True).policy
    assert resumed.value(stored["obs"]) == pytest.approx(stored["resumed"], 1e-2, 1e-3)


@pytest.mark.slow
def test_a_run_resumes_with_muons_momentum():
    shutil.unpack_archive(SAMPLES / "muon.zip", ".")
    stored = json.loads(Path("answers.json").read_text())["muon"]
    resumed = jaxrl.resume("muon", steps=48, quiet=True).policy
    assert resumed.value(stored["obs"]) == pytest.approx(stored["resumed"], rel=1e-3)


@pytest.mark.slow
def test_an_atari_run_resumes_with_its_settings_after_the_preset_has_changed(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("jaxrl.algorithms.presets.preset", lambda *_: {"rollout_length": 4})
        jaxrl.train("ppo", "Pong-v5", num_envs=2, steps=8, out="run", quiet=True)
    began = tomllib.loads(Path("run/config.toml").read_text())
    assert (began["encoder"], began["optimizer"]) == ("nature", "adam")
    jaxrl.resume("run", steps=16, quiet=True)
    resumed = tomllib.loads(Path("run/config.toml").read_text())
    assert resumed == began | {"steps": 16}


def test_a_policy_from_before_layer_normalisation_still_starts_a_run():
    shutil.unpack_archive(SAMPLES / "algorithms.zip", ".")
    run = jaxrl.train("pqn", "CartPole-v1", init_from="dqn", steps=32, quiet=True)
    assert description_of(run.policy)["settings"]["layer_norm"] is False


@pytest.mark.slow
def test_a_run_whose_moments_had_no_padding_resumes_with_them(monkeypatch):
    settings = {"hidden": [130, 130], "num_envs": 4, "rollout_length": 8, "quiet": True}
    settings |= {"lr_schedule": "constant", "clip_schedule": "constant", "seeds": [0, 1]}
    with monkeypatch.context() as earlier:
        earlier.setattr("jaxrl.runtime.xla.padded_length", lambda length: length)
        jaxrl.train("ppo", "CartPole-v1", steps=64, out="run", **settings)
        shutil.copytree("run", "unpadded")
        expected = jaxrl.resume("unpadded", steps=96, quiet=True).policy.params.weights
    jax.clear_caches()
    weights = jaxrl.resume("run", steps=96, quiet=True).policy.params.weights
    for ours, theirs in zip(*map(jax.tree.leaves, (weights, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)
