import json
import re
import warnings
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import jax
import numpy as np
import pytest
from PIL import Image, ImageSequence

import jaxrl
from jaxrl.cli import main
from jaxrl.config.fields import build
from jaxrl.data import dataset
from jaxrl.envs import lookup
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.loggers.console import Console
from jaxrl.reports import recording, video
from tests import probes, toys, trivial
from tests.support import ROOT, recorded_fps, train
from tests.tuning.studies import SHOP

as_built_in = trivial.as_built_in
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")  # of `read_frames`, which only tests use
SAMPLES = ROOT / "tests/storage/samples"


def frames(path):
    reader = imageio_ffmpeg.read_frames(path)
    width, height = next(reader)["size"]
    return np.stack([np.frombuffer(x, np.uint8).reshape(height, width, 3) for x in reader])


def test_a_dataset_holds_whole_episodes_with_raw_rewards_and_no_reset_steps(backend, capsys):
    options = {"terminal_at": 3, "clock": 1.0, "reward": 2.0}
    trivial.train(probes.ID, backend=backend, env_kwargs=options, clip_rewards=True, out="run")
    main(["record", "run", "--dataset=a.npz", "--episodes=20"])
    made = dataset.read(Path("a.npz"))
    assert made.observations[:, 1].tolist() == [0, 1, 2, 3] * 20
    assert (made.rewards.tolist(), made.terminated.tolist()) == ([2] * 60, [0, 0, 1] * 20)
    assert (made.episode_lengths.tolist(), made.game_returns.tolist()) == ([3] * 20, [6] * 20)
    assert not made.truncated.any()
    assert made.description["settings"]["env_kwargs"] == options

    before = Path("a.npz").read_bytes()
    with pytest.raises(SystemExit):
        main(["record", "run", "--dataset=a.npz"])
    assert "give --overwrite" in capsys.readouterr().err
    assert Path("a.npz").read_bytes() == before
    main(["record", "run", "--dataset=a.npz", "--episodes=2", "--max-steps=2", "--overwrite"])
    made = dataset.read(Path("a.npz"))
    assert made.observations[:, 1].tolist() == [0, 1, 2] * 2
    assert made.truncated.tolist() == [0, 1] * 2
    assert re.search(r"warning: 2 of the \w+ did not end", capsys.readouterr().err)


@pytest.mark.parametrize(("num_envs", "max_steps"), [(None, 500), (3, 500), (3, 25)])
def test_a_dataset_from_several_envs_holds_the_episodes_that_eval_runs(num_envs, max_steps):
    options = {"backend": "envpool", "episodes": 11, "max_steps": max_steps, "stochastic": True}
    options |= {"num_envs": num_envs} if num_envs else {}
    run = train("CartPole-v1", steps=64, out="run")
    recording.record(run.policy, None, options | {"dataset": "a.npz"}, Console(quiet=True))
    made = dataset.read(Path("a.npz"))
    with warnings.catch_warnings(action="ignore"):
        expected = jaxrl.evaluate(run.policy, **options)
    assert made.game_returns.tolist() == expected.returns
    assert made.episode_lengths.tolist() == expected.lengths
    assert made.truncated.any() == (max_steps == 25)
    # The cart speeds up in the direction of each push, so every action lies beside its own step.
    episodes = np.split(made.observations[:, 1], np.cumsum(made.episode_lengths + 1)[:-1])
    assert np.concatenate([np.diff(x) > 0 for x in episodes]).tolist() == made.actions.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gymnax", "envpool"])
def test_a_video_has_a_frame_for_each_observation_of_the_episodes_that_eval_runs(backend):
    run = SAMPLES / "v1"
    options = {"backend": backend, "episodes": 2, "max_steps": 70}
    words = ["record", str(run), f"--backend={backend}", "--episodes=2", "--max-steps=70"]
    main([*words, "--video=new [a]/b:c.mp4", "--dataset=a.npz"])
    main([*words, "--video=a.GIF"])
    made = dataset.read(Path("a.npz"))
    pictures = frames("new [a]/b:c.mp4")
    assert len(pictures) == Image.open("a.GIF").n_frames == len(made.observations)
    assert np.abs(pictures[0].astype(int) - pictures[15]).mean() > 0.5
    first = made.observations[: made.episode_lengths[0]]
    np.testing.assert_allclose(made.actions[: len(first)], jaxrl.load(run).act(first), atol=1e-5)
    if backend == "gymnax":  # the sample's episodes last 20 steps there
        assert made.game_returns.tolist() == jaxrl.evaluate(run, num_envs=1, **options).returns


@pytest.mark.exhaustive
def test_an_atari_episode_has_one_return_and_is_split_by_life():
    train("Breakout-v5", steps=64, encoder="mlp", pixel_stride=8, out="run")
    main(["record", "run", "--stochastic", "--dataset=a.npz", "--video=a.mp4"])
    made = dataset.read(Path("a.npz"))
    assert (len(made.episode_lengths), made.terminated.sum()) == (5, 5)
    assert made.game_returns.tolist() == [made.rewards.sum()]
    assert made.observations.shape == (len(made.actions) + 5, 4, 84, 84)
    assert frames("a.mp4").shape == (len(made.observations), 420, 320, 3)


