"""What a release wrote must open in every later one. Never regenerate a sample: add one."""

import json
import shutil

import numpy as np
import pytest

import jaxrl
from tests.support import ROOT, rows, sha

SAMPLES = ROOT / "tests/runs/samples"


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


def test_a_version_1_config_trains_what_it_trained():
    stored = json.loads((SAMPLES / "v1/summary.json").read_text())
    run = jaxrl.train(SAMPLES / "v1/config.toml", quiet=True)
    assert (run.summary["steps"], run.summary["transitions"]) == (256, stored["transitions"])
    assert stored.keys() <= run.summary.keys()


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
