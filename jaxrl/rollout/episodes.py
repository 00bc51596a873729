"""Plays and scores fixed policies."""

import contextlib
import itertools
from collections.abc import Callable, Generator
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from jaxrl.core import keys
from jaxrl.core.context import Act
from jaxrl.core.env import DeviceEnv, HostEnv, info_columns
from jaxrl.core.keys import Purpose, derive
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import PyTree
from jaxrl.rollout import env_loops
from jaxrl.rollout.device import DeviceCollector
from jaxrl.rollout.host import HostCollector
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import BY_MEMBER, SHARED, DeviceMesh, shapes


class EvalRunner:
    """Programs with which `members` policies each play in their own envs, on one local device.

    `like` has the shapes of one member's parameters. All else has a leading member axis.
    """

    def __init__(
        self,
        env: DeviceEnv | HostEnv,
        act: Act,
        initial_carry: PyTree,
        like: PyTree,
        *,
        num_envs: int,
        members: int = 1,
        length: int = 64,
    ) -> None:
        self.env, self.num_envs, self.members = env, num_envs, members
        self._mesh = mesh = DeviceMesh(xla.local_devices()[:1])
        self._host: HostCollector | None = None
        roots = np.zeros((members, 2), np.uint32)
        if not isinstance(env, DeviceEnv):
            sizes = {"members": members, "num_envs": num_envs, "length": length}
            self._host = env_loops.for_playing(env)(env, act, initial_carry, like, mesh, **sizes)
            self._host.use(xla.compile_all(*self._host.lower()))
            return
        device = DeviceCollector(env, act, initial_carry, num_envs, length)

        def begin(root: Array) -> tuple[PyTree]:
            return (device.init(derive(jax.random.wrap_key_data(root), Purpose.ENVS)),)

        def collect(
            state: PyTree, params: PyTree, root: Array, number: Array
        ) -> tuple[PyTree, ...]:
            key = derive(jax.random.wrap_key_data(root), Purpose.ACT, number)
            return device.collect(state, params, key)

        first = mesh.lower(begin, (roots, BY_MEMBER), out=(BY_MEMBER,))
        own = [(x, BY_MEMBER) for x in (first.out_info[0], shapes(like, members), roots)]
        later = mesh.lower(collect, *own, (np.int32(0), SHARED), out=(BY_MEMBER, BY_MEMBER))
        self._begin, self._collect = xla.compile_all(first, later)

    def rollouts(
        self, params: PyTree, roots: np.ndarray, attempt: int = 0
    ) -> Generator[Rollout, None, None]:
        """One rollout after another, with the keys that training would make of `roots`.

        They are in NumPy but for the observations, which stay on the device until the next
        rollout overwrites them. A later `attempt` has other keys.
        """
        if attempt:
            roots = keys.derived(roots, Purpose.EVALUATE, attempt)
        params, own_roots = self._mesh.put((params, roots), BY_MEMBER)
        if self._host:
            playing = self._host.start(roots, 0)
            with contextlib.closing(playing):
                for number in itertools.count():
                    yield _fetched(self._host.collect(playing, params, own_roots, number))
        else:
            (state,) = self._begin(own_roots)
            for number in itertools.count():
                state, rollout = self._collect(state, params, own_roots, np.int32(number))
                yield _fetched(rollout)


def _fetched(rollout: Rollout) -> Rollout:
    small = jax.tree.map(np.array, rollout._replace(steps=rollout.steps._replace(obs=None)))
    return small._replace(steps=small.steps._replace(obs=rollout.steps.obs))


@dataclass(frozen=True)
class Scores:
    """Each member's games, in the order of their envs."""

    returns: np.ndarray  # [M, games]; NaN for a member with a fault
    lengths: np.ndarray
    info: np.ndarray  # [M, games, keys]
    cut: np.ndarray  # [M]: how many games met the cap on their steps
    faults: dict[int, str]


def play(
    player: EvalRunner,
    params: PyTree,
    roots: np.ndarray,
    *,
    games: int,
    cap: int,
    give_up: Callable[[], bool] = bool,
) -> Scores:
    """`games` games of each member. One that reaches `cap` steps counts with its score so far.

    Each env plays a share that is fixed beforehand. Taking the first games to end would favour
    short ones. An env cannot be reset, so after a cut game a new one plays the rest of its share.
    It asks `give_up` before each rollout, and raises `InterruptedError` if so.
    """
    members, num_envs = player.members, player.num_envs
    shares = np.array([len(range(i, games, num_envs)) for i in range(num_envs)])
    firsts, done = shares.cumsum() - shares, np.zeros((members, num_envs), int)
    table = np.zeros((members, games, 2 + len(info_columns(player.env))))
    cut, faults, attempts = np.zeros(members, int), {}, itertools.count()
    while (playing := done < shares).any():
        with contextlib.closing(player.rollouts(params, roots, next(attempts))) as stream:
            while playing.any():
                if give_up():
                    raise InterruptedError
                rollout = next(stream)
                for member, cause in find_faults(rollout, playing).items():
                    faults[member], playing[member], done[member] = cause, False, shares
                steps = jax.tree.map(lambda x: x[:, 1:], rollout.steps._replace(obs=None))
                ended = (steps.episode_last | (steps.length >= cap)) & playing[:, None]
                for t in np.flatnonzero(ended.any((0, 2))):
                    m, n = np.nonzero(ended[:, t] & playing)
                    found = jax.tree.leaves((steps.episode_return, steps.length, steps.info))
                    table[m, firsts[n] + done[m, n]] = np.column_stack([x[m, t, n] for x in found])
                    whole = steps.episode_last[m, t, n]
                    np.add.at(cut, m, ~whole)
                    done[m, n] += 1
                    playing[m, n] = whole & (done[m, n] < shares[n])
    lengths = table[..., 1].astype(int)
    table[list(faults)] = np.nan
    return Scores(table[..., 0], lengths, table[..., 2:], cut, faults)


def find_faults(rollout: Rollout, playing: np.ndarray) -> dict[int, str]:
    """What is not finite in the envs that are `playing`, `[M, N]`, by member."""
    parts = (np.isfinite(x).reshape(*x.shape[:3], -1) for x in jax.tree.leaves(rollout.action))
    action = ~np.all([finite.all(-1) for finite in parts], 0)
    bad = (action | ~np.isfinite(rollout.steps.episode_return[:, 1:])) & playing[:, None]
    faults = {}
    for member in np.flatnonzero(bad.any((1, 2))).tolist():
        t, env = np.argwhere(bad[member])[0]
        cause = "the policy's action for" if action[member, t, env] else "the reward of"
        if not all(
            np.isfinite(x[member, t, env]).all() for x in jax.tree.leaves(rollout.steps.obs)
        ):
            cause = "the observation of"
        faults[member] = f"{cause} env {env} is NaN or infinite"
    return faults
