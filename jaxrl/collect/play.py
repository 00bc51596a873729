"""Scores a fixed policy."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl.collect.device import DeviceCollector
from jaxrl.collect.host import HostCollector
from jaxrl.keys import Purpose, derive
from jaxrl.types import Act, DeviceEnv, HostEnv, PyTree
from jaxrl.xla import compile_for

_ROLLOUT_LENGTH = 64


def play(
    env: DeviceEnv | HostEnv,
    act: Act,
    initial_carry: PyTree,
    params: PyTree,
    key: Array,
    *,
    num_envs: int,
    games: int,
) -> tuple[list[float], list[int]]:
    """The scores and lengths of `games` whole games.

    Each env plays a share that is fixed beforehand. Taking the first games to end would favour
    short ones.
    """
    shares = [len(range(i, games, num_envs)) for i in range(num_envs)]
    played: list[list[tuple[float, int]]] = [[] for _ in shares]
    arguments = (act, initial_carry, num_envs, _ROLLOUT_LENGTH)
    state: PyTree
    collect: Any
    with contextlib.ExitStack() as stack:
        if isinstance(env, DeviceEnv):
            device = DeviceCollector(env, *arguments)
            state = jax.jit(device.init)(derive(key, Purpose.ENVS))
            collect = compile_for(device.collect, state, params, key)
        else:
            stack.callback(env.close)
            host = HostCollector(env, *arguments)
            state = host.init(derive(key, Purpose.ENVS))
            host.compile(state, params, key)
            collect = host.collect
        iteration = 0
        while any(len(done) < share for done, share in zip(played, shares, strict=True)):
            state, rollout = collect(state, params, derive(key, Purpose.ACT, iteration))
            steps = jax.device_get(rollout.steps._replace(obs=None))
            for t, i in np.argwhere(steps.game_last[1:]):
                played[i].append((float(steps.score[t + 1, i]), int(steps.length[t + 1, i])))
            iteration += 1
    kept = [game for done, share in zip(played, shares, strict=True) for game in done[:share]]
    return [score for score, _ in kept], [length for _, length in kept]
