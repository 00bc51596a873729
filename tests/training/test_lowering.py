"""The programs that accelerators would run, checked without one."""

import re

import jax
import numpy as np
import pytest

from jaxrl.core import keys
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import DeviceMesh
from jaxrl.training.loops import FixedInputs, make_loop
from tests.support import experiment_for

PLATFORMS = pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])


def experiment_on(backend, env, **values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "platform", lambda: backend)
        return experiment_for(env, **values)


def lowered(platform, experiment, members=1, early=False):
    """Returns the text of each program that trains `members` copies of the experiment, by name."""

    def lower(function, *examples, **options):
        return jax.jit(function, **options).trace(*examples).lower(lowering_platforms=(platform,))

    algorithms = jax.tree.map(lambda x: np.full(members, x, np.float32), experiment.algorithm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xla, "lower", lower)
        patch.setattr(xla, "platform", lambda: experiment.algorithm.context.platform)
        loop = make_loop(
            experiment.env,
            DeviceMesh(jax.devices()[:1]),
            FixedInputs(algorithms, keys.roots([0] * members), experiment.algorithm.context.data),
            early,
        )
    texts = [program.as_text() for program in loop.lowered]
    return {re.search(r"module @jit_(\w+)", text)[1]: text for text in texts}


def convolution_dtypes(text):
    return set(re.findall(r"stablehlo\.convolution.*-> tensor<[\dx]+(\w+)>", text))


@pytest.mark.slow
@PLATFORMS
@pytest.mark.parametrize(
    ("env", "members", "dtypes"),
    [("Pong-v5", 1, {"bf16"}), ("Pong-v5", 2, {"bf16"}), ("HalfCheetah-v4", 2, set())],
)
def test_the_host_path_lowers(backend, platform, env, members, dtypes):
    experiment = experiment_on(backend, env, num_envs=32)
    assert experiment.env.groups == 2
    programs = lowered(platform, experiment, members)
    assert (
        convolution_dtypes(programs["step"]) == convolution_dtypes(programs["train_step"]) == dtypes
    )
    assert "optimization_barrier" not in programs["train_step"]


@pytest.mark.slow
def test_the_compiled_random_rollout_pong_lowers_for_cuda(monkeypatch):
    experiment = experiment_on("gpu", "Pong-v5", num_envs=4, env_groups=2, env_loop="compiled")
    rollouts = []
    monkeypatch.setattr(xla, "compile_uncached", rollouts.append)
    programs = lowered("cuda", experiment, early=True)
    (text,) = (program.as_text() for program in rollouts)
    calls = re.findall(r"custom_call @\w+_(\d+)_(send|recv)", text)
    assert len(set(calls)) == 4, "each of two pools has a send and a recv"
    assert convolution_dtypes(text) == {"bf16"}
    assert "callback" not in text
    assert not any("_recv" in text for text in programs.values()), "these can be cached"


@pytest.mark.slow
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
    text = lowered(platform, experiment_on(backend, env, env_kwargs=env_kwargs), members=2)["chunk"]
    assert convolution_dtypes(text) == dtypes
    assert "callback" not in text


@pytest.mark.slow
@PLATFORMS
def test_pooling_and_a_recurrent_core_lower(backend, platform):
    experiment = experiment_on(backend, "Breakout-MinAtar", encoder="impala", core="ln-lstm")
    assert convolution_dtypes(lowered(platform, experiment)["chunk"]) == {"bf16"}


@pytest.mark.exhaustive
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
    assert "callback" not in lowered(platform, experiment_on(backend, env, **values))["chunk"]


def test_a_budget_a_hundred_times_larger_runs_the_same_program():
    def program(steps):
        return lowered("cpu", experiment_for("CartPole-v1", steps=steps))

    assert program(10**5) == program(10**7)
