import json
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxrl
from jaxrl.algorithms import ALGORITHMS
from jaxrl.cli import main
from jaxrl.core import keys
from jaxrl.exporting import operators
from tests import toys, units
from tests.exporting.playing import Player, returns_of
from tests.networks import modules
from tests.pages import code_blocks
from tests.support import ROOT, env_for, known_to, needed, train

SAMPLES = ROOT / "tests/storage/samples"


def actions_in(file, obs):
    return onnxruntime.InferenceSession(str(file)).run(["action"], {"obs": np.float32(obs)})[0]


def seed_of_evaluation():
    """The seed that a Gymnasium env gets in `jaxrl eval --seed 0`."""
    roots = keys.derived(keys.roots([0]), keys.Purpose.EVALUATE)
    return keys.integer_seeds(keys.for_envs(roots, 1, 0)[0])[0]


def assert_scores_as_eval(run, episodes=2, on_gymnasium=False):
    expected = jaxrl.evaluate(run, episodes=episodes, num_envs=1).returns
    player = Player(jaxrl.export(run, "policy.onnx"))
    with jaxrl.make_env(run) as env:
        found = returns_of(player, env, episodes, seed_of_evaluation() if on_gymnasium else 0)
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)
    return player


def test_a_stored_policy_exports_with_its_normaliser_for_any_batch(capsys):
    expected = json.loads((SAMPLES / "v1-answers.json").read_text())
    main(["export", str(SAMPLES / "v1"), "--onnx", "out/policy.onnx"])
    printed = capsys.readouterr().err
    assert "input obs: float32 [batch, 3]\noutput action: float32 [batch, 1]\n" in printed
    onnx.checker.check_model("out/policy.onnx", full_check=True)
    for repeats in (1, 50):
        found = actions_in("out/policy.onnx", expected["obs"] * repeats)
        np.testing.assert_allclose(found, expected["action"] * repeats, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_algorithms_file_acts_as_its_policy(algo):
    run = train(env_for(algo), algo, **needed(algo), **known_to(algo, {"normalize_obs": True}))
    obs = np.random.default_rng(0).normal(size=(50, 3 if "Pendulum" in env_for(algo) else 4))
    found = actions_in(jaxrl.export(run, "policy.onnx"), obs)
    np.testing.assert_allclose(found, run.policy.act(obs), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["team", "structured", "i2a"])
def test_the_policies_that_b3aa8cc_stored_score_as_they_evaluate(name):
    shutil.unpack_archive(SAMPLES / "v5.zip", ".")
    assert_scores_as_eval(name, episodes=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "given"),
    [
        ("HalfCheetah-v4", {"time_limit": 20}),
        ("CartPole-v1", {"core": "lstm", "core_size": 8, "frame_stack": 2}),
        ("FrozenLake-v1", {"backend": "gymnasium", "time_limit": 9}),
        (toys.Masked, {"env_kwargs": {"how": "method"}, "core": "gru", "core_size": 4}),
        (toys.Masked, {"env_kwargs": {"how": "observation"}}),
        (toys.Walk, {"action_repeat": 2, "time_limit": 2, "wrapper": (toys.Scaled, {"by": 3})}),
        (toys.Camera, {"greyscale": True, "resize": 12, "frame_stack": 2, "critic_keys": "place"}),
        (toys.Camera, {"encoder": modules.Eye}),
        (toys.Walk, {"network": modules.Remembering, "hidden": None}),
    ],
    ids=str,
)
def test_a_file_scores_in_make_env_what_eval_does(env, given):
    given = {"hidden": 8} | given
    sizes = {"steps": 128, "num_envs": 4, "rollout_length": 16, "minibatches": 2, "epochs": 1}
    run = jaxrl.train("ppo", env, quiet=True, **sizes, **{n: x for n, x in given.items() if x})
    is_python = not isinstance(env, str) or "backend" in given
    player = assert_scores_as_eval(run, on_gymnasium=is_python)
    assert not [name for name in player.types if "critic" in name]
    assert ("obs.place" in player.types) == ("encoder" in given or "observation" in str(given))


@pytest.mark.slow
def test_a_file_acts_in_the_envs_own_odd_units():
    shutil.unpack_archive(SAMPLES / "v7.zip", ".")
    session = onnxruntime.InferenceSession(jaxrl.export("ppo", "policy.onnx"))
    env, stored = units.Boiler("ppo"), json.loads(Path("answers.json").read_text())["ppo"]
    for seed, expected in enumerate(stored["action"]):
        parts = jax.tree.leaves(env.reset(seed=seed)[0])
        feed = {x.name: part[None] for x, part in zip(session.get_inputs(), parts, strict=True)}
        np.testing.assert_allclose(
            np.hstack([x[0] for x in session.run(None, feed)]), expected, 1e-5
        )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
