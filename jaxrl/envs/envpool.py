"""envpool's C++ envs, which step on the host's threads."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import envpool
import numpy as np
from envpool.registration import registry

from jaxrl import spaces
from jaxrl.core.convention import first_timestep, next_timestep
from jaxrl.core.env import EnvLoop, GoalReward
from jaxrl.core.keys import integer_seeds
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs import atari, differences, doom, envpool_options, goals
from jaxrl.envs.env_settings import STACKS_ITSELF, EnvId, EnvSettings, check_info
from jaxrl.envs.envpool_limit import OBEYING, LimitedPool
from jaxrl.envs.envpool_multi_agent import LEGAL, TeamPool
from jaxrl.envs.envpool_xla import TracedPools, obstacle
from jaxrl.envs.view import make_spec
from jaxrl.envs.workers.info import value_at
from jaxrl.errors import UsageError
from jaxrl.runtime import xla
from jaxrl.spaces import Box, Dict, Leaf, convert
from jaxrl.spaces.env_spec import EnvSpec, with_mask

_RENAMED = {"gym": "mujoco", "classic_control": "classic", "dmc": "dm_control"}


def catalogue() -> list[EnvId]:
    last_names = {name: spec[0].rpartition(".")[2] for name, spec in registry.specs.items()}
    return [
        EnvId("envpool", name, _RENAMED.get(family, family))
        for name, family in last_names.items()
        if not _refusal(name)
    ]


def find(name: str) -> EnvId | None:
    known = {env.id: env for env in catalogue()}
    if name in known:
        return dataclasses.replace(known[name], remark=differences.remark(name))
    games = {env.id.lower(): env for env in known.values() if env.family == "atari"}
    if (old := atari.read_id(name)) and (game := games.get(f"{old[0].lower()}-v5")):
        return dataclasses.replace(game, sticky=old[1], remark=differences.ATARI)
    if name in registry.specs:
        raise UsageError(
            f"{name} of {registry.specs[name][0]} cannot be trained: {_refusal(name)}."
        )
    return None


def options(env: EnvId) -> set[str]:
    with _quietly(), contextlib.suppress(UsageError):  # `make` says what is wrong
        return set(_described(env).config._fields)
    return set()


def make(env: EnvId, settings: EnvSettings) -> "PoolEnv":
    num_envs = settings.num_envs
    # On a CPU, acting takes its cores from the envs, so a second group only adds calls.
    overlaps = xla.platform() != "cpu" and num_envs >= 32 and num_envs % 2 == 0
    groups, view = settings.groups(2 if overlaps else 1), settings.view
    with _quietly():
        options = envpool_options.validate(env, settings, _defaults(env, settings.env_kwargs))
        described = _described(env, **options)
        raw = convert.observations(
            described.gymnasium_observation_space,
            view.image_layout or ("chw" if env.family in STACKS_ITSELF else None),
        )
        action = convert.actions(described.gymnasium_action_space)
    has_masks, seats = env.family == "pgx", described.config.max_num_players
    players = tuple(f"player_{n}" for n in range(seats)) if seats > 1 else ()
    if env.family == "minigrid":  # its mission is text
        raw = Dict.of({key: x for key, x in spaces.children(raw).items() if key != "mission"})
    if env.family in STACKS_ITSELF:
        view = dataclasses.replace(view, frame_stack=1)
    spec = make_spec(raw, action, view, has_masks or None, players)
    states = described.state_array_spec
    numbers = [
        name for name, x in states.items() if "players." not in name and x.shape in ([], [-1])
    ]
    check_info(settings.log_info, [name[5:] for name in numbers if name.startswith("info:")])
    limit = None if env.family in OBEYING else settings.time_limit

    def pool(seeds: list[int], **more: Any) -> Any:
        # Acting runs beside the other groups' envs, and is slower if it must wait for a core.
        spare = xla.cores() // 8 if groups > 1 else 0
        threads = min(settings.env_threads or xla.cores() - spare, len(seeds))
        if env.family == "vizdoom":
            doom.prepare()
        with _quietly():
            made = envpool.make_gymnasium(
                env.id, num_envs=len(seeds), seed=seeds, num_threads=threads, **options, **more
            )
        if players:
            return TeamPool(made, len(seeds), seats, settings.episode_end, limit)
        return LimitedPool(made, limit) if limit else made

    config, judge = described.config, None
    if env.id.startswith("Fetch"):
        judge = goals.Fetch(config.reward_type != "sparse", config.distance_threshold)
    rules = settings.clip_rewards, settings.log_info, judge, settings.episode_end
    cuts = "jaxrl must apply time_limit to this env between its steps" if limit else None
    return PoolEnv(pool, spec, groups, *rules, settings.loop(obstacle(spec, states) or cuts))


@dataclasses.dataclass(frozen=True)
class PoolEnv:
    """`make_pool` builds a synchronous pool with an env for each integer seed."""

    make_pool: Callable[..., Any]
    spec: EnvSpec
    groups: int
    clip_rewards: bool
    info_keys: tuple[str, ...] = ()
    goal_reward: GoalReward | None = None
    episode_end: str = "all"
    env_loop: EnvLoop | None = "stepwise"
    camera: Callable[[np.ndarray], None] | None = None
    size = None
    can_fail = False

    def filmed(self, camera: Callable[[np.ndarray], None]) -> "PoolEnv":
        return dataclasses.replace(self, camera=camera, env_loop="stepwise")

    def start(self, keys: np.ndarray) -> "Pools":
        drawn = {"render_mode": "rgb_array"} if self.camera else {}
        return Pools([self.make_pool(integer_seeds(group), **drawn) for group in keys], self)

    def next_timestep(self, previous: TimeStep, result: Any) -> TimeStep:
        """The row for a result of a pool's `recv`, in NumPy or JAX arrays."""
        obs, reward, terminated, truncated, info = result
        return next_timestep(
            previous,
            self.observe(obs, info, previous),
            reward.astype(np.float64),
            terminated,
            truncated,
            game_over=info["terminated"] != 0 if "lives" in info and "terminated" in info else True,
            clip_rewards=self.clip_rewards,
            info=[value_at(info, name) for name in self.info_keys],
            episode_end=self.episode_end,
        )

    def observe(self, obs: PyTree, info: dict[str, Any], previous: TimeStep | None) -> PyTree:
        """What the agent sees of a pool's observation."""
        spec, steps = self.spec, self.spec.steps
        obs = spaces.apply(lambda leaf, x: x.astype(leaf.dtype, copy=False), steps.raw, obs)
        if not spec.preprocessing:
            return obs
        history = (
            () if previous is None else (spec.without_mask(previous.obs), previous.per_agent.last)
        )
        obs = steps.stacked(steps.frame(obs), *history)
        return with_mask(obs, info[LEGAL].astype("int8")) if spec.mask == "beside" else obs


