"""Runs Navix's grid worlds."""

import dataclasses
import inspect
from typing import Any

import jax
import navix
import numpy as np
from jax import Array
from navix.rendering.cache import RenderingCache

from jaxrl.core.env import EnvStep, JaxEnv
from jaxrl.envs.suite import EnvContext, EnvSuite
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import Box, Discrete

# The options that take a function, and the modules in which a function's name is looked up.
_FUNCTIONS = {
    "observation_fn": navix.observations,
    "reward_fn": navix.rewards,
    "termination_fn": navix.terminations,
    "transitions_fn": navix.transitions,
}
_IMAGES = (navix.observations.rgb, navix.observations.rgb_first_person)


class Suite(EnvSuite):
    """Makes Navix's envs. The options are those of `navix.make`."""

    name = "navix"

    def ids(self) -> list[str]:
        return list(navix.registry())

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> JaxEnv:
        for option in _FUNCTIONS.keys() & options.keys():
            if isinstance(options[option], str):
                options[option] = _function(option, options[option])
        env = navix.make(env_id, **options)
        return NavixEnv(env.replace(max_steps=context.settings.time_limit or env.max_steps))


class NavixEnv(JaxEnv):
    """Runs one grid world, whose state is Navix's `Timestep`."""

    expensive_reset = True

    def __init__(self, env: Any) -> None:
        # The state holds a picture of the empty grid, which is far larger than the rest of it.
        # Only Navix's own symbolic and categorical observations are sure to do without.
        is_own = getattr(env.observation_fn, "__module__", None) == navix.observations.__name__
        self._keeps_picture = not is_own or env.observation_fn in _IMAGES
        self._reset = jax.jit(env.reset)
        self._step = jax.jit(env._step)  # `step` would also compute a reset.
        obs = jax.eval_shape(self._reset, jax.random.PRNGKey(0)).observation
        self.observation_space = Box(obs.shape, "uint8" if obs.dtype == "uint8" else "float32")
        if env.observation_fn in _IMAGES:
            self.observation_space = dataclasses.replace(self.observation_space, layout="HWC")
        self.action_space = Discrete(len(env.action_set))
        self.time_limit = env.max_steps

    def reset(self, key: Array) -> tuple[Any, Array]:
        timestep = self._reset(jax.random.key_data(key))
        if not self._keeps_picture:
            timestep = timestep.replace(state=timestep.state.replace(cache=None))
        return timestep, timestep.observation

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, EnvStep]:
        timestep = self._step(state, action)
        return timestep, EnvStep(timestep.observation, timestep.reward, timestep.is_termination())

    def draw_state(self, state: Any) -> np.ndarray:
        return np.asarray(_draw(state.state))


@jax.jit
def _draw(world: Any) -> Array:
    return navix.observations.rgb(world.replace(cache=RenderingCache.init(world.grid)))


def _function(option: str, name: str) -> Any:
    module = _FUNCTIONS[option]
    functions = {
        name: x
        for name, x in inspect.getmembers(module, inspect.isfunction)
        if x.__module__ == module.__name__
    }
    if name not in functions:
        raise UsageError(
            f"env_kwargs: {option} = {name!r} is no function of {module.__name__}."
            f"{suggest(name, functions)} It has: {', '.join(functions)}."
        )
    return functions[name]
