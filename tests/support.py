"""Short ways to build algorithms, rollouts and runs."""

import csv
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import chex
import imageio_ffmpeg
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ALGORITHMS
from jaxrl.config import fields
from jaxrl.config.fields import parse
from jaxrl.core import combinations
from jaxrl.core.context import AlgorithmContext
from jaxrl.data.fitting import Demonstrations
from jaxrl.engine import step
from jaxrl.errors import ErrorCollector
from jaxrl.planning import request
from jaxrl.planning.experiment import unused_in_all
from jaxrl.planning.population import make_population
from jaxrl.planning.resolve import ConfigResolver, known_settings
from jaxrl.policy import description
from jaxrl.policy.policy import Policy
from jaxrl.spaces import Box, Discrete
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import checkpoints
from jaxrl.testing import rollouts

ROOT = Path(__file__).parent.parent
DISCRETE = EnvSpec(Box((3,)), Discrete(4))
CONTINUOUS = EnvSpec(Box((3,)), Box.bounded((2,), -0.5, 0.5))
SQUASHED = EnvSpec(Box((3,)), Box((2,), low=(-1.0, -1.0), high=(1.0, 1.0), squashed=True))
IMAGES = EnvSpec(Box((2, 36, 40), "uint8", layout="CHW"), Discrete(3))
TWIN_CRITICS = ("sac", "td3", "crossq", "flashsac")  # These take only continuous actions.
NORMALIZE_ALL = {"normalize_obs": True, "normalize_reward": True, "normalize_value": True}
SMALL = {"num_envs": 4, "rollout_length": 16, "minibatches": 2, "epochs": 2, "hidden": 8}
REPLAYING = {"buffer_size": 512, "learning_starts": 0, "batch_size": 16}


def make_algorithm(spec, algo="ppo", platform="cpu", iterations=10, num_envs=4, **values):
    values = {"rollout_length": 8, "hidden": (8,), **REPLAYING, **values}
    context = AlgorithmContext(spec, platform, num_envs, float(iterations))
    if "expert" in known_settings(algo):
        context = dataclasses.replace(context, data=demonstrations(spec))
    if algo == "distill":
        context = dataclasses.replace(context, data=untrained_policy(spec))
    return fields.build(ALGORITHMS[algo], values, context=context).validate()


@functools.cache
def untrained_policy(spec):
    algorithm = make_algorithm(spec)
    described = description.describe("ppo", "CartPole-v1", fields.flatten(algorithm), algorithm)
    return Policy(algorithm.policy_params(start(algorithm)), described)


def write_teacher(env, **given):
    """Saves an untrained policy for an env, and returns its file."""
    experiment = experiment_for(env, **given | ({} if "network" in given else {"hidden": 4}))
    algorithm = experiment.algorithm
    experiment.policy(algorithm.policy_params(start(algorithm))).save("teacher.safetensors")
    return str(Path("teacher.safetensors").absolute())


def demonstrations(spec, length=60, seed=7):
    """Random ones, which obey the spec's masks by allowing everything."""
    rng = np.random.default_rng(seed)
    steps = jax.tree.map(lambda x: x[:, 0], random_steps(rng, length, 1, spec.observation))
    action = jax.tree.map(lambda x: x[:, 0], random_steps(rng, length, 1, spec.action).obs)
    obs = steps.obs | {"action_mask": steps.obs["action_mask"] | 1} if spec.mask else steps.obs
    last = steps.last | (np.arange(length + 1) == length)
    return Demonstrations(obs, action, steps.first, last, steps.terminated)


def write_expert(path, obs, actions, length):
    """Episodes of one length, in the format of Stable-Baselines."""
    starts = np.arange(len(obs)) % length == 0
    np.savez(path, obs=obs, actions=actions, rewards=np.ones(len(obs)), episode_starts=starts)
    return str(Path(path).absolute())


def exhaustive_but(kept, cases):
    """Returns the cases of a test, with all but one marked as exhaustive."""
    return [pytest.param(x, marks=() if x == kept else pytest.mark.exhaustive) for x in cases]


def env_for(algo):
    return "Pendulum-v1" if algo in TWIN_CRITICS else "CartPole-v1"


def needed(algo):
    """An expert or a teacher for CartPole, if the algorithm needs one."""
    if algo == "distill":
        return {"teacher": write_teacher("CartPole-v1")}
    if "expert" not in known_settings(algo):
        return {}
    obs = np.random.default_rng(0).normal(size=(40, 4))
    return {"expert": write_expert("expert.npz", obs, obs[:, 2] > 0, 10)}


