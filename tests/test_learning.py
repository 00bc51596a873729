"""Presets learn, mostly with one seed. `benchmarks/learning.py` measures how well, with several."""

import json
from pathlib import Path

import pytest

import jaxrl
from tests.support import ROOT, python
from tests.xla_flags import as_for_users

pytestmark = pytest.mark.exhaustive(minutes=2)


def test_a_row_of_the_learning_table_reaches_its_target():
    script = ROOT / "benchmarks/learning.py"
    printed = python(
        script, "pendulum", "--seeds", "0", "1", "2", "--out=table", env=as_for_users()
    )
    (result,) = json.loads(Path("table/learning.json").read_text())
    assert min(result["evaluation"]) >= -200
    assert result["steps_taken"] == 200_704
    assert f"pendulum {result['evaluation'][0]:.4g} " in printed


@pytest.mark.parametrize(
    ("row", "target"),
    [
        ("pqn-cartpole", 475),
        ("rainbow-acrobot", -100),
        ("td3-pendulum", -170),
        ("crossq-pendulum", -170),
        ("flashsac-pendulum", -170),
        ("td3-mountaincarcontinuous", 90),
        ("her-fetch", 0.9),
    ],
)
def test_an_algorithms_preset_solves_a_small_task(row, target):
    python(ROOT / "benchmarks/learning.py", row, "--seeds=1", "--out=table", env=as_for_users())
    (result,) = json.loads(Path("table/learning.json").read_text())
    assert result["evaluation"][0] >= target


def test_minatar_is_learnt_from_its_grid():
    words = ["ppo", "Breakout-MinAtar", "--steps=1M", "--seed=1", "--out=run"]
    python("-m", "jaxrl", "train", *words, env=as_for_users())
    assert jaxrl.evaluate("run").mean >= 10  # random play scores under 1


def test_players_that_talk_learn_what_only_the_other_sees_and_a_beacon_is_reached():
    names = ["whisper-independent", "whisper-commnet", "beacon"]
    words = [*names, "--seeds=5", "--out=table"]
    python(ROOT / "benchmarks/learning.py", *words, env=as_for_users())
    alone, talking, beacon = json.loads(Path("table/learning.json").read_text())
    assert alone["evaluation"][0] == pytest.approx(0.25, abs=0.06)
    assert talking["evaluation"][0] >= 0.9
    assert beacon["evaluation"][0] >= 0.9 * 13.6  # That is what the scripted policy earns.
