import json
import runpy
import sys
import tomllib
from pathlib import Path

import pytest

import jaxrl
from jaxrl.cli import main
from tests import trivial
from tests.support import ROOT, SMALL, flags, python

as_built_in = trivial.as_built_in


def test_train_resume_and_eval(capsys):
    words = ["--steps", "0.25k", "--no-normalize-reward", "--env-kwargs", "gravity=5", "tau=0.01"]
    main(["train", "PPO", "CartPole-v1", *flags(SMALL), *words, "--out", "a [run] é"])
    stored = tomllib.loads(Path("a [run] é/config.toml").read_text())
    assert (stored["steps"], stored["normalize_reward"]) == (250, False)
    assert stored["env_kwargs"] == {"gravity": 5, "tau": 0.01}
    main(["resume", "a [run] é", "--steps", "320"])
    assert "saved 320 steps in a [run] é" in capsys.readouterr().err
    main(["eval", "a [run] é", "--episodes", "3", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert result["mean"] == pytest.approx(sum(result["returns"]) / 3)
    assert result["std"] >= 0


def test_envs_searches_every_back_end(capsys):
    main(["envs", "pong"])
    listed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Pong-v5", "envpool", "atari"] in listed
    assert ["Pong-misc", "gymnax", "misc"] in listed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train ppo Pnog-v5", "Did you mean Pong-v5"),
        ("train pop CartPole-v1", "unknown algorithm 'pop'"),
        ("train ppo", "name an env"),
        ("train", "required: ALGO"),
        ("train ppo CartPole-v1 --step 5", "Did you mean --steps"),
        ("train ppo CartPole-v1 --lr fast", "lr = 'fast'"),
        ("train ppo CartPole-v1 --lr -1e-3", "above 0"),
        ("train ppo Pong-v5 --rollout-length 100 --minibatches 7", "5 or 8"),
        ("train ppo Pong-v5 --num-envs 5 --env-groups 2", "multiple of env_groups"),
        ("train ppo Pong-v5 --frame-stack 0", "frame_stack = '0'"),
        ("train ppo Pong-v5 --num-envs 6e4", "of memory"),
        (
            "train ppo Pong-v5 --epochs 1 --minibatches 1 --lr-schedule adaptive",
            "use lr_schedule = 'constant'",
        ),
        ("train ppo CartPole-v1 --steps 1e18", "iterations"),
        ("train ppo Pong-v5 --env-kwargs noop_max=0", "noop_max = 0"),
        ("train absent.toml", "cannot read absent.toml"),
        ("resume absent", "not a run"),
        ("eval absent", "no policy at absent"),
        ("eval absent --episodes 0", "episodes = '0'"),
        ("train ppo CartPole-v1 --algo ppo", "given twice"),
        ("train ppo CartPole-v1 --steps inf", "needs stop_return or a callback"),
        ("train ppo CartPole-v1 --steps inf --stop-return 9 --lr-schedule linear", "constant"),
        ("train ppo CartPole-v1 --gamma-schedule linear:2", "gamma = 2.0: it must be at most 1"),
        (
            "train ppo CartPole-v1 --eval-every 9 --eval-env-kwargs gravty=1",
            "with eval_env_kwargs = {'gravty': 1}, env_kwargs: CartPole-v1 has no option",
        ),
        (
            "train ppo CartPole-v1 --eval-every 9 --eval-envs 5 --eval-episodes 2",
            "no episode to run",
        ),
        ("train ppo CartPole-v1 --log-info success", "It has: discount"),
        ("train ppo Hopper-v4 --log-info x_pos", "Did you mean x_position"),
        ("train ppo CartPole-v1 --init-from absent", "init_from: no policy at"),
        ("train ppo CartPole-v1 --callbacks absent.py:f", "there is no file"),
        ("plot absent", "not a run"),
        ("plot absent --out curves.bmp", ".png or .svg"),
        ("record absent", "nothing to write"),
        ("record absent --video a.avi", ".mp4 or .gif"),
        ("record absent --dataset a/b.npz", "no policy at absent"),
        ("record absent --dataset a.npz --fps 5", "needs a video"),
        ("record absent --video a.gif --num-envs 2", "a video shows one env"),
        ("envs zzzz", "unknown env 'zzzz'"),
    ],
)
def test_a_usage_error_exits_with_2_and_a_message_before_anything_is_written(line, message, capsys):
    with pytest.raises(SystemExit) as exit:
        main(line.split())
    said = capsys.readouterr().err
    assert exit.value.code == 2
    assert said.splitlines()[-1].startswith("error: ")
    assert message in said
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_network_too_large_for_the_device_is_refused_before_it_is_built():
    with pytest.raises(jaxrl.UsageError, match=r"GB of memory\. Lower .* hidden"):
        jaxrl.train("ppo", "CartPole-v1", hidden=10**6, num_envs=10**4, minibatches=1, quiet=True)
    assert not list(Path().iterdir())


def test_divergence_exits_with_1(capsys):
    with pytest.raises(SystemExit) as exit:
        main(["train", "trivial", "Pendulum-v1", "--steps=256", "--lr=1e30", *flags(trivial.SIZES)])
    assert exit.value.code == 1
    assert "error: training stopped after step 0: the metric loss" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "words", "env"),
    [
        ("ppo_atari.py", ["--env-groups=2"], "Pong-v5"),
        ("ppo_mujoco.py", ["--env", "Hopper-v4"], "Hopper-v4"),
        ("ppo_gymnax.py", [], "Breakout-MinAtar"),
    ],
)
def test_experiments_take_the_flags_of_train(script, words, env, monkeypatch):
    monkeypatch.setattr(sys, "argv", [script, *flags(SMALL), *words, "--steps=64", "--out=run"])
    runpy.run_path(str(ROOT / "experiments" / script), run_name="__main__")
    assert tomllib.loads(Path("run/config.toml").read_text())["env"] == env
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 64


def test_importing_starts_no_jax_and_help_loads_no_env_package():
    code = """
import contextlib, sys, jaxrl.cli
assert "jax" not in sys.modules
for command in ("--version", "train", "resume", "eval", "plot", "record", "envs"):
    with contextlib.suppress(SystemExit):
        jaxrl.cli.main([command, "--help"])
assert not {"envpool", "gymnax", "gymnasium", "orbax", "matplotlib"} & set(sys.modules)
"""
    assert "--gae-lambda" in python("-c", code)
