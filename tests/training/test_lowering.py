"""The programs that accelerators would run, checked without one."""

import contextlib
import re

import jax
import jax.numpy as jnp
import pytest

from jaxrl.collect.host import HostCollector, Rows
from jaxrl.training.iteration import begin
from jaxrl.training.loops import DeviceProgram, learn_on_host
from jaxrl.types import Rollout
from tests.support import plan_for

PLATFORMS = pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
KEY = jax.random.key(0)


def plan_on(backend, env, **values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        return plan_for(env, **values)


def lowered(platform, function, *arguments, donate=()):
    jitted = jax.jit(function, donate_argnums=donate)
    exported = jax.export.export(jitted, platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    return exported.mlir_module()


def convolution_dtypes(text):
    return set(re.findall(r"stablehlo\.convolution.*-> tensor<[\dx]+(\w+)>", text))


def chunk_of(plan):
    program = DeviceProgram(plan.env)
    state = jax.eval_shape(program.init, plan.agent, KEY)
    return program.chunk, plan.agent, KEY, state, jnp.zeros(2, "int32")


@PLATFORMS
@pytest.mark.parametrize(("env", "dtypes"), [("Pong-v5", {"bf16"}), ("HalfCheetah-v4", set())])
def test_the_host_path_lowers(backend, platform, env, dtypes):
    plan = plan_on(backend, env, num_envs=4, env_groups=2)
    agent = plan.agent
    collector = HostCollector(plan.env, agent.act, (), 4, agent.rollout_length)
    with contextlib.closing(plan.env):
        envs = collector.init(KEY)
    params, recorder = jax.eval_shape(agent.init, KEY).params, collector.recorder
    tape = jax.eval_shape(recorder.begin, envs, params, KEY)
    rollout = Rollout(jax.eval_shape(Rows.unpack, tape.rows), tape.action, tape.extras, ())
    state = jax.eval_shape(lambda: begin(agent, KEY, None, rollout))

    lowered(platform, recorder.begin, envs, params, KEY)
    lowered(platform, recorder.finish, tape, envs.waiting, donate=0)
    lowered(platform, agent.init, KEY)
    act = lowered(platform, recorder.step, tape, params, envs.waiting[0], donate=0)
    learn = lowered(platform, learn_on_host, agent, KEY, state, rollout, donate=2)
    assert convolution_dtypes(act) == convolution_dtypes(learn) == dtypes
    assert "optimization_barrier" not in learn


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
    text = lowered(platform, *chunk_of(plan_on(backend, env, env_kwargs=env_kwargs)), donate=2)
    assert convolution_dtypes(text) == dtypes
    assert "callback" not in text


def test_a_budget_a_hundred_times_larger_runs_the_same_program():
    def program(steps):
        chunk, *arguments = chunk_of(plan_for("CartPole-v1", steps=steps))
        return jax.jit(chunk).lower(*arguments).as_text()

    assert program(10**5) == program(10**7)
