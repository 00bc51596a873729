"""The suites' envs train, resume, evaluate, load and draw, and their errors name the cause."""

import json
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ALGORITHMS
from jaxrl.envs import jax_suites
from jaxrl.errors import UsageError
from tests.envs.jax_suites.test_rollouts import exhaustive, has_navix, make
from tests.support import SMALL, flags, lose_the_end, python, recorded_fps, rows, sha, train

pytestmark = pytest.mark.suites
SUITES = [
    pytest.param(x, marks=has_navix if x == "navix" else ())
    for x in jax_suites.LIBRARIES
    if x != "mjlab"  # It cannot be installed beside these, and tests/envs/torch_envs has its tests.
]


@pytest.mark.parametrize("suite", SUITES)
def test_the_listed_ids_are_the_librarys(suite):
    own = set(jax_suites.OptionalSuite(suite)._load().ids())
    if suite == "jaxmarl":
        own = set(sys.modules["jaxmarl"].registered_envs)
    if suite == "craftax":
        source = Path(sys.modules["craftax.craftax_env"].__file__).read_text()
        own = {word for word in source.split('"') if word.endswith("-v1")}
    assert own - {"Falling"} == jax_suites.known_ids(suite).keys()


@pytest.mark.parametrize(
    ("suite", "env_id", "options", "measure"),
    [
        ("jumanji", "Game2048-v1", {}, "highest_tile"),
        ("playground", "PendulumSwingup", {}, None),
        pytest.param("jaxmarl", "HeuristicEnemySMAX", {"scenario": "3m"}, "won", marks=exhaustive),
        pytest.param("brax", "reacher", {"backend": "spring"}, "reward_dist", marks=exhaustive),
        pytest.param("navix", "Navix-DoorKey-8x8-v0", {}, None, marks=[exhaustive, has_navix]),
        pytest.param(
            "craftax", "Craftax-Classic-Symbolic-v1", {}, "Achievements/wake_up", marks=exhaustive
        ),
    ],
)
def test_a_run_logs_the_suites_measures_and_resumes_exactly(suite, env_id, options, measure):
    given = {"backend": suite, "env_kwargs": options, "time_limit": 6, "checkpoint_every": 128}
    whole = sha(train(env_id, out="run", **given))
    logged = rows("run/metrics.csv")[-1]
    assert float(logged["episode_length"]) == 6
    assert measure is None or np.isfinite(float(logged[f"info_{measure}"]))
    lose_the_end("run")
    resumed = jaxrl.resume("run", quiet=True)
    assert sha(resumed) == whole
    assert resumed.summary["versions"][suite][0].isdigit()
    assert list(jaxrl.evaluate("run", episodes=2).lengths) == [6, 6]


def test_a_policy_takes_jumanjis_own_observation_and_obeys_its_mask():
    import jumanji

    given = {"backend": "jumanji", "time_limit": 6, "checkpoint_every": 128}
    policy = jaxrl.load(train("Game2048-v1", **given).path)
    obs = jumanji.make("Game2048-v1").reset(jax.random.PRNGKey(0))[1].observation
    assert [policy.act(obs._replace(action_mask=mask)) for mask in np.eye(4) > 0] == [0, 1, 2, 3]


@exhaustive
@pytest.mark.parametrize("algo", sorted(ALGORITHMS.keys() - {"bc", "gail", "distill", "i2a"}))
def test_each_algorithm_trains_a_population(algo):
    env = (
        ("fast", "brax")
        if algo in ("sac", "td3", "crossq", "flashsac")
        else ("Game2048-v1", "jumanji")
    )
    run = train(env[0], algo, backend=env[1], seeds="0:2", time_limit=6)
    assert sha(run, 0) != sha(run, 1)


@exhaustive
def test_two_devices_give_the_policy_of_one():
    for count in (1, 2):
        given = SMALL | {"steps": 256, "time_limit": 6, "devices": count, "out": count}
        python("-m", "jaxrl", "train", "ppo", "Knapsack-v1", "--backend=jumanji", *flags(given))
    assert len(json.loads(Path("2/summary.json").read_text())["devices"]) == 2
    one, two = (jax.tree.leaves(jaxrl.load(x).params) for x in "12")
    assert max(np.abs(a - b).max() for a, b in zip(one, two, strict=True)) < 1e-4