def test_atari_plays_across_lives_and_its_frame_stack_is_stated(backend, capsys):
    sizes = {"num_envs": 2, "rollout_length": 8, "steps": 16, "time_limit": 150}
    run = train("Breakout-v5", encoder="motion", backend=backend, **sizes)
    with jaxrl.make_env(run) as env:
        obs, _ = env.reset(seed=0)
        steps = [env.step(2) for _ in range(100)]
    assert env.observation_space.contains(obs)
    assert any(info["first"] and not terminated for *_, terminated, _, info in steps)
    assert assert_scores_as_eval(run, episodes=1).types == {"obs": "uint8"}
    stated = {x.key: x.value for x in onnx.load("policy.onnx").metadata_props}["preprocessing"]
    for text in (stated, capsys.readouterr().err):
        assert "frame stack of its latest 4 frames" in text
        assert "and of each life" in text


@pytest.mark.slow
def test_bfloat16_convolutions_are_exported_in_float32(capsys):
    run = train(toys.Camera, encoder="cnn", channels=4, precision="bfloat16", steps=64)
    stored = onnx.load(jaxrl.export(run, "policy.onnx")).graph.initializer
    assert {x.data_type for x in stored} == {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64}
    assert "It computes in float32" in capsys.readouterr().err


def test_a_member_and_the_best_policy_can_be_chosen():
    shutil.unpack_archive(SAMPLES / "v3.zip", "run")
    obs = json.loads((SAMPLES / "v3-answers.json").read_text())["obs"]
    for options in ({"member": 0}, {"member": 1}, {"best": True}):
        found = actions_in(jaxrl.export("run", "policy.onnx", **options), obs)
        np.testing.assert_allclose(found, jaxrl.load("run", **options).act(obs), atol=1e-5)


def test_a_file_that_differs_is_not_written(monkeypatch):
    Path("policy.onnx").write_text("kept")
    monkeypatch.setitem(operators.RULES, "tanh", operators.RULES["erf"])
    with pytest.raises(jaxrl.UsageError, match=r"action differs .* nothing was written"):
        jaxrl.export(SAMPLES / "v1", "policy.onnx")
    assert [x.read_text() for x in Path().iterdir()] == ["kept"]


class Sorting(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return jnp.sort(nn.Dense(4)(obs))


@pytest.mark.slow
def test_what_cannot_be_exported_is_named():
    run = train(encoder=Sorting, steps=64)
    with pytest.raises(jaxrl.UsageError, match=r"operation sort.*_encoder.*test_export.py:\d+"):
        jaxrl.export(run, "policy.onnx")
    with pytest.raises(jaxrl.UsageError, match="Sorting was given in Python"):
        jaxrl.export(run.path, "policy.onnx")
    assert not Path("policy.onnx").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "Give --onnx"), (["--onnx=policy.pt"], "end in .onnx"), (["--onnx=p.onnx"], "'.[onnx]'")],
)
def test_a_command_that_cannot_work_says_why(words, message, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(SAMPLES / "v1"), *words])
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"action_repeat": 3, "frame_stack": 2}])
def test_the_loop_in_the_docs_plays_as_the_policy_does(given):
    run = train("CartPole-v1", workers=0, steps=64, out="runs/cart", **given)
    jaxrl.export(run, "policy.onnx", quiet=True)
    (loop,) = (text for kind, text, _ in code_blocks("docs/export.md") if kind == "python")
    names = {}
    exec(loop, names)
    with jaxrl.make_env(run) as env:
        obs, _ = env.reset(seed=0)
        carry, done = None, False
        while not done:
            action, carry = run.policy.step(obs, carry)
            obs, _, done, _, _ = env.step(int(action))
    assert names["obs"].tolist() == obs.tolist()


def test_make_env_is_a_whole_gymnasium_env():
    with jaxrl.make_env(SAMPLES / "v1", render_mode="rgb_array") as env:
        assert env.action_space == gymnasium.spaces.Box(-2, 2, (1,))
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step([0.0])
        first, again, other = (env.reset(seed=seed)[0] for seed in (1, 1, None))
        assert first.tolist() == again.tolist() != other.tolist()
        assert env.observation_space.contains(env.step([1.0])[0])
        assert env.render().shape[2] == 3
    with pytest.raises(jaxrl.UsageError, match="but the policy was made for"):
        jaxrl.make_env(SAMPLES / "v1", "CartPole-v1")
