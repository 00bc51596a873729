"""Brings what earlier releases stored up to today's formats, without changing what it means."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.imports import Code
from jaxrl.settings import Values

_HAD_NO_CONTACT_FORCES = ("Ant-v4", "Humanoid-v4", "HumanoidStandup-v4")
_LIKE_ATARI = re.compile(r"(ALE/)?\w+-v[045]")


def settings(algo: str, env: str, stored: Values) -> Values:
    """Those of a config before version 3, or of a policy before version 5, as plain values.

    Such a run did without the settings that have been added since, which a preset may turn on.
    """
    added = {"rescale": False} | ({} if algo == "bc" else {"center_rewards": False})
    return added | _of_env(env, stored)


def _of_env(env: str, stored: Values) -> Values:
    """With what keeps the env's observations as they were."""
    backend, options = stored.get("backend"), stored.get("env_kwargs", {})
    if backend == "gymnasium" and _LIKE_ATARI.fullmatch(Code(env).short_name):
        return {"atari_protocol": False} | stored
    if backend == "envpool" and env in _HAD_NO_CONTACT_FORCES and isinstance(options, dict):
        return stored | {"env_kwargs": {"post_constraint": False} | options}
    return stored


def description(stored: dict[str, Any]) -> dict[str, Any]:
    """That of a policy before version 5."""
    values, spec = settings(stored["algo"], stored["env"], stored["settings"]), stored["spec"]
    # The masks of a vector env, which only code can make, were not asked for.
    is_code = values.get("backend") == "gymnasium" and ":" in stored["env"]
    if is_code and not spec.get("mask") and spaces.choices(spaces.from_json(spec["action"])):
        values = {"action_mask": False} | values
    return stored | {"settings": values}


def variances(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of a policy before version 5, or of a checkpoint before version 4.

    Their normalisers added 1e-8 to each variance whenever they used it. Here it is added once.
    """
    counted = (name.removesuffix("count") for name in arrays if name.endswith("/count"))
    names = {f"{normalizer}var" for normalizer in counted}
    return {name: x + np.float32(1e-8) if name in names else x for name, x in arrays.items()}