@pytest.mark.parametrize(
    "name",
    [
        "CartPole-v1",
        "Acrobot-v1",
        "MountainCarContinuous-v0",
        "Breakout-MinAtar",
        "Catch-bsuite",
        "FrozenLake-misc",
        "Reacher-misc",
    ],
)
def test_a_device_env_is_drawn_from_its_observation(name):
    env = lookup.make(lookup.find(name), EnvSettings())
    space = env.spec.observation
    state = jax.eval_shape(env.reset, jax.random.key(0)[None])[0][1]
    zero, one = (env.draw((None, state), np.full(space.shape, x, space.dtype)) for x in (0, 1))
    assert (zero.dtype, zero.shape[2], max(zero.shape)) == (np.uint8, 3, 400)
    assert zero.shape == one.shape
    assert (zero != one).any()


def test_a_recording_that_fails_leaves_the_old_file(monkeypatch):
    Path("a.mp4").write_text("old")
    monkeypatch.setitem(video.FORMATS, ".mp4", ["-f", "unheard-of"])
    with (
        pytest.raises(jaxrl.UsageError, match="unheard-of"),
        video.writing(Path("a.mp4"), 9) as add,
    ):
        add(np.zeros((9, 9, 3), np.uint8))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("a.mp4", "old")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros(10, "float32")}, "checksum"),
        ({"description": json.dumps({})}, "checksum"),
        ({"format_version": 99}, "format version 99"),
        ({"actions": np.array([print], object)}, "not a jaxrl dataset"),
    ],
)
def test_a_changed_dataset_is_refused(change, message):
    with np.load(SAMPLES / "dataset-v1.npz") as stored:
        np.savez("a.npz", **dict(stored) | change)
    with pytest.raises(jaxrl.UsageError, match=message):
        dataset.read(Path("a.npz"))


@pytest.mark.parametrize(
    ("name", "backend", "given", "seconds"),
    [
        ("Go1JoystickFlatTerrain-v1", "envpool", {}, 0.02),
        ("WalkerWalk-v1", "envpool", {}, 0.025),
        ("Pong-v5", "envpool", {}, 4 / 60),
        ("CartPole-v1", "gymnasium", {"action_repeat": 3}, 0.06),
        ("Catch-v0", "envpool", {}, None),
    ],
)
def test_an_env_knows_the_duration_of_a_step(name, backend, given, seconds):
    env = lookup.make(lookup.find(name, backend), build(EnvSettings, given))
    assert env.step_seconds == pytest.approx(seconds)


def test_envpools_mujoco_steps_last_as_long_as_gymnasiums():
    pytest.importorskip("mujoco")
    envs = [x for x in lookup.search("-v5", "envpool") if x.family == "mujoco"]
    envs = [x for x in envs if x.id in gymnasium.registry]
    assert len(envs) >= 11
    for env in envs:
        expected = gymnasium.make(env.id).unwrapped.dt
        assert lookup.make(env, EnvSettings()).step_seconds == pytest.approx(expected), env.id


def test_a_video_plays_in_real_time_even_if_a_gif_must_leave_frames_out():
    class Fast(toys.Walk):
        metadata = {"render_modes": ["rgb_array"], "render_fps": 125}  # noqa: RUF012

        def render(self):
            return np.full((400, 400, 3), self.time, np.uint8)

    run = trivial.train(Fast, env_kwargs={"length": 124})
    for file, options in [("a.mp4", {}), ("a.gif", {}), ("slow.mp4", {"fps": 25})]:
        recording.record(run, None, {"video": file, **options}, Console(quiet=True))
    played = [next(imageio_ffmpeg.read_frames(x)) for x in ("a.mp4", "slow.mp4")]
    assert [(x["fps"], x["duration"]) for x in played] == [(125, 1), (25, 5)]
    durations = [x.info["duration"] for x in ImageSequence.Iterator(Image.open("a.gif"))]
    assert (min(durations), sum(durations)) == (20, pytest.approx(1000, abs=50))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
def test_mujoco_is_recorded_without_a_display(backend):
    pytest.importorskip("mujoco")
    assert recorded_fps("InvertedPendulum-v5", backend) == 25


def test_a_dataset_holds_no_password_of_an_envs_option():
    Path("shop.py").write_text(SHOP.format(price=1))
    trivial.train("shop.py:Shop", env_kwargs={"feed": "ftp://me:S3CRET@127.0.0.1"}, out="run")
    main(["record", "run", "--dataset=a.npz", "--episodes=1", "--trust"])
    settings = dataset.read(Path("a.npz")).description["settings"]
    assert settings["env_kwargs"] == {"feed": "ftp://me:***@127.0.0.1"}
