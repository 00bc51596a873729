"""The quicker rows of the learning table, with one seed."""

import json
from pathlib import Path

import pytest

from tests.support import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("row", "target"), [("pendulum", -200), ("minatar", 30)])
def test_the_preset_reaches_its_target(row, target):
    python(ROOT / "benchmarks/learning.py", row, "--seeds", "1", "--out", "table")
    (result,) = json.loads(Path("table/learning.json").read_text())
    assert result["evaluation"][0] >= target
    assert result["evaluation"][0] == pytest.approx(result["training"][0], rel=0.5)
