"""Runs envpool's C++ envs, which step on the host's threads."""

import contextlib
import dataclasses
import functools
import gc
import math
import statistics
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import envpool
import numpy as np
from envpool.registration import registry

from jaxrl import spaces
from jaxrl.core.convention import first_timestep, next_timestep
from jaxrl.core.env import EnvLoop, GoalReward, HostEnv, PictureSink
from jaxrl.core.keys import integer_seeds
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters import goals
from jaxrl.envs.adapters.view import make_spec
from jaxrl.envs.env_settings import PRIVILEGED, STACKS_ITSELF, EnvId, EnvSettings, check_info
from jaxrl.envs.envpool import atari, differences, doom, timing
from jaxrl.envs.envpool.multi_agent import LEGAL_ACTIONS, MultiAgentPool
from jaxrl.envs.envpool.options import checked_options, checked_value
from jaxrl.envs.envpool.time_limit import OBEYS_TIME_LIMIT, TimeLimitPool
from jaxrl.envs.envpool.xla_calls import TracedPools, find_obstacle
from jaxrl.envs.suite import EnvContext, EnvSuite
from jaxrl.envs.workers.info import value_at
from jaxrl.errors import UsageError
from jaxrl.runtime import process_memory, xla
from jaxrl.spaces import Box, Dict, Leaf, Space, convert
from jaxrl.spaces.env_spec import EnvSpec, with_mask

# The families whose names differ from those of envpool's modules.
_FAMILIES = {"gym": "mujoco", "classic_control": "classic", "dmc": "dm_control"}
# The part of a robot's observation that only a simulator knows, by family.
_PRIVILEGED_KEYS = {"playground": PRIVILEGED, "mjlab": "critic"}
_MEASURED_ENVS = 7
# Upper bounds on the memory of one env. An Atari game takes 2 MB, and the largest robots 200 MB.
_MAX_BYTES = 2**29
_MAX_ATARI_BYTES = 2**22


class EnvPoolSuite(EnvSuite):
    """Offers envpool's ids, and the older ids of its Atari games."""

    name = "envpool"

    def ids(self) -> list[str]:
        return [name for name in registry.specs if "AutoReset" not in name]

    def preset_for(self, env_id: str) -> str:
        module = registry.specs[env_id][0].rpartition(".")[2]
        return _FAMILIES.get(module, module)

    def find(self, name: str) -> EnvId | None:
        found = super().find(name)
        if found:
            return dataclasses.replace(found, notice=differences.notice(name))
        if name in registry.specs:
            raise UsageError(
                f"{name} of {registry.specs[name][0]} cannot be trained: it drops each episode's "
                f"final observation. Use {name.replace('-AutoReset', '')}."
            )
        parsed = atari.parse_id(name)
        if not parsed:
            return None
        for env_id in self.ids():
            if env_id.lower() == f"{parsed.game}-v5".lower() and self.preset_for(env_id) == "atari":
                return EnvId(self.name, env_id, "atari", parsed.sticky, notice=differences.ATARI)
        return None

    def option_names(self, env: EnvId) -> set[str]:
        with _quietly(), contextlib.suppress(UsageError):  # `make` will say what is wrong.
            return set(_pool_spec(env).config._fields)
        return set()

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> "PoolEnv":
        env = context.env
        settings = context.settings
        # On a CPU, the policy takes its cores from the envs, so a second group only adds calls.
        can_overlap = xla.platform() != "cpu" and settings.num_envs % 2 == 0
        groups = settings.groups(2 if can_overlap and settings.num_envs >= 32 else 1)
        is_privileged = True
        if env.family in _PRIVILEGED_KEYS:  # This option is jaxrl's, and envpool must not get it.
            flag = options.pop(PRIVILEGED, True)
            is_privileged = checked_value(PRIVILEGED, flag, True)
            settings = dataclasses.replace(settings, env_kwargs=options)
        with _quietly():
            options = checked_options(env, settings, _default_options(env, options))
            pool_spec = _pool_spec(env, **options)
            _check_reward(env, pool_spec)
            spec = _read_spec(env, pool_spec, settings, is_privileged)
        check_info(settings.log_info, _scalar_info_keys(pool_spec))
        time_limit = None if env.family in OBEYS_TIME_LIMIT else settings.time_limit

        def make_pool(seeds: list[int], **more: Any) -> Any:
            # The policy runs beside the other groups' envs, and is slower if it waits for a core.
            spare = xla.cores() // 8 if groups > 1 else 0
            threads = min(settings.env_threads or xla.cores() - spare, len(seeds))
            if env.family == "vizdoom":
                doom.prepare()
            with _quietly():
                pool = envpool.make_gymnasium(
                    env_id, num_envs=len(seeds), seed=seeds, num_threads=threads, **options, **more
                )
            if spec.players:
                agents = len(spec.players)
                return MultiAgentPool(pool, len(seeds), agents, settings.episode_end, time_limit)
            return TimeLimitPool(pool, time_limit) if time_limit else pool

        goal_reward = None
        if env_id.startswith("Fetch"):
            dense = pool_spec.config.reward_type != "sparse"
            goal_reward = goals.FetchGoalReward(dense, pool_spec.config.distance_threshold)
        obstacle = find_obstacle(spec, pool_spec.state_array_spec)
        if time_limit and not obstacle:
            obstacle = "jaxrl must apply time_limit to this env between its steps"
        return PoolEnv(
            make_pool,
            spec,
            groups,
            clip_rewards=settings.clip_rewards,
            info_keys=settings.log_info,
            sums_reward_terms=env.family == "playground",
            goal_reward=goal_reward,
            episode_end=settings.episode_end,
            env_loop=settings.loop(obstacle),
            step_seconds=timing.step_seconds(env, pool_spec.config),
            max_bytes=_MAX_ATARI_BYTES if env.family == "atari" else _MAX_BYTES,
        )


