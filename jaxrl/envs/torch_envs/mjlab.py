"""Runs mjlab's tasks, and those that the user registers with it."""

import contextlib
import functools
import io
from typing import Any

import mjlab.tasks  # noqa: F401  # This registers the tasks.
import torch
import warp
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks import registry

from jaxrl.config.tables import by_path
from jaxrl.core.env import HostEnv
from jaxrl.envs.suite import EnvContext, EnvSuite, check_options
from jaxrl.envs.torch_envs.adapter import TorchEnv
from jaxrl.runtime import xla

warp.config.log_level = warp.LOG_WARNING  # It would print a line for each kernel that it loads.


class Suite(EnvSuite):
    """Makes mjlab's envs. Each option is the path of a field in the task's config."""

    name = "mjlab"

    def ids(self) -> list[str]:
        return registry.list_tasks()

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> HostEnv:
        build = functools.partial(_build, env_id, by_path(options), context.settings.time_limit)
        return TorchEnv(build, context)


def _build(env_id: str, options: dict[str, Any], time_limit: int | None, num_envs: int) -> Any:
    config = registry.load_env_cfg(env_id)
    for path, value in options.items():
        _set(env_id, config, path, value)
    config.scene.num_envs = num_envs
    if time_limit:  # mjlab rounds the number of steps up.
        config.episode_length_s = (
            (time_limit - 0.5) * config.sim.mujoco.timestep * config.decimation
        )
    terrain = getattr(config.scene.terrain, "terrain_generator", None)
    if terrain and terrain.seed is None:  # It would be drawn from NumPy's global state.
        terrain.seed = int(torch.randint(2**31, ()))
    with contextlib.redirect_stdout(io.StringIO()):  # It prints a table for each of its managers.
        return ManagerBasedRlEnv(config, device="cuda:0" if xla.platform() == "gpu" else "cpu")


def _set(env_id: str, config: Any, path: str, value: Any) -> None:
    """Sets a field in nested dataclasses and dicts."""
    reached = ""
    for name in path.split("."):
        entries = config if isinstance(config, dict) else getattr(config, "__dict__", {})
        check_options(env_id, [reached + name], [reached + known for known in entries])
        config, reached = entries[name], f"{reached}{name}."
    entries[name] = tuple(value) if isinstance(config, tuple) else value