@pytest.mark.parametrize(
    ("suite", "env_id"),
    [
        ("jumanji", "Maze-v0"),
        ("jaxmarl", "MPE_simple_v3"),
        pytest.param("navix", "Navix-Empty-Random-8x8-v0", marks=has_navix),
        *(
            pytest.param("jaxmarl", env_id, marks=exhaustive)
            for env_id in ("HeuristicEnemySMAX", "overcooked", "overcooked_v2", "jaxnav")
        ),
        pytest.param("jaxmarl", "storm_2p", marks=exhaustive),
    ],
)
def test_a_state_is_drawn(suite, env_id):
    env = make(suite, env_id, **({"random_reset": True} if "overcooked" in env_id else {}))
    (_, states), _ = jax.jit(env.reset)(jax.random.split(jax.random.key(0), 2))
    one, other = (
        env._env.draw_state(jax.tree.map(lambda x, n=n: np.array(x)[n], states)) for n in (0, 1)
    )
    assert one.shape == other.shape == (*one.shape[:2], 3)
    assert (one != other).any()


@pytest.mark.filterwarnings("ignore:os.fork")
def test_playground_is_recorded_in_real_time_and_without_a_traceback():
    assert recorded_fps("PendulumSwingup", "playground") == 50


def test_a_simulation_that_blows_up_ends_with_finite_numbers(monkeypatch):
    from brax import envs

    class Unstable(envs.fast.Fast):
        def step(self, state, action):
            return state.replace(obs=state.obs + jnp.nan, reward=jnp.nan, done=1.0)

    monkeypatch.setitem(envs._envs, "unstable", Unstable)
    env = make("brax", "unstable")
    state, first = env.reset(jax.random.key(0)[None])
    _, last = env.step(state, first, jnp.zeros((1, 1)))
    assert (last.terminated, last.reward, last.obs.tolist()) == (True, 0, first.obs.tolist())


@pytest.mark.parametrize(
    ("suite", "env_id", "options", "message"),
    [
        ("playground", "CheetahRun", {"ctrl_td": 1}, "no option 'ctrl_td'. Did you mean ctrl_dt"),
        ("playground", "CheetahRun", {"impl": "cpp"}, "must be jax or warp"),
        ("playground", "CartpoleBalance", {"vision": True}, "vision = false"),
        ("brax", "ant", {"bakend": "spring"}, "Did you mean backend"),
        ("brax", "fast", {"episode_length": "long"}, "episode_length = 'long'"),
        ("brax", "fast", {"action_repeat": 0}, "action_repeat = 0"),
        ("craftax", "Craftax-Classic-Symbolic-v1", {"day_lenght": 5}, "Did you mean day_length"),
        ("jumanji", "Snake-v1", {"num_row": 5}, "Did you mean num_rows"),
        ("jaxmarl", "MPE_simple_spread_v3", {"num_agent": 5}, "Did you mean num_agents"),
        ("jaxmarl", "SMAX", {"scenario": "3n"}, "'3n' is unknown.* There are: 3m"),
        ("jaxmarl", "JaxRobotarium_rware", {}, "requires the jaxrobotarium package"),
        pytest.param(
            "navix", "Navix-Empty-5x5-v0", {"observation_fn": "rbg"}, "mean rgb", marks=has_navix
        ),
        pytest.param("navix", "Navix-Empty-5x5-v0", {"colour": 1}, "'colour'", marks=has_navix),
    ],
)
def test_a_bad_option_is_named(suite, env_id, options, message):
    with pytest.raises(UsageError, match=message):
        make(suite, env_id, **options)


def test_a_failed_clone_of_a_robot_that_envpool_lacks_is_explained(monkeypatch, tmp_path):
    from mujoco_playground._src import mjx_env

    from jaxrl.envs.jax_suites import menagerie

    Path("git").write_text("#!/bin/sh\nexit 128\n")
    Path("git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(mjx_env, "EXTERNAL_DEPS_PATH", tmp_path / "deps")
    monkeypatch.setattr(menagerie, "_CLONE", tmp_path / "deps/menagerie")
    with pytest.raises(UsageError, match="needs git to clone MuJoCo Menagerie, and the download"):
        jaxrl.train(
            "ppo", lambda: mjx_env.MENAGERIE_PATH / "unitree_go2", backend="playground", out="run"
        )
    assert not Path("run").exists()


def test_a_failed_download_of_levels_is_explained(tmp_path):
    script = """
import jaxrl
try:
    jaxrl.train("ppo", "Sokoban-v0", backend="jumanji")
except jaxrl.UsageError as error:
    print(error)
"""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    assert "needs its levels from Hugging Face" in python("-c", script, env=offline)


def test_importing_jaxmarl_prints_nothing_and_keeps_a_notebooks_streams():
    script = """
import io, sys
from jaxrl.envs import jax_suites
streams = sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
jax_suites.OptionalSuite("jaxmarl")._load()
print(streams == (sys.stdout, sys.stderr), repr(sys.stdout.getvalue()), file=sys.__stdout__)
"""
    assert python("-c", script) == "True ''\n"