@dataclasses.dataclass
class PoolEnv(HostEnv):
    """Starts envpool's envs, and turns their results into timesteps.

    Attributes:
        make_pool: Builds a synchronous pool with one env for each of a list of integer seeds.
        sums_reward_terms: Whether to log the info's `reward_` entries as sums over the episode.
        max_bytes: An upper bound on the memory of one env.
    """

    why_no_params = (
        "envpool fixes its options when it builds the envs. Give them in env_kwargs, or train "
        "with --backend gymnasium"
    )

    make_pool: Callable[..., Any]
    spec: EnvSpec
    groups: int = 1
    clip_rewards: bool = False
    info_keys: tuple[str, ...] = ()
    sums_reward_terms: bool = False
    goal_reward: GoalReward | None = None
    episode_end: str = "all"
    env_loop: EnvLoop | None = "stepwise"
    picture_sink: PictureSink | None = None
    step_seconds: float | None = None
    max_bytes: int = _MAX_BYTES

    def memory_per_env(self, room: float) -> float:
        return self.max_bytes if self.max_bytes <= room else self._measured_bytes

    @functools.cached_property
    def _measured_bytes(self) -> int:
        """Measures the memory that one more env adds. The first ones also load what all share."""
        sizes = []
        with contextlib.ExitStack() as stack, _quietly():
            if gc.isenabled():  # Whatever is freed during the measurement would hide an env's size.
                gc.disable()
                stack.callback(gc.enable)
            for seed in range(_MEASURED_ENVS):
                stack.enter_context(contextlib.closing(self.make_pool([seed]))).reset()
                sizes.append(process_memory.resident())
        # A long-lived process distorts some of the differences, in either direction.
        return max(0, int(statistics.median_high(np.diff(sizes))))

    def with_rendering(self, sink: PictureSink) -> "PoolEnv":
        return dataclasses.replace(self, picture_sink=sink, env_loop="stepwise")

    def start(self, keys: np.ndarray) -> "Pools":
        render = {"render_mode": "rgb_array"} if self.picture_sink else {}
        return Pools([self.make_pool(integer_seeds(group), **render) for group in keys], self)

    def next_timestep(self, previous: TimeStep, result: Any) -> TimeStep:
        """Returns the timestep for a result of a pool's `recv`, in NumPy or JAX arrays."""
        obs, reward, terminated, truncated, info = result
        has_lives = "lives" in info and "terminated" in info
        logged = [value_at(info, name) for name in self.info_keys]
        for column, name in enumerate(self.info_keys):
            if self.sums_reward_terms and name.startswith("reward_"):
                total = previous.info[..., column] + logged[column]
                logged[column] = total.__array_namespace__().where(previous.last, 0, total)
        return next_timestep(
            previous,
            self.observe(obs, info, previous),
            reward.astype(np.float64),
            terminated,
            truncated,
            episode_over=info["terminated"] != 0 if has_lives else True,
            clip_rewards=self.clip_rewards,
            info=logged,
            episode_end=self.episode_end,
        )

    def observe(self, obs: PyTree, info: dict[str, Any], previous: TimeStep | None) -> PyTree:
        """Preprocesses a pool's observations. `previous` is None after the first reset."""
        spec = self.spec
        preprocessing = spec.preprocessor
        obs = spaces.apply(lambda leaf, x: x.astype(leaf.dtype, copy=False), preprocessing.raw, obs)
        if not spec.preprocessing:
            return obs
        frame = preprocessing.frame(obs)
        if previous is None:
            obs = preprocessing.stacked(frame)
        else:
            history = spec.without_mask(previous.obs)
            obs = preprocessing.stacked(frame, history, previous.per_agent.last)
        return with_mask(obs, info[LEGAL_ACTIONS].astype("int8")) if spec.mask == "beside" else obs


