"""What a stored run may hold without trust."""

import shutil
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

import jaxrl
from jaxrl.cli import main
from jaxrl.config import trust
from jaxrl.envs.workers import wrappers
from jaxrl.training.resolve import known_settings
from tests import toys, trivial

as_built_in = trivial.as_built_in
KNOWN = known_settings("ppo") | known_settings("bc")


@pytest.mark.parametrize(
    "values",
    [
        {"env_kwargs": {"size": 3, "rate": 0.5, "hard": True, "mode": None, "shape": (1, 2)}},
        {"env_kwargs": {"map_name": "4x4", "desc": ["SF", "FG"], "config": {"type": "Kinematics"}}},
        {"wrapper": wrappers.parse(["ClipAction", "FilterObservation(filter_keys=['a'])"])},
        {"sweep": {"env_kwargs.gravity": ["9.8", 5], "encoder": ["cnn", "none"], "lr": [0.1]}},
        {"init_from": None},
    ],
)
def test_numbers_flags_and_plain_words_need_no_trust(values):
    assert trust.check("run", values, KNOWN) is None


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ({"env_kwargs": {"vzd_path": "tool.sh"}}, "tool.sh"),
        ({"env_kwargs": {"lmp_save_dir": "demos"}}, "demos"),
        ({"env_kwargs": {"game_args": "+exec x"}}, "exec x"),
        ({"env_kwargs": {"plugin": "payload"}}, "payload"),
        ({"env_kwargs": {"config": {"other_vehicles_type": "run.payload.V"}}}, "run.payload.V"),
        ({"env_kwargs": {"maps": [("a", "/etc/b")]}}, "/etc/b"),
        ({"env_kwargs": {"maps": {"../a": 1}}}, "../a"),
        ({"eval_env_kwargs": {"map": b"a"}}, "b'a'"),
        ({"sweep": {"env_kwargs.map": ["a", "['b/c']"]}}, "b/c"),
        ({"sweep": {"env_kwargs.map": [{"$python": "('b/c',)"}]}}, "b/c"),
        ({"sweep": {"encoder": ["cnn", "mine.py:Net"]}}, "mine.py:Net"),
        ({"sweep": {"expert": ["a"]}}, "expert"),
        ({"wrapper": wrappers.parse("RecordVideo(video_folder='videos')")}, "RecordVideo"),
        ({"wrapper": wrappers.parse("DtypeObservation(dtype='a.b')")}, "a.b"),
        ({"pretrained": "timm/resnet18.a1_in1k"}, "timm"),
    ],
)
def test_anything_else_does(values, shown):
    Path("payload.py").touch()
    trust.check("run", {"env_kwargs": {"task": "payload"}}, KNOWN)  # That file is the user's.
    Path("config.toml").touch()
    with pytest.raises(jaxrl.UsageError, match=f"{shown}.*--trust"):
        trust.check("run", values, KNOWN)


def test_the_safe_wrappers_are_gymnasiums():
    assert set(trust._SAFE_WRAPPERS) <= set(gymnasium.wrappers.__all__)


def test_a_stored_path_reaches_no_env_unless_it_is_allowed_or_given_again(monkeypatch):
    got = []

    def make(tool, length):
        got.append(tool)
        return toys.Walk(length)

    monkeypatch.setitem(gymnasium.registry, "Tooled-v0", EnvSpec("Tooled-v0", make))
    options = {"tool": "bin/tool", "length": 2}
    run = trivial.train("Tooled-v0", env_kwargs=options, steps=64, out="run")
    got.clear()
    for call in (jaxrl.evaluate, jaxrl.resume):
        for given in ({}, {"env_kwargs": {"length": 2}}, {"env": "Tooled-v0"}):
            with pytest.raises(jaxrl.UsageError, match=r"tool = 'bin/tool'.*--trust"):
                call("run", **given)
    with pytest.raises(SystemExit):
        main(["record", "run", "--dataset", "episodes.npz"])
    trivial.train("Tooled-v0", env_kwargs={"tool": "own", "length": 2}, init_from="run", steps=64)
    assert set(got) == {"own"}

    again = {"env_kwargs": {"tool": "bin/tool"}}
    for source, given in ((run, {}), ("run", {"trust": True}), ("run", again)):
        assert jaxrl.evaluate(source, episodes=1, **given).lengths == [2]
    assert jaxrl.resume("run", quiet=True, **again).summary["steps"] == 64


def test_a_run_that_would_start_again_from_a_file_needs_trust():
    trivial.train(toys.Walk, steps=64, out="first")
    trivial.train(toys.Walk, steps=64, init_from="first", out="run")
    shutil.rmtree("run/checkpoints")
    Path("run/summary.json").unlink()
    with pytest.raises(jaxrl.UsageError, match=r"init_from = .*first.*--trust"):
        jaxrl.resume("run", env=toys.Walk)
