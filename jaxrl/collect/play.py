"""Scores a fixed policy."""

import contextlib
import itertools
from collections.abc import Generator

import jax
import numpy as np
from jax import Array

from jaxrl import xla
from jaxrl.collect.device import DeviceCollector
from jaxrl.collect.host import HostCollector
from jaxrl.errors import DivergenceError
from jaxrl.keys import Purpose, derive
from jaxrl.layout import BY_MEMBER, Layout
from jaxrl.types import Act, DeviceEnv, HostEnv, PyTree, Rollout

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
    stream = rollouts(env, act, initial_carry, params, key, num_envs, _ROLLOUT_LENGTH)
    with contextlib.closing(stream):
        while any(len(done) < share for done, share in zip(played, shares, strict=True)):
            steps, action, *_ = next(stream)
            if len(bad := np.argwhere(~np.isfinite(action))):
                t, i = bad[0, :2]
                seen = np.isfinite(steps.obs[t, i]).all()
                cause = "the policy's action for" if seen else "the observation of"
                raise DivergenceError(f"{cause} env {i} is NaN or infinite")
            for t, i in np.argwhere(steps.game_last[1:]):
                played[i].append((float(steps.score[t + 1, i]), int(steps.length[t + 1, i])))
    kept = [game for done, share in zip(played, shares, strict=True) for game in done[:share]]
    return [score for score, _ in kept], [length for _, length in kept]


def rollouts(
    env: DeviceEnv | HostEnv,
    act: Act,
    initial_carry: PyTree,
    params: PyTree,
    key: Array,
    num_envs: int,
    length: int,
) -> Generator[Rollout, None, None]:
    """One rollout after another, in NumPy, with the keys that training would use."""
    if isinstance(env, DeviceEnv):
        device = DeviceCollector(env, act, initial_carry, num_envs, length)
        state = jax.jit(device.init)(derive(key, Purpose.ENVS))
        collect = xla.compile_for(device.collect, state, params, key)
        for iteration in itertools.count():
            state, rollout = collect(state, params, derive(key, Purpose.ACT, iteration))
            yield jax.device_get(rollout)
    else:
        layout = Layout(xla.local_devices()[:1])
        host = HostCollector(
            env, act, initial_carry, layout, members=1, num_envs=num_envs, length=length
        )
        one = jax.tree.map(lambda x: np.asarray(x)[None], (params, jax.random.key_data(key)))
        host.use(xla.compile_all(*host.lower(params, one[1])[0]))
        playing, (params, roots) = host.start(one[1], 0), layout.put(one, BY_MEMBER)
        with contextlib.closing(playing.envs):
            for iteration in itertools.count():
                rollout = host.collect(playing, params, roots, iteration)
                yield jax.tree.map(lambda x: np.array(x)[0], rollout)
