"""Runs Brax's envs."""

import inspect
from typing import Any

from brax import envs

from jaxrl.core.env import JaxEnv
from jaxrl.envs.jax_suites.physics import PhysicsEnv
from jaxrl.envs.suite import EnvContext, EnvSuite, check_options, constructor_options

_OF_WRAPPERS = {"episode_length": 1000, "action_repeat": 1}  # The defaults of `envs.create`.


class Suite(EnvSuite):
    """Makes Brax's envs. The options are those of the env's class, and of `brax.envs.create`."""

    name = "brax"

    def ids(self) -> list[str]:
        return list(envs._envs)

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> JaxEnv:
        if inspect.isclass(cls := envs._envs[env_id]):
            known = constructor_options(cls) - {"sys"}
            check_options(env_id, options, sorted({*known, *_OF_WRAPPERS}))
        of_wrappers = {name: options.pop(name, x) for name, x in _OF_WRAPPERS.items()}
        return BraxEnv(envs.get_environment(env_id, **options), **of_wrappers)


class BraxEnv(PhysicsEnv):
    def mujoco_model(self) -> Any:
        return getattr(getattr(self._env, "sys", None), "mj_model", None)

    def pose(self, record: Any) -> dict[str, Any]:
        return {"qpos": record.pipeline_state.q}
