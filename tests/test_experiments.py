"""The experiments work as shipped."""

from pathlib import Path

import chex
import numpy as np
import pytest

import jaxrl
from jaxrl.policy.policy import algorithm_of
from tests import toys
from tests.support import ROOT, flags, python, rows

pytestmark = pytest.mark.exhaustive(minutes=1)
FOLDER = ROOT / "experiments"
# At their shipped sizes, these two take a CPU minutes for each iteration.
SHORT = {"rollout_length": 8, "num_envs": 8, "eval_max_steps": 20}


@pytest.mark.parametrize(
    ("name", "batch", "more"),
    [
        ("visual_navigation.toml", 3072, {}),
        ("warehouse.py", 2048, {"env_kwargs": "size=5"}),
        ("driving.toml", 64, SHORT),
        ("ppo_atari_lstm.py", 64, SHORT),
    ],
)
def test_an_experiment_trains_evaluates_and_reloads_its_best_policy(name, batch, more):
    program = [FOLDER / name] if name.endswith(".py") else ["-m", "jaxrl", "train", FOLDER / name]
    python(*program, *flags({"steps": 2 * batch, "out": "run", **more}))
    assert [row["step"] for row in rows("run/metrics.csv")] == [str(batch), str(2 * batch)]
    assert len(rows("run/evaluations.csv")) == 1
    policy = jaxrl.load("run", best=True)
    obs = jaxrl.spaces.zeros(algorithm_of(policy).context.spec.preprocessor.raw, np)
    assert np.isfinite(policy.value(obs))


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("a2c_atari", {}),
        ("acer_atari", {"learning_starts": 0, "buffer_size": 500, "replay_ratio": 1}),
        ("dqn_atari", {"learning_starts": 0}),
        ("trpo_mujoco", {}),
        ("sac_mujoco", {"learning_starts": 0}),
        ("pqn_atari", {"minibatches": 2}),
        ("td3_mujoco", {"learning_starts": 0}),
        ("crossq_mujoco", {"learning_starts": 0}),
        ("flashsac_mujoco", {"learning_starts": 0}),
        ("her_fetch", {"learning_starts": 0}),
    ],
)
def test_each_algorithms_experiment_learns_with_finite_losses(name, more):
    python(FOLDER / f"{name}.py", *flags({"steps": 64, "num_envs": 2, "out": "run", **more}))
    assert 0 < float(rows("run/metrics.csv")[-1]["value_loss"]) < np.inf


def test_i2a_runs_three_iterations_on_ms_pacman():
    python(FOLDER / "i2a_atari.py", "--steps=240", "--out=run")
    logged = rows("run/metrics.csv")
    assert [row["step"] for row in logged] == ["80", "160", "240"]
    assert all(0 < float(row["model_frame_error"]) < 1 for row in logged)


def test_a_doom_duel_opens_no_port_unless_it_is_allowed_to():
    with pytest.raises(jaxrl.UsageError, match="listen_on_all_interfaces=true"):
        jaxrl.train("ppo", f"{FOLDER / 'doom_duel.py'}:Duel")


def test_doom_duels_repeat_and_log_both_players():
    words = flags({"steps": 64, "num_envs": 2, "workers": 2, "rollout_length": 16})
    words += ["--env-kwargs", "seconds=1", "listen_on_all_interfaces=true"]
    for name in "ab":
        python(FOLDER / "doom_duel.py", *words, f"--out={name}", timeout=300)
    games = rows("a/monitor.csv")
    assert (list(games[0])[3:], games[0]["l"]) == (["return_host", "return_guest"], "8")
    chex.assert_trees_all_equal(jaxrl.load("a").params, jaxrl.load("b").params)


def test_the_imitation_experiment_runs_its_whole_chain():
    words = ["--expert-steps=1", "--steps=1", "--out=chain", "--generator=ppo"]
    printed = python(FOLDER / "gail_mujoco.py", *words)
    assert [line.split()[:2] for line in printed.splitlines()] == [
        [f"{name}:", "return"] for name in ("expert", "clone", "gail")
    ]


def test_a_user_swaps_in_an_env_and_the_files_wrappers_stay_behind():
    sizes = {"steps": 128, "rollout_length": 32, "num_envs": 4, "workers": 2}
    jaxrl.train(FOLDER / "visual_navigation.toml", toys.Camera, out="run", quiet=True, **sizes)
    assert "wrapper = []" in Path("run/config.toml").read_text()
