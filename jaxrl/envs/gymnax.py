"""gymnax's envs, which run on the device."""

import dataclasses
import functools
import inspect
import numbers
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.config import user_code
from jaxrl.config.tables import by_path
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.convention import first_timestep, next_timestep
from jaxrl.core.env import GoalReward
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs import goals, gymnax_limits, gymnax_styles
from jaxrl.envs.deferred import deferring
from jaxrl.envs.env_settings import EnvId, EnvSettings, check_info
from jaxrl.envs.tasks import TASKS
from jaxrl.envs.view import make_spec
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import Box, Dict, Discrete, Space, Tuple, convert, structured
from jaxrl.spaces.env_spec import player_names

# These two take nine tenths of the time of gymnax's import.
with deferring("matplotlib", "pyplot", "colors"), deferring("seaborn"):
    import gymnax


def _family(name: str) -> str:
    return "classic" if name.endswith(("-v0", "-v1")) else name.rpartition("-")[2].lower()


# Any other id has been registered by the user.
_FAMILIES = {name: _family(name) for name in gymnax.registration._BUILTIN_ENV_IDS}


def catalogue() -> list[EnvId]:
    known = [EnvId("gymnax", n, _FAMILIES.get(n, "custom")) for n in gymnax.registered_envs]
    return known + [
        EnvId("gymnax", n, "jaxrl", source=ObjectRef(n, env)) for n, env in TASKS.items()
    ]


def find(name: str) -> EnvId | None:
    return next((env for env in catalogue() if env.id == name), None)


def find_code(env: ObjectRef) -> EnvId:
    """After a module, an id is looked up where the module registered it."""
    if env.is_code:
        place, name = env.parts
        if not hasattr(user_code.module(place), name) and (registered := find(name)):
            return registered
    return EnvId("gymnax", env.short_name, "custom", source=env.loaded())


def options(env: EnvId) -> set[str]:
    made, params = gymnax.make(env.id)
    return {*vars(params), *inspect.signature(type(made)).parameters}


def make(env: EnvId, settings: EnvSettings) -> "GymnaxEnv":
    """Gives each of `env_kwargs` to the env's parameters if they have it, else to its class."""
    # A registered env is read as gymnax's own are, unless its declared bounds are to scale it.
    by_id = env.family != "custom" or not (env.source or settings.view.rescale)
    try:
        return GymnaxEnv(*_construct(env, settings.env_kwargs), settings, by_id)
    except UsageError:
        raise
    except Exception as error:
        given = f" with env_kwargs = {settings.env_kwargs}" if settings.env_kwargs else ""
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UsageError(f"gymnax cannot run {env.id}{given}: {cause}") from error


