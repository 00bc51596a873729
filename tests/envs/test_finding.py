import sys

import gymnax
import pytest

from jaxrl import UsageError, envs
from jaxrl.envs.settings import EnvId


def test_ids_are_looked_up_in_gymnax_then_envpool_then_gymnasium():
    assert envs.find("random-road-v0") == EnvId("gymnasium", "random-road-v0", "highway")
    assert envs.find("CartPole-v1") == EnvId("gymnax", "CartPole-v1", "classic")
    assert envs.find("CartPole-v1", "envpool") == EnvId("envpool", "CartPole-v1", "classic")
    assert envs.find("Hopper-v4") == EnvId("envpool", "Hopper-v4", "mujoco")
    assert envs.find("Breakout-MinAtar").family == "minatar"


def test_the_short_cut_past_gymnax_hides_none_of_its_envs():
    assert not [name for name in gymnax.registered_envs if envs.NOT_GYMNAX.fullmatch(name)]


@pytest.mark.parametrize(
    ("name", "game", "sticky"),
    [
        ("Breakout-v5", "Breakout-v5", None),
        ("BreakoutNoFrameskip-v4", "Breakout-v5", 0),
        ("BreakoutDeterministic-v4", "Breakout-v5", 0),
        ("Breakout-v4", "Breakout-v5", 0),
        ("MsPacmanNoFrameskip-v0", "MsPacman-v5", 0.25),
        ("ALE/Breakout-v5", "Breakout-v5", 0.25),
        ("ALE/TicTacToe3D-v5", "TicTacToe3d-v5", 0.25),
    ],
)
def test_old_atari_ids_keep_their_sticky_actions(name, game, sticky):
    assert envs.find(name) == EnvId("envpool", game, "atari", sticky)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPol-v1", "Did you mean CartPole-v1"),
        ("pong", "Pong-v5"),
        ("ALE/Hopper-v5", "unknown env 'ALE/Hopper-v5'"),
        (3, "must be an id"),
    ],
)
def test_an_unknown_env_names_the_nearest(name, message):
    with pytest.raises(UsageError, match=message):
        envs.find(name)


def test_a_missing_system_library_names_its_package(monkeypatch, tmp_path):
    missing = "libEGL.so.1: cannot open shared object file: No such file or directory"
    (tmp_path / "envpool.py").write_text(f"raise ImportError({missing!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "envpool")
    monkeypatch.delitem(sys.modules, "jaxrl.envs.envpool")
    with pytest.raises(UsageError, match=r"libEGL\.so\.1.*apt-get install libegl1 libopengl0"):
        envs.find("Pong-v5")