def experiment_for(env, algo="ppo", **given):
    choice = request.find_choice(algo, given)
    experiment = ConfigResolver(choice, env).experiment({}, parse(known_settings(choice), given))
    ErrorCollector(experiment.errors + unused_in_all([experiment])).raise_if_any()
    return experiment


def small(algo, generator=None):
    """Sizes for a short run."""
    inner = {"gail": generator or "trpo", "i2a": "a2c"}.get(algo, algo)
    return known_to(inner, SMALL | REPLAYING)


def twin_sizes(algo, width, batch_size):
    """Small networks for `TWIN_CRITICS`. FlashSAC's blocks are far larger than layers."""
    if algo == "flashsac":
        return {"hidden": (width // 2,), "value_bins": 51, "batch_size": batch_size}
    return {"hidden": (width, width), "batch_size": batch_size}


def known_to(algo, values):
    return {name: x for name, x in values.items() if name in known_settings(algo)}


def random_steps(rng, length, num_envs, space=DISCRETE.observation, ends=0.2, team=()):
    return rollouts.random_steps(rng, length, num_envs, space, ends, team)


random_rollout = jax.jit(rollouts.random_rollout, static_argnames=("seed", "ends"))


@jax.jit
def start(algorithm, seed=0):
    return combinations.as_learner(algorithm).init(jax.random.key(seed))


@jax.jit
def learn(algorithm, state, rollout, iteration=0):
    """Returns the algorithm's state and its metrics after one update."""
    state = step.LearningState(state, {})
    state, metrics = step.learn(algorithm, state, jax.random.key(1), rollout, jnp.int32(iteration))
    return state.algorithm, metrics


def train(env="CartPole-v1", algo="ppo", **given):
    values = {**small(algo, given.get("generator")), "steps": 256, **given}
    if "minibatch_size" in given:
        del values["minibatches"]
    return jaxrl.train(algo, env, quiet=True, **values)


def population_for(env="CartPole-v1", stored=None, algo="ppo", **given):
    resolver = ConfigResolver(algo, env)
    return make_population(
        resolver, *(parse(resolver.declarations, x) for x in (stored or {}, given))
    )


def assert_same_policy(a, b):
    """To rounding: Adam turns a tiny difference between small gradients into a larger one."""
    chex.assert_trees_all_close(a.params, b.params, atol=2e-5, rtol=1e-4)


def sha(run, member=0):
    return run.summary["members"][member]["params_sha256"]


def rows(path):
    lines = [line for line in Path(path).read_text().splitlines() if not line.startswith("#")]
    return list(csv.DictReader(lines))


def lose_the_end(run):
    """Leaves the folder as a kill just before the last checkpoint would."""
    shutil.rmtree(checkpoints.saved(Path(run, "checkpoints"))[-1])
    with Path(run, "metrics.csv").open("a") as file:
        file.write("999,0,half a ro")


def untimed_metrics(run):
    timed = ("seconds", "steps_per_second")
    return [
        {k: x for k, x in row.items() if k not in timed} for row in rows(Path(run, "metrics.csv"))
    ]


def flags(values):
    return [f"--{name}" if x is True else f"--{name}={x}" for name, x in values.items()]


def python(*words, **options):
    """Runs a child interpreter, which must succeed, and returns what it printed."""
    child = subprocess.run(
        [sys.executable, *map(str, words)], capture_output=True, text=True, **options
    )
    assert child.returncode == 0, child.stderr
    return child.stdout


def recorded_fps(env, backend, *flags):
    """Records a MuJoCo env in a child without a display, which must print no traceback."""
    plain = {name: x for name, x in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    context = "from mujoco.egl import GLContext; GLContext(1, 1).free()"
    if subprocess.run([sys.executable, "-c", context], capture_output=True).returncode:
        pytest.skip("this machine has no driver for EGL")
    train(env, backend=backend, steps=64, out="run")
    command = [sys.executable, "-m", "jaxrl", "record", "run", "--video=a.mp4", "--max-steps=2"]
    child = subprocess.run([*command, *flags], capture_output=True, text=True, env=plain)
    assert (child.returncode, "Traceback" in child.stderr) == (0, False), child.stderr
    return next(imageio_ffmpeg.read_frames("a.mp4"))["fps"]
