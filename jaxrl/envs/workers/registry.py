"""Looks up the ids of Gymnasium and the old gym, and tells a library's from the user's."""

import functools
import re
import runpy
import sys
from typing import Any

import gymnasium
from gymnasium.envs import registration

# Packages that register their ids when they are imported, and the form of those ids.
PACKAGES = {
    "minigrid": r"(MiniGrid|BabyAI)-.*",
    "highway_env": r"(exit|highway|intersection|lane|merge|parking|r[a-z]+|two|u)-([\w-]+-)?v\d",
    "ale_py": r"(ALE/)?\w+-v[045]",
    "gymnasium_robotics": r"(Fetch|Hand|Adroit|AntMaze|PointMaze|Franka).*|\w+-v[23]",
}
_FAMILIES = {
    "gymnasium.envs.classic_control": "classic",
    "gymnasium.envs.mujoco": "mujoco",
    "gymnasium.envs.box2d": "box2d",
    "gymnasium.envs.toy_text": "toy_text",
    "minigrid": "minigrid",
    "highway_env": "highway",
    "ale_py": "atari",
}


def registered(name: str, old_first: bool = False) -> Any:
    """Returns the spec of an id, or None. The old gym is asked only if it has been imported.

    Args:
        name: The id.
        old_first: Whether the old gym's spec wins if both libraries have the id.
    """
    old = getattr(getattr(sys.modules.get("gym"), "envs", None), "registry", {})
    specs = gymnasium.registry.get(name), getattr(old, "env_specs", old).get(name)
    return next(filter(None, specs[::-1] if old_first else specs), None)


def family(spec: Any) -> str | None:
    """Returns the family of a library's id, or None for any id that the user has registered."""
    module = _module(spec)
    package = module.partition(".")[0]
    if package == "gymnasium":
        built_in = _built_in().get(spec.id) == _definition(spec)
    elif package in PACKAGES:
        built_in = bool(re.fullmatch(PACKAGES[package], spec.id))
    else:
        built_in = package == "gym" and not isinstance(spec, registration.EnvSpec)
    families = (name for prefix, name in _FAMILIES.items() if module.startswith(prefix))
    return next(families, "custom") if built_in else None


@functools.cache
def _built_in() -> dict[str, tuple[Any, ...]]:
    """Returns Gymnasium's own registrations, made afresh since a user may have replaced some."""
    in_use = registration.registry
    registration.registry = {}
    try:
        runpy.run_path(gymnasium.envs.__file__, run_name=gymnasium.envs.__name__)
        return {name: _definition(spec) for name, spec in registration.registry.items()}
    finally:
        registration.registry = in_use


def _module(spec: Any) -> str:
    entry = spec.entry_point
    return entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", "")


def _definition(spec: Any) -> tuple[Any, ...]:
    entry = getattr(spec.entry_point, "__name__", spec.entry_point)
    return entry, repr(spec.kwargs), spec.max_episode_steps, spec.additional_wrappers