def _construct(env: EnvId, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    registered = None if env.source else gymnax.make(env.id)
    source: Any = type(registered[0]) if registered else env.source and env.source.value
    is_made = isinstance(source, tuple) or (
        hasattr(source, "step") and not isinstance(source, type)
    )
    arguments = {} if is_made else inspect.signature(source).parameters

    def build(options: dict[str, Any]) -> tuple[Any, Any]:
        if not env.source:
            return gymnax.make(env.id, **options)
        made = source if is_made else source(**options)
        return made if isinstance(made, tuple) else (made, getattr(made, "default_params", None))

    required = {name: x for name, x in kwargs.items() if _is_required(arguments.get(name))}
    made, params = registered or build(required)
    is_table = dataclasses.is_dataclass(params)
    fields = {field.name for field in dataclasses.fields(params)} if is_table else set()
    is_open = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
    for key, value in kwargs.items():
        if key not in (options := sorted({*fields, *arguments})) and not is_open:
            raise UsageError(
                f"env_kwargs: {env.id} has no option {key!r}.{suggest(key, options)} "
                f"It has: {', '.join(options)}."
            )
        wants_number = isinstance(getattr(params, key, None), numbers.Real)
        if wants_number and not isinstance(value, numbers.Real):
            raise UsageError(f"env_kwargs: {key} = {value!r}: it must be a number.")
    if for_class := {key: x for key, x in kwargs.items() if key not in {*fields, *required}}:
        made, params = build(required | for_class)
    changes = {key: value for key, value in kwargs.items() if key in fields}
    return made, dataclasses.replace(params, **changes) if changes else params


def _is_required(argument: inspect.Parameter | None) -> bool:
    return argument is not None and argument.default is argument.empty


class GymnaxEnv:
    """Resets on the step after an episode's end, where gymnax's own `step` resets at once."""

    size = None
    can_fail = False

    def __init__(self, env: Any, params: Any, settings: EnvSettings, by_id: bool) -> None:
        self._time_limit = limit = settings.time_limit
        if limit:
            env, params = (gymnax_limits.changed(x, lambda _: limit) for x in (env, params))
        self._env, self._params = env, params
        self._clip_rewards, self.info_keys = settings.clip_rewards, settings.log_info
        self._episode_end = settings.episode_end
        self.goal_reward: GoalReward | None = None
        if hasattr(env, "compute_reward"):
            self.goal_reward = goals.OnDevice(env)
        # Several envs declare a shape or dtype that they do not return.
        obs = jax.eval_shape(lambda: gymnax_styles.reset(env, jax.random.key(0), params)[0])
        players = player_names(env.possible_agents) if hasattr(env, "possible_agents") else ()
        obs = jax.tree.map(functools.partial(_of_one, len(players)), obs) if players else obs
        layout = settings.view.image_layout

        def box(space: Any, x: Any, path: str) -> Space:
            if players and convert.kind(space) == "MultiDiscrete":
                return convert.observations(space, path=path)
            if by_id and not layout:  # the images of gymnax's own envs are all HWC
                dtype = "uint8" if x.dtype == jnp.uint8 else "float32"
                return Box(x.shape, dtype, layout="HWC" if x.ndim == 3 else None)
            bounds = {"low": getattr(space, "low", -np.inf), "high": getattr(space, "high", np.inf)}
            actual = SimpleNamespace(shape=x.shape, dtype=x.dtype, **bounds)
            return convert.numbers_or_image(actual, layout, path)

        raw = _observations(_space(env.observation_space, params), obs, box)
        action = convert.actions(_space(env.action_space, params))
        action = structured.declared(action, lambda name: getattr(env, name, None))
        self.spec = make_spec(raw, action, settings.view, players=players)
        jax.eval_shape(self._try_a_step)

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        key, reset_key = jax.random.split(key)
        obs, state = self._reset(reset_key)
        obs = self.spec.steps.stacked(self.spec.steps.frame(obs))
        absent = jnp.zeros(self.spec.agent_shape, bool) if self.spec.players else None
        row = first_timestep(obs, jnp.zeros((), jnp.float32), len(self.info_keys), absent)
        return _without_keys((key, state)), row

    def step(self, state: PyTree, previous: TimeStep, action: PyTree) -> tuple[PyTree, TimeStep]:
        # A row either steps or resets, so one key serves both.
        key, env_key = jax.random.split(jax.random.wrap_key_data(state[0]))
        fresh = self._reset(env_key)
        obs, moved, reward, terminated, truncated, info = gymnax_styles.step(
            self._env, env_key, _with_keys(state[1], fresh[1]), action, self._params
        )
        info = by_path(info)
        arrays = [name for name, x in info.items() if isinstance(x, Array | float | int)]
        check_info(self.info_keys, [name for name in arrays if jnp.size(info[name]) == 1])

        def choose(fresh: Array, stepped: Array) -> Array:
            if jnp.result_type(stepped).kind == "f" and fresh.dtype.kind != "f":
                raise TypeError(f"a step makes a float of what a reset gives as {fresh.dtype}")
            return jnp.where(previous.last, fresh, _like(stepped, fresh.dtype, fresh.shape))

        steps = self.spec.steps
        obs = spaces.assemble(steps.raw, spaces.values(steps.raw, obs))
        obs, moved = jax.tree.map(choose, *_without_keys((fresh, (obs, moved))))
        reward, terminated, truncated = (
            self._of_each(x, dtype)
            for x, dtype in ((reward, "float32"), (terminated, "bool"), (truncated, "bool"))
        )
        if self._time_limit:
            truncated |= previous.length + 1 >= self._time_limit
        if previous.players:  # a reset brings all of them in
            terminated, truncated = terminated & ~previous.last, truncated & ~previous.last
        row = next_timestep(
            previous,
            steps.stacked(steps.frame(obs), previous.obs, previous.per_agent.last),
            reward,
            terminated,
            truncated,
            game_over=True,
            clip_rewards=self._clip_rewards,
            info=[_like(info[name], "float32") for name in self.info_keys],
            episode_end=self._episode_end,
        )
        return (jax.random.key_data(key), moved), row

    def draw(self, obs: PyTree) -> np.ndarray:
        """Unless the env draws its own, this is the first player's first image or first part."""
        from jaxrl.envs import drawing  # Pillow is slow to import

        space, axes = self.spec.steps.frame_space, len(self.spec.agent_shape)
        frame = spaces.apply(
            lambda leaf, x: x.take(-1, axes) if x.ndim > axes + len(leaf.shape) else x, space, obs
        )
        if hasattr(self._env, "draw_observation"):
            return drawing.enlarged(np.asarray(self._env.draw_observation(frame), np.uint8))
        parts = zip(spaces.leaves(space).values(), spaces.values(space, frame), strict=True)
        leaf, x = max(parts, key=lambda part: bool(spaces.images(part[0])))
        return drawing.picture(type(self._env).__name__, leaf, x[0] if axes else x)

    def _of_each(self, x: Any, dtype: str) -> Array:
        """Several players may share one number."""
        team = self.spec.agent_shape
        if jnp.size(x) == 1 or not team:
            return jnp.broadcast_to(_like(x, dtype), team)
        return _like(x, dtype, team)

    def _reset(self, key: Array) -> tuple[PyTree, PyTree]:
        obs, state = gymnax_styles.reset(self._env, key, self._params)
        state = jax.tree.map(
            lambda x: x if _is_key(x) else jnp.asarray(x, jnp.result_type(x)), state
        )
        return spaces.apply(
            lambda leaf, x: jnp.asarray(x, leaf.dtype), self.spec.steps.raw, obs
        ), state

    def _try_a_step(self) -> tuple[PyTree, TimeStep]:
        action = spaces.zeros(self.spec.action, jnp, *self.spec.agent_shape)
        return self.step(*self.reset(jax.random.key(0)), spaces.to_env(self.spec.action, action))


def _is_key(x: Any) -> bool:
    return isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _without_keys(tree: PyTree) -> PyTree:
    """With each PRNG key as its integers, which collectors and checkpoints take like any array."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def _with_keys(tree: PyTree, like: PyTree) -> PyTree:
    """The inverse of `_without_keys(like)`."""

    def one(x: Array, model: Array) -> Array:
        return jax.random.wrap_key_data(x, impl=jax.random.key_impl(model)) if _is_key(model) else x

    return jax.tree.map(one, tree, like)


def _of_one(players: int, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if x.shape[:1] != (players,):
        raise UsageError(
            f"possible_agents names {players} players, so each part of an observation needs a "
            f"first axis of {players}, and one has shape {x.shape}."
        )
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def _like(x: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Array:
    return jnp.asarray(x, dtype).reshape(shape)


def _space(method: Callable[..., Any], params: Any) -> Any:
    return method(params) if inspect.signature(method).parameters else method()


def _observations(
    space: Any, obs: Any, box: Callable[[Any, Any, str], Space], path: str = ""
) -> Space:
    """By what the env returns. Its `space` only says what is discrete, and gives bounds."""
    parts = getattr(space, "spaces", None)

    def inner(key: Any) -> Space:
        declared = parts[key] if parts and (isinstance(key, int) or key in parts) else None
        return _observations(declared, obs[key], box, spaces.joined(path, key))

    if isinstance(obs, Mapping):
        return Dict.of({key: inner(key) for key in obs})
    if isinstance(obs, tuple | list):
        return Tuple(tuple(map(inner, range(len(obs)))))
    if not isinstance(obs, jax.ShapeDtypeStruct):
        raise UsageError(f"observations must be arrays, dicts or tuples, not {type(obs).__name__}.")
    if convert.kind(space) == "Discrete" and obs.shape == ():
        return Discrete(int(space.n))
    return box(space, obs, path)
