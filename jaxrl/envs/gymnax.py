"""gymnax's envs, which run on the device."""

import dataclasses
import inspect
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.envs.convention import first_row, next_row
from jaxrl.envs.deferred import deferring
from jaxrl.envs.settings import EnvId, EnvSettings, check_info
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import Box, Discrete, EnvSpec, Space
from jaxrl.types import PyTree, TimeStep

# These two take nine tenths of the time of gymnax's import.
with deferring("matplotlib", "pyplot", "colors"), deferring("seaborn"):
    import gymnax
    from gymnax.environments import spaces as gymnax_spaces


def catalogue() -> list[EnvId]:
    def family(name: str) -> str:
        if name.endswith(("-v0", "-v1")):
            return "classic"
        return name.rpartition("-")[2].lower()

    return [EnvId("gymnax", name, family(name)) for name in gymnax.registered_envs]


def find(name: str) -> EnvId | None:
    return next((env for env in catalogue() if env.id == name), None)


def make(env: EnvId, settings: EnvSettings) -> "GymnaxEnv":
    """Gives each of `env_kwargs` to the env's parameters if they have it, else to its class."""
    try:
        return GymnaxEnv(*_construct(env.id, settings.env_kwargs), settings)
    except UsageError:
        raise
    except Exception as error:
        given = f" with env_kwargs = {settings.env_kwargs}" if settings.env_kwargs else ""
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UsageError(f"gymnax cannot run {env.id}{given}: {cause}") from error


def _construct(name: str, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    env, params = gymnax.make(name)
    fields = {field.name for field in dataclasses.fields(params)}
    arguments = set(inspect.signature(type(env)).parameters)
    for key, value in kwargs.items():
        if key not in fields | arguments:
            options = sorted(fields | arguments)
            raise UsageError(
                f"env_kwargs: {name} has no option {key!r}.{suggest(key, options)} "
                f"It has: {', '.join(options)}."
            )
        wants_number = isinstance(getattr(params, key, None), numbers.Real)
        if wants_number and not isinstance(value, numbers.Real):
            raise UsageError(f"env_kwargs: {key} = {value!r}: it must be a number.")
    if for_class := {key: value for key, value in kwargs.items() if key not in fields}:
        env, params = gymnax.make(name, **for_class)
    return env, params.replace(**{key: value for key, value in kwargs.items() if key in fields})


class GymnaxEnv:
    """Resets on the step after an episode's end, where gymnax's own `step` resets at once."""

    def __init__(self, env: Any, params: Any, settings: EnvSettings) -> None:
        self._env, self._params = env, params
        self._clip_rewards, self.info_keys = settings.clip_rewards, settings.log_info
        # Several envs declare a shape or dtype that they do not return.
        obs = jax.eval_shape(lambda: env.reset_env(jax.random.key(0), params)[0])
        self.spec = EnvSpec(
            _observations(env.observation_space(params), obs), _actions(env.action_space(params))
        )
        jax.eval_shape(self._try_a_step)

    def reset(self, key: Array) -> tuple[PyTree, TimeStep]:
        key, reset_key = jax.random.split(key)
        obs, state = self._reset(reset_key)
        row = first_row(obs, jnp.zeros((), jnp.float32), len(self.info_keys))
        return (jax.random.key_data(key), state), row

    def step(self, state: PyTree, previous: TimeStep, action: Array) -> tuple[PyTree, TimeStep]:
        # A row either steps or resets, so one key serves both.
        key, env_key = jax.random.split(jax.random.wrap_key_data(state[0]))
        obs, moved, reward, terminated, info = self._env.step_env(
            env_key, state[1], action, self._params
        )
        arrays = [name for name, x in info.items() if isinstance(x, Array | float | int)]
        check_info(self.info_keys, [name for name in arrays if jnp.size(info[name]) == 1])
        truncated = self._env.is_truncated(moved, self._params)

        def choose(fresh: Array, stepped: Array) -> Array:
            if jnp.result_type(stepped).kind == "f" and fresh.dtype.kind != "f":
                raise TypeError(f"a step makes a float of what a reset gives as {fresh.dtype}")
            return jnp.where(previous.last, fresh, _like(stepped, fresh.dtype, fresh.shape))

        obs, moved = jax.tree.map(choose, self._reset(env_key), (obs, moved))
        row = next_row(
            previous,
            obs,
            _like(reward, "float32"),
            _like(terminated, bool),
            _like(truncated, bool),
            game_over=True,
            clip_rewards=self._clip_rewards,
            info=[_like(info[name], "float32") for name in self.info_keys],
        )
        return (jax.random.key_data(key), moved), row

    def draw(self, obs: np.ndarray) -> np.ndarray:
        from jaxrl.envs import drawing  # Pillow is slow to import

        return drawing.picture(type(self._env).__name__, self.spec.observation, obs)

    def _reset(self, key: Array) -> tuple[Array, PyTree]:
        obs, state = self._env.reset_env(key, self._params)
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
        return jnp.asarray(obs, self.spec.observation.dtype), state

    def _try_a_step(self) -> tuple[PyTree, TimeStep]:
        action = jnp.zeros(self.spec.action.shape, self.spec.action.dtype)
        return self.step(*self.reset(jax.random.key(0)), action)


def _like(x: Any, dtype: Any, shape: tuple[int, ...] = ()) -> Array:
    return jnp.asarray(x, dtype).reshape(shape)


def _observations(space: Any, obs: Any) -> Space:
    if isinstance(space, gymnax_spaces.Discrete) and obs.shape == ():
        return Discrete(int(space.n))
    if not isinstance(obs, jax.ShapeDtypeStruct):
        raise UsageError(f"observations must be one array, not a {type(obs).__name__}.")
    dtype = "uint8" if obs.dtype == jnp.uint8 else "float32"
    return Box(obs.shape, dtype, layout="HWC" if obs.ndim == 3 else None)  # as all of gymnax's are


def _actions(space: Any) -> Space:
    if isinstance(space, gymnax_spaces.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, gymnax_spaces.Box):
        return Box.bounded(space.shape, space.low, space.high)
    raise UsageError(f"actions must be Discrete or Box, not {type(space).__name__}.")