class Pools:
    """Implements `RunningEnvs` with one synchronous pool for each group.

    An asynchronous pool returns whichever envs finish first, so one seed would not give one result.
    """

    def __init__(self, pools: list[Any], env: PoolEnv) -> None:
        self._pools = pools
        self._env = env
        self.spec = env.spec
        self._stepping: set[int] = set()
        with _quietly():
            resets = [pool.reset() for pool in pools]
        first_obs = [env.observe(obs, info, None) for obs, info in resets]
        self._size = len(next(spaces.values(env.spec.observation, first_obs[0])))
        absent = np.zeros((self._size, *env.spec.agent_shape), bool) if env.spec.players else None
        self.first = [
            first_timestep(x, np.zeros(self._size), len(env.info_keys), absent) for x in first_obs
        ]
        self._latest = list(self.first)
        self._render(0)

    def send(self, group: int, action: PyTree) -> None:
        spaces.apply(self._check_action, self.spec.action, action)
        self._pools[group].send(action)
        self._stepping.add(group)

    def recv(self, group: int) -> TimeStep:
        result = self._pools[group].recv()
        self._stepping.discard(group)
        self._latest[group] = self._env.next_timestep(self._latest[group], result)
        self._render(group)
        return self._latest[group]

    def traced(self) -> TracedPools:
        """Returns the same pools for the compiled loop."""
        return TracedPools(
            self._pools, self.spec, len(self._env.info_keys), self._env.next_timestep, self._latest
        )

    def close(self) -> None:
        while self._stepping:  # A pool must not be freed while its threads write to it.
            self._pools[self._stepping.pop()].recv()
        while self._pools:
            self._pools.pop().close()

    def _render(self, group: int) -> None:
        if not self._env.picture_sink or group != 0:
            return
        try:
            picture = self._pools[0].render()[0]
        except RuntimeError as error:
            raise UsageError(
                f"envpool cannot draw this env: {error}. Without a GPU, MuJoCo needs Mesa's "
                "software renderer (Debian and Ubuntu: libegl-mesa0 libgl1-mesa-dri)."
            ) from None
        self._env.picture_sink(picture)

    def _check_action(self, space: Leaf, action: np.ndarray) -> None:
        """Refuses a bad action, on which envpool would crash or carry on in silence."""
        shape = (self._size, *self.spec.agent_shape, *space.shape)
        if action.shape != shape:
            raise ValueError(f"actions have shape {action.shape}, not {shape}")
        if action.dtype.kind == "f" and not np.isfinite(action).all():
            raise ValueError("actions must be finite")
        if not isinstance(space, Box):
            low = space.lowest
            high = space.highest
            if action.dtype.kind not in "iu" or ((action < low) | (action > high)).any():
                raise ValueError(f"actions must be integers from {low} to {high}")


def _check_reward(env: EnvId, pool_spec: Any) -> None:
    objectives = pool_spec.state_array_spec["reward"].shape[1:]
    if objectives:
        raise UsageError(
            f"{env.id} gives a vector of {math.prod(objectives)} rewards at each step, and jaxrl "
            "maximises one number. Use an env with one objective, or a Gymnasium env with a "
            "wrapper that weights the objectives."
        )


def _read_spec(env: EnvId, pool_spec: Any, settings: EnvSettings, is_privileged: bool) -> EnvSpec:
    """Returns jaxrl's spec of an env. Unless `is_privileged`, it lacks the privileged state."""
    view = settings.view
    layout = view.image_layout
    if env.family in STACKS_ITSELF:
        view = dataclasses.replace(view, frame_stack=1)
        layout = layout or "chw"
    raw = convert.observations(pool_spec.gymnasium_observation_space, layout)
    if env.family == "minigrid":  # Its mission is text.
        raw = _without(raw, "mission")
    privileged = _PRIVILEGED_KEYS.get(env.family, "")
    if privileged not in spaces.children(raw):
        if not is_privileged:
            raise UsageError(f"env_kwargs: {env.id} has no {PRIVILEGED} to leave out.")
    elif not is_privileged:
        raw = _without(raw, privileged)
    elif view.critic_keys is None:
        view = dataclasses.replace(view, critic_keys=(privileged,))
    action = convert.actions(pool_spec.gymnasium_action_space)
    agents = pool_spec.config.max_num_players
    players = tuple(f"player_{n}" for n in range(agents)) if agents > 1 else ()
    return make_spec(raw, action, view, True if env.family == "pgx" else None, players)


def _without(space: Space, key: str) -> Dict:
    return Dict.of({name: x for name, x in spaces.children(space).items() if name != key})


def _scalar_info_keys(pool_spec: Any) -> list[str]:
    """Returns the keys of a pool's info that hold one number for each env."""
    return [
        name.removeprefix("info:")
        for name, array in pool_spec.state_array_spec.items()
        if name.startswith("info:") and "players." not in name and array.shape in ([], [-1])
    ]


def _default_options(env: EnvId, user_options: dict[str, Any]) -> dict[str, Any]:
    try:
        return _pool_spec(env).config._asdict()
    except UsageError:  # Some envs need an option, such as the file of a map.
        return _pool_spec(env, **user_options).config._asdict()


def _pool_spec(env: EnvId, **options: Any) -> Any:
    try:
        return envpool.make_spec(env.id, **options)
    except Exception as error:  # A family's own libraries or assets may be missing.
        raise UsageError(f"envpool cannot run {env.id}: {' '.join(str(error).split())}") from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides a warning that envpool's own spaces cause."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*precision lowered by casting")
        yield
