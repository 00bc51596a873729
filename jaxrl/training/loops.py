"""Runs a chunk of iterations: as one compiled call on device envs, or from the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import jax
import numpy as np
from jax import Array

from jaxrl.collect.device import DeviceCollector
from jaxrl.collect.host import Game, HostCollector
from jaxrl.keys import Purpose, derive
from jaxrl.training.iteration import Training, absorb, begin
from jaxrl.types import Agent, DeviceEnv, HostEnv, Rollout
from jaxrl.xla import compile_for

Restore = Callable[[Training], Training]


class Loop(Protocol):
    """Holds the training state, and moves it on without waiting for the device."""

    state: Training

    def start(self, iteration: int, restore: Restore | None) -> None:
        """Starts the envs and compiles. `restore` turns the state's shapes into a saved state."""

    def advance(self, start: int, stop: int) -> None: ...

    def finished_games(self) -> list[Game]:
        """The games that the host has seen end since the last call."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class DeviceProgram:
    """Training on a device env, as pure functions."""

    env: DeviceEnv

    def init(self, agent: Agent, key: Array) -> Training:
        collector = self._collector(agent)
        envs = collector.init(derive(key, Purpose.ENVS))
        rollout = jax.eval_shape(collector.collect, envs, _params_shape(agent, key), key)[1]
        return begin(agent, key, envs, rollout)

    def chunk(self, agent: Agent, key: Array, state: Training, bounds: Array) -> Training:
        """Iterations `bounds[0]` to `bounds[1]`. Traced bounds let all chunks share a program."""

        def iterate(iteration: Array, state: Training) -> Training:
            act_key = derive(key, Purpose.ACT, iteration)
            envs, rollout = self._collector(agent).collect(state.collector, state.params, act_key)
            return absorb(agent, key, state._replace(collector=envs), rollout, iteration)

        return jax.lax.fori_loop(bounds[0], bounds[1], iterate, state)

    def _collector(self, agent: Agent) -> DeviceCollector:
        sizes = agent.job.num_envs, agent.rollout_length
        return DeviceCollector(self.env, agent.act, agent.initial_carry(), *sizes)


class DeviceLoop:
    state: Training

    def __init__(self, agent: Agent, env: DeviceEnv, key: Array) -> None:
        self._program = DeviceProgram(env)
        self._fixed = (jax.device_put(agent), key)

    def start(self, iteration: int, restore: Restore | None) -> None:
        init = compile_for(self._program.init, *self._fixed)
        self.state = restore(init.out_info) if restore else init(*self._fixed)
        bounds = np.zeros(2, np.int32)
        self._chunk = compile_for(self._program.chunk, *self._fixed, self.state, bounds, donate=2)

    def advance(self, start: int, stop: int) -> None:
        bounds = jax.device_put(np.array([start, stop], np.int32))
        self.state = self._chunk(*self._fixed, self.state, bounds)

    def finished_games(self) -> list[Game]:
        return []

    def close(self) -> None:
        """Device envs hold nothing to release."""


class HostLoop:
    state: Training

    def __init__(self, agent: Agent, env: HostEnv, key: Array) -> None:
        sizes = agent.job.num_envs, agent.rollout_length
        self._collector = HostCollector(env, agent.act, agent.initial_carry(), *sizes)
        self._agent, self._env, self._key = jax.device_put(agent), env, key

    def start(self, iteration: int, restore: Restore | None) -> None:
        agent, key = self._agent, self._key
        self._envs = self._collector.init(derive(key, Purpose.ENVS, iteration))
        rollout = self._collector.compile(self._envs, _params_shape(agent, key), key)
        init = compile_for(lambda agent, key: begin(agent, key, None, rollout), agent, key)
        self.state = restore(init.out_info) if restore else init(agent, key)
        self._act_key = compile_for(_act_key, key, self.state.report.iteration)
        self._learn = compile_for(learn_on_host, agent, key, self.state, rollout, donate=2)

    def advance(self, start: int, stop: int) -> None:
        for _ in range(start, stop):
            key = self._act_key(self._key, self.state.report.iteration)
            self._envs, rollout = self._collector.collect(self._envs, self.state.params, key)
            self.state = self._learn(self._agent, self._key, self.state, rollout)
            del rollout  # or two would be in memory during the next collection

    def finished_games(self) -> list[Game]:
        games, self._collector.games = self._collector.games, []
        return games

    def close(self) -> None:
        self._env.close()


def make_loop(agent: Agent, env: DeviceEnv | HostEnv, key: Array) -> Loop:
    return DeviceLoop(agent, env, key) if isinstance(env, DeviceEnv) else HostLoop(agent, env, key)


def learn_on_host(agent: Agent, key: Array, state: Training, rollout: Rollout) -> Training:
    return absorb(agent, key, state, rollout, state.report.iteration)


def _act_key(key: Array, iteration: Array) -> Array:
    return derive(key, Purpose.ACT, iteration)


def _params_shape(agent: Agent, key: Array) -> object:
    return jax.eval_shape(lambda: agent.acting(agent.init(key), jax.numpy.int32(0)))
