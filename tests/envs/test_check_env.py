"""`check_env` passes the built-in envs, and names what is wrong with each broken one."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import EnvStep, UsageError
from jaxrl.spaces import Box, Discrete
from jaxrl.testing import check_env
from tests import teams, toys
from tests.envs.examples import Clock, Clocks, HostClock, RunningClocks, clock_with, suite_of


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"backend": "gymnax", "time_limit": 9}),
        ("Pendulum-v1", {"backend": "envpool", "time_limit": 9, "env_groups": 2}),
        ("Pendulum-v1", {"backend": "gymnasium", "time_limit": 9, "frame_stack": 2}),
        ("TicTacToe-v1", {}),
        (toys.Masked, {"env_kwargs": {"how": "method"}}),  # It raises on a masked action.
        (teams.Parallel, {}),
        ("host-clock", {"backend": Clocks()}),
        slow("Beacon-jaxrl", {}),
        slow("PredatorPrey-jaxrl", {}),
        slow("Breakout-MinAtar", {}),
        slow("Pong-v5", {}),
    ],
)
def test_a_sound_env_passes(env, settings):
    assert check_env(env, steps=30, **settings) is None


class KeepsStateInPython(Clock):
    counter = itertools.count()

    def observe(self, time):
        return time[None] + next(self.counter)


def dividing_reward(self, key, time, action):
    return time + 1, EnvStep(self.observe(time), reward=1 / (time - 1))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (clock_with(observation_space=Box((2,))), r"has shape \(1,\), but it must have shape"),
        (
            clock_with(observe=lambda self, time: jnp.sqrt(1.0 - time)[None]),
            "env 0, at its step 2: the observation is NaN or infinite",
        ),
        (clock_with(step=dividing_reward), "at its step 2: the reward is NaN or infinite"),
        (
            clock_with(observation_space=Discrete(3), observe=lambda self, time: time),
            "at its step 3: the observation is outside its space, 0 to 2",
        ),
        (KeepsStateInPython(), "obs differs between two runs with the same seed"),
    ],
)
def test_a_broken_jax_env_fails(env, message):
    with pytest.raises(UsageError, match=message):
        check_env(env, steps=8)


def changing(**changes):
    """Returns a `recv` that applies a function to each of some fields of its timestep."""

    def recv(self, group):
        timestep = RunningClocks.recv(self, group)
        return timestep._replace(**{n: f(getattr(timestep, n)) for n, f in changes.items()})

    return {"recv": recv}


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (changing(obs=lambda x: x + np.random.default_rng().random(1, "float32")), "obs differs"),
        (changing(obs=np.float64), "the observation is float64 of shape"),
        (changing(reward=lambda x: x[:2]), r"the rewards of 4 envs have shape \(2,\)"),
        (changing(reward=np.ones_like), "at its step 4: a reset step has a reward"),
        (changing(first=np.zeros_like), "at its step 4: first must be set after a last step"),
        (changing(length=lambda x: 2 * x), "at its step 2: it outlasts time_limit = 3"),
        ({"recv": lambda self, group: (0, 0)}, "gave tuple, not a timestep"),
        ({"__init__": lambda self, env, size: None}, "start has no first"),
    ],
)
def test_a_broken_host_env_fails(methods, message):
    running = type("Running", (RunningClocks,), methods)
    broken = type("Broken", (HostClock,), {"start": lambda self, keys: running(self, 4)})
    with pytest.raises(UsageError, match=message):
        check_env("clock", backend=suite_of(broken), steps=8, time_limit=3)
