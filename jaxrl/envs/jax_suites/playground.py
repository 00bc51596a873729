"""Runs the envs of MuJoCo Playground on MJX or Warp, and the user's own in the same style."""

import copy
import inspect
import subprocess
from collections.abc import Callable
from typing import Any

import mujoco
from jax import Array
from mujoco_playground import MjxEnv, dm_control_suite, locomotion, manipulation, registry

from jaxrl.config.tables import by_path
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import JaxEnv
from jaxrl.envs.env_settings import PRIVILEGED
from jaxrl.envs.jax_suites import ROBOTS, controls, failed_download, menagerie, warp
from jaxrl.envs.jax_suites.physics import PhysicsEnv, PhysicsState
from jaxrl.envs.jax_suites.randomization import Randomized, Randomizer
from jaxrl.envs.suite import EnvContext, EnvSuite, check_options, takes_any_option
from jaxrl.errors import UsageError

# These entries of `info` outlive an episode: Playground's key for that, and PandaRobotiqPushCube's.
_PRESERVED = ("AutoResetWrapper_preserve_info", "curriculum_id")

# Reacher compares MuJoCo's version as text, takes 3.17 for older than 3.3, and calls the old name.
if not hasattr(mujoco.MjSpec, "find_body"):
    mujoco.MjSpec.find_body = mujoco.MjSpec.body


class Suite(EnvSuite):
    """Makes Playground's envs. The options override the env's config."""

    name = "playground"

    def ids(self) -> list[str]:
        return [*dm_control_suite.ALL_ENVS, *locomotion.ALL_ENVS, *manipulation.ALL_ENVS]

    def preset_for(self, env_id: str) -> str:
        return "jax_playground" if env_id in dm_control_suite.ALL_ENVS else ROBOTS

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> JaxEnv:
        is_privileged = options.pop(PRIVILEGED, True)
        source = context.env.source
        time_limit = context.settings.time_limit
        try:
            with menagerie.from_envpool():
                if source:
                    env = _from_code(env_id, source.value, options, time_limit)
                else:
                    config = registry.get_default_config(env_id)
                    env = registry.load(env_id, _configured(env_id, config, options, time_limit))
        except subprocess.CalledProcessError as error:
            raise failed_download(env_id, "git to clone MuJoCo Menagerie", error) from error
        if (impl := env.mjx_model.impl.value) not in ("jax", "warp"):
            raise UsageError(f"{env_id} was built with impl = {impl!r}. It must be jax or warp.")
        action_repeat = env._config.get("action_repeat", 1)
        length = time_limit * action_repeat if time_limit else env._config.get("episode_length")
        if length is None:
            raise UsageError(f"{env_id} has no episode_length in its config. Give time_limit.")
        if env_id == "AlohaHandOver":  # At its limit it would observe a clock that is back at 0.
            env._config.episode_length += action_repeat
        metadata = controls.describe(env, action_repeat)
        if is_on_warp := _is_on_warp(env):
            warp.quieten(env)
        if chosen := context.settings.domain_randomization:
            randomizer = _randomizer(env_id, env, chosen, is_registered=not source)
            env = Randomized(env, menagerie.from_envpool()(randomizer))  # Some build the env again.
        adapted = PlaygroundEnv(warp.OnWarp(env) if is_on_warp else env, length, action_repeat)
        adapted.policy_metadata = metadata
        if not is_privileged:
            if not adapted.critic_keys:
                raise UsageError(f"env_kwargs: {env_id} has no {PRIVILEGED} to leave out.")
            del adapted.observation_space[PRIVILEGED]
            adapted.critic_keys = []
        return adapted


class PlaygroundEnv(PhysicsEnv):
    def mujoco_model(self) -> Any:
        return self._env.mj_model

    def pose(self, record: Any) -> dict[str, Any]:
        return {name: getattr(record.data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}

    def carry_over(self, ended: PhysicsState, started: PhysicsState) -> PhysicsState:
        kept = {name: x for name, x in ended.record.info.items() if name in _PRESERVED}
        return started._replace(record=started.record.replace(info=started.record.info | kept))

    def for_cpu(self) -> Callable[[Any, Array], Any]:
        return self._step if _is_on_warp(self._env) else super().for_cpu()


def _configured(env_id: str, config: Any, options: dict[str, Any], time_limit: int | None) -> Any:
    """Returns a copy of an env's config with the options and the time limit in it."""
    config = copy.deepcopy(config)
    overrides = by_path(options)
    check_options(env_id, overrides, sorted({*by_path(config.to_dict()), PRIVILEGED}))
    if overrides.get("impl", "jax") not in ("jax", "warp"):
        raise UsageError(f"env_kwargs: impl = {overrides['impl']!r}: it must be jax or warp.")
    if overrides.get("vision", config.get("vision")):
        raise UsageError(
            f"{env_id} can run only with vision = false, since Playground's cameras draw all envs "
            "at once, and jaxrl resets each env alone."
        )
    config.update_from_flattened_dict(({"impl": "jax"} if "impl" in config else {}) | overrides)
    if time_limit and "episode_length" in config:  # Some envs observe how much of it is left.
        config.episode_length = time_limit * config.get("action_repeat", 1)
    return config


def _from_code(env_id: str, source: Any, options: dict[str, Any], time_limit: int | None) -> Any:
    """Builds a user's env. The options are its config's if it takes one, and else its arguments."""
    if isinstance(source, MjxEnv):
        if options:
            raise UsageError(
                "env_kwargs would have no effect: this env is built already. Give its class."
            )
        return source
    parameters = inspect.signature(source).parameters
    if "config" in parameters:
        config = parameters["config"].default
        if config is inspect.Parameter.empty:
            raise UsageError(f"{env_id} needs a default for its argument config.")
        options = {"config": _configured(env_id, config or source()._config, options, time_limit)}
    elif not takes_any_option(parameters):
        check_options(env_id, options, parameters)
    env = source(**options)
    if not isinstance(env, MjxEnv):
        raise UsageError(f"playground needs an MjxEnv, and {env_id} makes {env!r:.100}.")
    return env


def _randomizer(env_id: str, env: Any, chosen: bool | ObjectRef, is_registered: bool) -> Randomizer:
    """Returns the function that the setting names, or else the env's own, or else the suite's."""
    if isinstance(chosen, ObjectRef):
        return chosen.load()
    found = getattr(env, "domain_randomize", None)
    if not found and is_registered:
        found = (locomotion._randomizer | manipulation._randomizer).get(env_id)
    if not found:
        raise UsageError(
            f"domain_randomization: {env_id} has no randomiser. Give the setting a function, as "
            "file.py:name, or give the env a method domain_randomize(model, keys)."
        )
    return found


def _is_on_warp(env: Any) -> bool:
    return env.mjx_model.impl.value == "warp"
