"""The programs that accelerators would run, checked without one."""

import re

import jax
import numpy as np
import pytest

from jaxrl.core import keys
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import DeviceMesh
from jaxrl.training.loops import make_loop
from tests.support import experiment_for

PLATFORMS = pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])


def plan_on(backend, env, **values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "platform", lambda: backend)
        return experiment_for(env, **values)


def lowered(platform, experiment, members=1, early=False):
    """The text of each program that trains `members` copies of the plan, by name."""

    def lower(function, *examples, **options):
        return jax.jit(function, **options).trace(*examples).lower(lowering_platforms=(platform,))

    agents = jax.tree.map(lambda x: np.full(members, x, np.float32), experiment.algorithm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "lower", lower)
        patch.setattr(xla, "platform", lambda: experiment.algorithm.context.platform)
        loop = make_loop(
            experiment.env,
            DeviceMesh(jax.devices()[:1]),
            (agents, keys.roots([0] * members), experiment.algorithm.context.expert),
            early,
        )
    texts = [program.as_text() for program in loop.lowered]
    return {re.search(r"module @jit_(\w+)", text)[1]: text for text in texts}


def convolution_dtypes(text):
    return set(re.findall(r"stablehlo\.convolution.*-> tensor<[\dx]+(\w+)>", text))


@PLATFORMS
@pytest.mark.parametrize(
    ("env", "members", "dtypes"),
    [("Pong-v5", 1, {"bf16"}), ("Pong-v5", 2, {"bf16"}), ("HalfCheetah-v4", 2, set())],
)
def test_the_host_path_lowers(backend, platform, env, members, dtypes):
    experiment = plan_on(backend, env, num_envs=32)
    assert experiment.env.groups == 2
    programs = lowered(platform, experiment, members)
    assert convolution_dtypes(programs["step"]) == convolution_dtypes(programs["learn"]) == dtypes
    assert "optimization_barrier" not in programs["learn"]


def test_the_compiled_rollout_of_the_main_job_lowers_for_cuda(monkeypatch):
    experiment = plan_on("gpu", "Pong-v5", num_envs=4, env_groups=2, env_loop="compiled")
    rollouts = []
    monkeypatch.setattr(xla, "compile_uncached", rollouts.append)
    programs = lowered("cuda", experiment, early=True)
    (text,) = (program.as_text() for program in rollouts)
    calls = re.findall(r"custom_call @\w+_(\d+)_(send|recv)", text)
    assert len(set(calls)) == 4, "each of two pools has a send and a recv"
    assert convolution_dtypes(text) == {"bf16"}
    assert "callback" not in text
    assert not any("_recv" in text for text in programs.values()), "these can be cached"


@PLATFORMS
@pytest.mark.parametrize(
    ("env", "env_kwargs", "dtypes"),
    [
        ("Pendulum-v1", {}, set()),
        ("Breakout-MinAtar", {}, set()),
        ("Pong-misc", {"height": 40}, {"bf16"}),
    ],
)
def test_the_device_path_lowers(backend, platform, env, env_kwargs, dtypes):
    text = lowered(platform, plan_on(backend, env, env_kwargs=env_kwargs), members=2)["chunk"]
    assert convolution_dtypes(text) == dtypes
    assert "callback" not in text


@PLATFORMS
def test_pooling_and_a_memory_lower(backend, platform):
    experiment = plan_on(backend, "Breakout-MinAtar", encoder="impala", core="ln-lstm")
    assert convolution_dtypes(lowered(platform, experiment)["chunk"]) == {"bf16"}


@pytest.mark.slow
@PLATFORMS
@pytest.mark.parametrize(
    ("env", "values"),
    [
        ("PredatorPrey-jaxrl", {"communication": "map", "reconstruction": True}),
        ("Beacon-jaxrl", {}),
        ("Breakout-MinAtar", {"algo": "i2a"}),
    ],
)
def test_teams_structured_actions_and_imagination_lower(backend, platform, env, values):
    assert "callback" not in lowered(platform, plan_on(backend, env, **values))["chunk"]


def test_a_budget_a_hundred_times_larger_runs_the_same_program():
    def program(steps):
        return lowered("cpu", experiment_for("CartPole-v1", steps=steps))

    assert program(10**5) == program(10**7)


def test_a_cpu_draws_the_same_random_bits_without_a_loop():
    def draw(key):
        return jax.random.normal(jax.random.split(key)[1], (5,))

    key = jax.random.key(3)
    np.testing.assert_array_equal(xla.compile_for(draw, key)(key), draw(key))
    assert "while" not in xla.lower(draw, key).as_text()
    assert "while" in jax.jit(draw).lower(key).as_text(), "JAX no longer needs the other rule"