class Pools:
    """One synchronous pool per group, so that rows always arrive in the same order."""

    def __init__(self, pools: list[Any], env: PoolEnv) -> None:
        self._pools, self.spec, self._env = pools, env.spec, env
        self._stepping: set[int] = set()
        with _quietly():
            resets = [pool.reset() for pool in pools]
        first = [env.observe(obs, info, None) for obs, info in resets]
        self._size = len(next(spaces.values(env.spec.observation, first[0])))
        absent = np.zeros((self._size, *env.spec.agent_shape), bool) if env.spec.players else None
        self.first = [
            first_timestep(x, np.zeros(self._size), len(env.info_keys), absent) for x in first
        ]
        self._rows = list(self.first)
        self._film(0)

    def send(self, group: int, action: PyTree) -> None:
        spaces.apply(self._check, self.spec.action, action)
        self._pools[group].send(action)
        self._stepping.add(group)

    def recv(self, group: int) -> TimeStep:
        result = self._pools[group].recv()
        self._stepping.discard(group)
        self._rows[group] = self._env.next_timestep(self._rows[group], result)
        self._film(group)
        return self._rows[group]

    def traced(self) -> TracedPools:
        return TracedPools(
            self._pools, self.spec, len(self._env.info_keys), self._env.next_timestep
        )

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

    def _check(self, space: Leaf, action: np.ndarray) -> None:
        """envpool crashes on some bad actions, and plays others in silence."""
        if action.shape != (shape := (self._size, *self.spec.agent_shape, *space.shape)):
            raise ValueError(f"actions have shape {action.shape}, not {shape}")
        if action.dtype.kind == "f" and not np.isfinite(action).all():
            raise ValueError("actions must be finite")
        if not isinstance(space, Box):
            low, high = space.lowest, space.highest
            if action.dtype.kind not in "iu" or ((action < low) | (action > high)).any():
                raise ValueError(f"actions must be integers from {low} to {high}")


def _refusal(name: str) -> str | None:
    if "AutoReset" in name:
        return f"it drops each episode's final observation. Use {name.replace('-AutoReset', '')}"
    return None


def _defaults(env: EnvId, given: dict[str, Any]) -> dict[str, Any]:
    try:
        return _described(env).config._asdict()
    except UsageError:  # some need an option, such as the file of a map
        return _described(env, **given).config._asdict()


def _described(env: EnvId, **options: Any) -> Any:
    try:
        return envpool.make_spec(env.id, **options)
    except Exception as error:  # a family's own libraries or assets may be missing
        raise UsageError(f"envpool cannot run {env.id}: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides a warning that envpool's own spaces cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered by casting")
        yield
