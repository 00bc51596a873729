"""Envs and a suite that use only public names. All pay `pay` per step, and observe the time."""

import jax.numpy as jnp
import numpy as np

import jaxrl
from jaxrl.spaces import Box, Discrete


class Clock(jaxrl.JaxEnv):
    observation_space = Box((1,))
    action_space = Discrete(2)
    time_limit = 3

    def __init__(self, pay=1.0, terminal_at=99):
        self.pay = pay
        self.terminal_at = terminal_at

    def reset(self, key):
        return 0, self.observe(jnp.int32(0))

    def step(self, key, time, action):
        time = time + 1
        ended = time >= self.terminal_at
        return time, jaxrl.EnvStep(self.observe(time), self.pay, ended, info={"a": {"time": time}})

    def observe(self, time):
        return time[None]


class HostClock(jaxrl.HostEnv):
    def __init__(self, context, pay=1.0):
        self.builder = context.timestep_builder(Box((1,)), Discrete(2), time_limit=3)
        self.spec = self.builder.spec
        self.info_keys = self.builder.info_keys
        self.pay = pay

    def start(self, keys):
        return RunningClocks(self, keys.shape[1])


class RunningClocks:
    def __init__(self, env, size):
        self.env = env
        self.time = np.zeros(size)
        self.latest = env.builder.first(self.time[:, None])
        self.first = [self.latest]

    def send(self, group, action):
        self.time = np.where(self.latest.last, 0, self.time + 1)

    def recv(self, group):
        step = jaxrl.EnvStep(self.time[:, None], self.env.pay, info={"a": {"time": self.time}})
        self.latest = self.env.builder.next(self.latest, step)
        return self.latest

    def close(self):
        pass


class Clocks(jaxrl.EnvSuite):
    name = "clocks"

    def ids(self):
        return ["clock", "host-clock", "CartPole-v1"]

    def make(self, env_id, options, context):
        return HostClock(context, **options) if env_id == "host-clock" else Clock(**options)


def suite_of(make, **attributes):
    """Returns a suite like `Clocks` whose envs are `make(context)`."""
    methods = {"make": lambda self, env_id, options, context: make(context)}
    return type("Other", (Clocks,), methods | attributes)()


def clock_with(**attributes):
    """Returns a `Clock` with some attributes and methods replaced."""
    return type("Changed", (Clock,), attributes)()
