"""Brings what earlier releases stored up to today's formats, without changing what it means."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl import spaces
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.runtime import xla

_HAD_NO_CONTACT_FORCES = ("Ant-v4", "Humanoid-v4", "HumanoidStandup-v4")
_HAD_NO_ROBOTS_PRESET = (None, "gymnax", "envpool", "gymnasium", "jax")
_LIKE_ATARI = re.compile(r"(ALE/)?\w+-v[045]")
# envpool's robots that have a privileged state, which the actor saw before version 4 of the config.
_SHOWED_PRIVILEGED_STATE = re.compile(
    r"Mjlab-.*|(MuJoCoPlayground/)?(Go1\w+|\w+Terrain\w*|(Leap|Aero)Cube\w+)-v1"
)
# Version 5 of the checkpoint gave these fields the names that they have in the code today. The
# patterns start at the root, since the names below `collector/env` are those of the env's state.
_REPLAY = r"\d+/algorithm/replay_state/contents"
_TIMESTEP = rf"(?:\d+/collector/step|{_REPLAY}/buffer/steps)"
_GENERATOR = re.compile(r"\d+/algorithm/generator/")
_RENAMED_IN_CHECKPOINTS = (
    (r"\d+", "agent", "algorithm"),
    (r"\d+/algorithm", "experience", "replay_state"),
    (rf"\d+/algorithm|{_REPLAY}", "owed", "pending_steps"),
    (_REPLAY, "stored", "buffer"),
    (_REPLAY, "ranked", "priority_state"),
    (_TIMESTEP, "game_first", "episode_first"),
    (_TIMESTEP, "game_last", "episode_last"),
    (r"\d+", "report", "stats"),
    (r"\d+/stats", "fault", "status"),
    (r"\d+/stats", "window", "sums"),
    (r"\d+/stats/sums", "games", "episodes"),
    (r"\d+/stats/sums/episodes", "games", "episodes"),
    (r"\d+/stats/sums/episodes", "info_games", "info_episodes"),
    (rf"\d+/stats/sums/episodes|{_TIMESTEP}", "score", "episode_return"),
)


def settings(version: int, env: str, values: Values) -> Values:
    """Upgrades the settings of a config of any version.

    A run trained without the settings that have been added since. They are turned off here, or a
    preset might turn them on. The caller drops those of them that the algorithm lacks.
    """
    if version < 3:
        added = {"rescale": False, "center_rewards": False}
        values = added | _keep_observations(env, values)
    if version < 4:
        values = {"scaling_version": 1, "noise_hold": 1} | values
        if values.get("backend") not in _HAD_NO_ROBOTS_PRESET:
            values = {"stagger_episodes": False} | values
        if values.get("backend") == "envpool" and _SHOWED_PRIVILEGED_STATE.fullmatch(env):
            values = {"critic_keys": []} | values
        elif not values.get("critic_keys"):  # An empty list left a JaxEnv's own keys in force.
            values.pop("critic_keys", None)
    return values


def _keep_observations(env: str, values: Values) -> Values:
    """Adds the settings that keep an env's observations as they were when the run was stored."""
    backend = values.get("backend")
    options = values.get("env_kwargs", {})
    if backend == "gymnasium" and _LIKE_ATARI.fullmatch(ObjectRef(env).short_name):
        return {"atari_protocol": False} | values
    if backend == "envpool" and env in _HAD_NO_CONTACT_FORCES and isinstance(options, dict):
        return values | {"env_kwargs": {"post_constraint": False} | options}
    return values


def description(version: int, described: dict[str, Any]) -> dict[str, Any]:
    """Upgrades the description in a policy file of any version."""
    if version >= 6:
        return described
    config_version = 3 if version == 5 else 2
    values = settings(config_version, described["env"], described["settings"])
    del values["noise_hold"]  # No policy holds its noise.
    spec = described["spec"]
    # Releases before version 5 ignored a vector env's action masks. Only a user's code can make
    # such an env.
    is_code = values.get("backend") == "gymnasium" and ":" in described["env"]
    has_choices = spaces.choices(spaces.from_json(spec["action"]))
    if version < 5 and is_code and not spec.get("mask") and has_choices:
        values = {"action_mask": False} | values
    return described | {"settings": values}


def variances(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Upgrades the arrays of a policy before version 5, or of a checkpoint before version 4.

    Their normalisers added 1e-8 to each variance whenever they used it. Here it is added once.
    """
    counted = (name.removesuffix("count") for name in arrays if name.endswith("/count"))
    names = {f"{normalizer}var" for normalizer in counted}
    return {name: x + np.float32(1e-8) if name in names else x for name, x in arrays.items()}


def checkpoint(
    version: int, record: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the record and the arrays of a checkpoint as the latest version has them."""
    if version == 1:  # It holds one member, and has no axis for members.
        record = dict(record)
        record["iterations"] = [record.pop("iteration")]
        arrays = {f"0/{name}": np.asarray(x)[None] for name, x in arrays.items()}
    if version < 4:
        arrays = _with_info_counts(variances(arrays))
    if version < 5:
        sizes = record.get("log_sizes", {})  # It held the sizes of the files of all loggers.
        record = record | {"loggers": {"jaxrl.csv": sizes, "jaxrl.monitor": sizes}}
        for parent, old, new in _RENAMED_IN_CHECKPOINTS:
            pattern = re.compile(rf"^({parent})/{old}(?=/|$)")
            arrays = {pattern.sub(rf"\1/{new}", name): x for name, x in arrays.items()}
        arrays = _with_discriminator_apart(arrays)
    return record, _with_log_temperature(arrays)


def padded_moments(arrays: dict[str, np.ndarray], like: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Adds the zeros that an optimiser's long vectors lacked before version 6 of the checkpoint."""
    padded = {
        name: np.pad(x, [(0, 0), (0, like[name].shape[1] - x.shape[1])])
        for name, x in arrays.items()
        if "/moments/" in name and name in like and x.ndim == 2
        if like[name].shape == (len(x), xla.padded_length(x.shape[1]))
    }
    return arrays | padded


def _with_log_temperature(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the log of CrossQ's temperature, which was `own` before version 6."""
    learners = [x.removesuffix("waited") for x in arrays if x.endswith("/learner/waited")]
    names = {f"{learner}own": f"{learner}log_temperature" for learner in learners}
    return {names.get(name, name): x for name, x in arrays.items()}


def _with_discriminator_apart(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Moves GAIL's discriminator to its own node. Before version 5, it lay beside the generator."""
    roots = {name.partition("generator/")[0] for name in arrays if _GENERATOR.match(name)}
    moved = {}
    for name, x in arrays.items():
        root = next((root for root in roots if name.startswith(root)), None)
        if root and not _GENERATOR.match(name):
            name = f"{root}discriminator/{name.removeprefix(root)}"
        moved[name] = x
    return moved


def _with_info_counts(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adds version 4's episode count for each info key. Before it, every episode counted."""
    counts = {}
    for name, totals in arrays.items():
        if name.endswith("/report/window/games/info"):
            episodes = arrays[name.removesuffix("info") + "games"]
            counts[f"{name}_games"] = np.broadcast_to(episodes[:, None], totals.shape)
    return arrays | counts
