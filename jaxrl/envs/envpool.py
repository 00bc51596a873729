"""envpool's C++ envs, which step on the host's threads."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import envpool
import gymnasium
import numpy as np
from envpool.registration import registry

from jaxrl import xla
from jaxrl.envs import envpool_options
from jaxrl.envs.convention import first_row, next_row
from jaxrl.envs.settings import EnvId, EnvSettings, check_info
from jaxrl.errors import UsageError
from jaxrl.keys import integer_seeds
from jaxrl.spaces import Box, Discrete, EnvSpec, Space
from jaxrl.types import TimeStep

_FAMILIES = {
    "envpool.atari": "atari",
    "envpool.mujoco.gym": "mujoco",
    "envpool.classic_control": "classic",
}
# Gym's and Gymnasium's Atari ids, and the chance of a sticky action that each stands for.
_OLD_IDS = (
    (re.compile(r"ALE/(\w+)-v5"), 0.25),
    (re.compile(r"(\w+?)(?:NoFrameskip|Deterministic)?-v4"), 0.0),
    (re.compile(r"(\w+?)(?:NoFrameskip|Deterministic)?-v0"), 0.25),
)


def catalogue() -> list[EnvId]:
    return [
        EnvId("envpool", name, _FAMILIES[module])
        for name, (module, *_) in registry.specs.items()
        if module in _FAMILIES
    ]


def find(name: str) -> EnvId | None:
    known = {env.id: env for env in catalogue()}
    if name in known:
        return known[name]
    games = {env.id.lower(): env for env in known.values() if env.family == "atari"}
    for pattern, sticky in _OLD_IDS:
        if (old := pattern.fullmatch(name)) and (game := games.get(f"{old[1].lower()}-v5")):
            return dataclasses.replace(game, sticky=sticky)
    if name in registry.specs:
        raise UsageError(
            f"{name} belongs to {registry.specs[name][0]}, and jaxrl trains only envpool's Atari, "
            "MuJoCo and classic control envs. `jaxrl envs` lists them."
        )
    return None


def make(env: EnvId, settings: EnvSettings) -> "PoolEnv":
    num_envs = settings.num_envs
    # On a CPU, acting takes its cores from the envs, so a second group only adds calls.
    overlaps = xla.platform() != "cpu" and num_envs >= 32 and num_envs % 2 == 0
    groups = settings.env_groups or (2 if overlaps else 1)
    if num_envs % groups:
        raise UsageError(
            f"num_envs = {num_envs} does not divide into env_groups = {groups} equal groups. "
            "Make num_envs a multiple of env_groups."
        )
    with _quietly():
        options = envpool_options.checked(env, settings, envpool.make_spec(env.id).config._asdict())
        described = envpool.make_spec(env.id, **options)
        spec = EnvSpec(
            _observations(described.gymnasium_observation_space),
            _actions(described.gymnasium_action_space),
        )
    states = described.state_array_spec
    numbers = [name for name, x in states.items() if "." not in name and x.shape in ([], [-1])]
    check_info(settings.log_info, [name[5:] for name in numbers if name.startswith("info:")])

    def pool(seeds: list[int], **more: Any) -> Any:
        threads = min(settings.env_threads or xla.cores(), len(seeds))
        with _quietly():
            return envpool.make_gymnasium(
                env.id, num_envs=len(seeds), seed=seeds, num_threads=threads, **options, **more
            )

    return PoolEnv(pool, spec, groups, settings.clip_rewards, settings.log_info)


@dataclasses.dataclass(frozen=True)
class PoolEnv:
    """`make_pool` builds a synchronous pool with an env for each integer seed."""

    make_pool: Callable[..., Any]
    spec: EnvSpec
    groups: int
    clip_rewards: bool
    info_keys: tuple[str, ...] = ()
    camera: Callable[[np.ndarray], None] | None = None

    def filmed(self, camera: Callable[[np.ndarray], None]) -> "PoolEnv":
        return dataclasses.replace(self, camera=camera)

    def start(self, keys: np.ndarray) -> "Pools":
        drawn = {"render_mode": "rgb_array"} if self.camera else {}
        return Pools([self.make_pool(integer_seeds(group), **drawn) for group in keys], self)


class Pools:
    """One synchronous pool per group, so that rows always arrive in the same order."""

    def __init__(self, pools: list[Any], env: PoolEnv) -> None:
        self._pools, self.spec, self._env = pools, env.spec, env
        self._stepping: set[int] = set()
        with _quietly():
            first = [self._obs(pool.reset()[0]) for pool in pools]
        self._size = len(first[0])
        self.first = [first_row(obs, np.zeros(self._size), len(env.info_keys)) for obs in first]
        self._rows = list(self.first)
        self._film(0)

    def send(self, group: int, action: np.ndarray) -> None:
        self._check(action)
        self._pools[group].send(action)
        self._stepping.add(group)

    def recv(self, group: int) -> TimeStep:
        obs, reward, terminated, truncated, info = self._pools[group].recv()
        self._stepping.discard(group)
        self._rows[group] = next_row(
            self._rows[group],
            self._obs(obs),
            reward.astype(np.float64),
            terminated,
            truncated,
            game_over=info["terminated"] != 0 if "lives" in info else True,
            clip_rewards=self._env.clip_rewards,
            info=[info[name] for name in self._env.info_keys],
        )
        self._film(group)
        return self._rows[group]

    def close(self) -> None:
        while self._stepping:  # a pool must not be freed while its threads write to it
            self._pools[self._stepping.pop()].recv()
        while self._pools:
            self._pools.pop().close()

    def _film(self, group: int) -> None:
        if self._env.camera and group == 0:
            try:
                picture = self._pools[0].render()[0]
            except RuntimeError as error:
                raise UsageError(
                    f"envpool cannot draw this env: {error}. Without a GPU, MuJoCo needs Mesa's "
                    "software renderer (Debian and Ubuntu: libegl-mesa0 libgl1-mesa-dri)."
                ) from None
            self._env.camera(picture)

    def _obs(self, obs: np.ndarray) -> np.ndarray:
        return obs.astype(self.spec.observation.dtype, copy=False)

    def _check(self, action: np.ndarray) -> None:
        """envpool crashes on some bad actions, and plays others in silence."""
        space = self.spec.action
        if action.shape != (self._size, *space.shape):
            raise ValueError(f"actions have shape {action.shape}, not {(self._size, *space.shape)}")
        if action.dtype.kind == "f" and not np.isfinite(action).all():
            raise ValueError("actions must be finite")
        if isinstance(space, Discrete):
            end = space.start + space.n
            if action.dtype.kind not in "iu" or action.min() < space.start or action.max() >= end:
                raise ValueError(f"actions must be integers from {space.start} to {end - 1}")


def _observations(space: Any) -> Space:
    if space.dtype == np.uint8 and len(space.shape) == 3:
        return Box(space.shape, "uint8", layout="CHW")
    return Box(space.shape)


def _actions(space: Any) -> Space:
    if isinstance(space, gymnasium.spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    return Box.bounded(space.shape, space.low, space.high)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides a warning that envpool's own spaces cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered by casting")
        yield
