"""Presets learn, with one seed. `benchmarks/learning.py` measures how well, with several."""

import json
from pathlib import Path

import pytest

import jaxrl
from tests.support import ROOT, python

pytestmark = pytest.mark.slow


def test_a_row_of_the_learning_table_reaches_its_target():
    printed = python(ROOT / "benchmarks/learning.py", "pendulum", "--seeds", "1", "--out", "table")
    (result,) = json.loads(Path("table/learning.json").read_text())
    assert result["evaluation"][0] >= -200
    assert "| Pendulum-v1 | gymnax | 200,704 | -200 |" in printed


def test_minatar_is_learnt_from_its_grid():
    run = jaxrl.train("ppo", "Breakout-MinAtar", steps=1_000_000, seed=1, quiet=True)
    assert jaxrl.evaluate(run).mean >= 10  # random play scores under 1
