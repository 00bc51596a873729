"""What the programs would launch on an H100, by XLA's own compiler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxrl.algorithms.presets import EnvKind, preset
from tests.support import ROOT, flags, needed, python

pytestmark = pytest.mark.gpu_compile
SCRIPT = ROOT / "benchmarks/gpu_compile.py"
AS_FOR_USERS = {name: x for name, x in os.environ.items() if name != "XLA_FLAGS"}
OWN_ENV = """
import jax
import jax.numpy as jnp
import jaxrl
from jaxrl.spaces import Box, Discrete

class Slow(jaxrl.JaxEnv):
    '''Its reset takes a hundred steps of work, as a robot's does.'''

    observation_space = Box((8,))
    action_space = Discrete(2)
    time_limit = 50
    expensive_reset = True

    def reset(self, key):
        settle = lambda _, x: jnp.tanh(x @ jnp.ones((8, 8)))
        x = jax.lax.fori_loop(0, 100, settle, jax.random.normal(key, (8,)))
        return x, x

    def step(self, key, x, action):
        return x + action, jaxrl.EnvStep(x, x[0], x[0] > 9)

class Faulty(Slow):
    expensive_reset = False

    def reset(self, key):
        return jnp.zeros((128, 256)), jnp.zeros(8)

    def step(self, key, x, action):
        x = jax.lax.while_loop(lambda x: x.sum() < action, lambda x: x + 1, x).T.reshape(x.shape)
        return x, jaxrl.EnvStep(jnp.sort(x[0])[:8], x[0, 0], False)
"""


def printed(command):
    return python(SCRIPT, *command.split(), env=AS_FOR_USERS)


def counts(command):
    return json.loads(printed(f"{command} --json"))


# A chunk waits once in each iteration, to learn whether it is done. Off-policy algorithms wait
# twice more, however many gradient steps they take, and TRPO once for each try of its line search.
# The launches are a little above those of jax 0.10, whose conditionals copy more than 0.11's.
@pytest.mark.parametrize(
    ("command", "syncs", "launches"),
    [
        ("ppo CartPole-v1 --num-envs 2048", 1, 3450),
        ("ppo CartPole-v1 --seeds 0:16 --target-kl 0.02", 1, 4300),
        ("ppo Pendulum-v1 --core lstm", 1, None),
        ("ppo Breakout-MinAtar", 1, 6400),
        ("ppo PredatorPrey-jaxrl", 1, None),
        ("a2c CartPole-v1", 1, 480),
        ("trpo CartPole-v1", 2, 5000),
        ("acer CartPole-v1", 3, 850),
        ("pqn CartPole-v1", 1, 2100),
        ("dqn CartPole-v1 --prioritized", 3, 1650),
        ("sac Pendulum-v1", 3, 3750),
        ("td3 Pendulum-v1", 3, 5850),
        ("crossq Pendulum-v1", 3, 7050),
        ("rainbow CartPole-v1", 3, None),
        ("flashsac Pendulum-v1", 3, None),
        ("bc CartPole-v1", 1, None),
        ("gail CartPole-v1", 4, None),
        ("distill CartPole-v1", 1, None),
    ],
)
def test_a_small_device_env_runs_in_graphs_without_sorts_or_large_copies(command, syncs, launches):
    found = counts(" ".join([command, *flags(needed(command.split()[0]))]))
    assert (found["syncs"], found["sorts"], found["large_copies"]) == (syncs, 0, 0)
    assert found["outside_graphs"] <= 0.02 * found["launches"]
    assert launches is None or found["launches"] <= launches


@pytest.mark.parametrize(
    ("command", "syncs"),
    [
        ("dqn Pong-v5 --prioritized", 2),
        ("sac HalfCheetah-v4", 2),
        ("ppo Beacon-jaxrl", 1),
        ("ppo LunarLander-v3 --backend envpool --env-loop stepwise --env-groups 2", 2 * 128),
        ("a2c CartPole-v1 --backend gymnasium --rollout-length 8", 8),
    ],
)
def test_host_envs_and_convolutions_add_no_sync_sort_or_large_copy(command, syncs):
    found = counts(command)
    assert (found["syncs"], found["sorts"], found["large_copies"]) == (syncs, 0, 0)


def test_imagination_makes_one_large_copy_to_order_its_rollouts():
    found = counts("i2a Breakout-MinAtar")
    assert (found["syncs"], found["sorts"], found["large_copies"]) == (1, 0, 1)


def test_the_main_job_never_waits():
    found = counts("ppo Pong-v5 num_envs=64")
    assert (found["syncs"], found["sorts"], found["large_copies"]) == (0, 0, 0)
    steps = 64 * preset("ppo", EnvKind("atari", "Pong-v5"))["rollout_length"]
    assert found["programs"]["train_step"]["launches"] / steps <= 1500 / 1024
    assert found["launches"] == sum(x["launches"] for x in found["programs"].values())


def test_costly_resets_neither_sort_nor_copy_a_populations_envs():
    Path("own.py").write_text(OWN_ENV)
    text = printed("ppo own.py:Slow --num-envs 2048 --seeds 0:2 --rollout-length 16")
    assert text.count("loop of 100 at ") == 2, "one for all envs at once, and one for a few"
    assert "sort" not in text
    assert "copy" not in text


def test_an_envs_own_sync_sort_and_large_copy_are_listed_with_their_lines():
    Path("own.py").write_text(OWN_ENV)
    lines = printed("ppo own.py:Faulty --num-envs 128").splitlines()
    for what in ("loop of unknown length", "- sort of"):
        assert any(what in line and "own.py:" in line for line in lines), what
    assert any("- copy of f32[128,128,256], 17 MB" in line for line in lines)


def test_with_the_graph_options_a_chunk_never_waits():
    assert counts("ppo CartPole-v1 --graphs")["syncs"] == 0


def test_a_wrong_setting_is_one_line():
    command = [sys.executable, SCRIPT, "ppo", "CartPole-v1", "--num-env", "4"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert (child.returncode, child.stderr.count("\n")) == (2, 1)
    assert "--num-envs" in child.stderr
