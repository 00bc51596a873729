"""What users install holds all that training needs. The dependencies are this venv's."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, SMALL, flags, python

pytestmark = pytest.mark.exhaustive


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains_outside_the_checkout(way, tmp_path):
    source, device_resources = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "jaxrl", source / "jaxrl")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", "wheels", source)
        (target,) = Path("wheels").glob("jaxrl-*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
            subprocess.run(["git", *author, *words], cwd=source, check=True, capture_output=True)
        target = f"git+{source.as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", device_resources, target)
    shutil.rmtree(source)

    variables = os.environ | {"PYTHONPATH": str(device_resources)}
    assert python("-c", "import jaxrl; print(jaxrl.__file__)", env=variables).startswith(
        str(device_resources)
    )
    for env in ("CartPole-v1", "Pong-v5"):
        words = flags({**SMALL, "steps": 64, "out": env})
        python(device_resources / "bin/jaxrl", "train", "ppo", env, *words, env=variables)
        assert json.loads(Path(env, "summary.json").read_text())["steps"] == 64
