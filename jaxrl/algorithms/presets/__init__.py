"""Tuned settings: a TOML file for each algorithm, with tables by env family and by env id."""

import functools
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from jaxrl.errors import UsageError

# How a family is evaluated, whatever the algorithm. An agent of Navix sees only a part of its grid,
# and its most likely actions can lead it round a loop that sampled ones would leave.
_EVALUATION = {"jax_navix": {"eval_stochastic": True}}


class EnvKind(NamedTuple):
    """What a preset knows of an env.

    Attributes:
        family: The env's family, such as "atari".
        id: The env's id.
        pixels: Whether it has images that are large enough for a CNN.
        custom: Whether its units are unknown, as those of a user's own env are.
    """

    family: str
    id: str
    pixels: bool = False
    custom: bool = False


def preset(name: str, env: EnvKind) -> dict[str, Any]:
    """Returns the general settings, under those of the env's family, under those of its id.

    A table under `env` may list several ids, with spaces between them. Later tables win.

    If `general` lists its `families`, it serves only those, and its table `pixels` replaces their
    own tables. For an env whose units are unknown, the table `custom` lies over all others. The
    extras' suites count as such envs, unless the algorithm has a table for the suite.
    """
    tables = _read(name)
    general = tables["general"]
    values = tables["family"].get(env.family, {})
    is_custom = env.custom or (env.family.startswith(("jax_", "torch_")) and not values)
    if "families" not in general:
        values = general["all"] | general["pixels" if env.pixels else "vectors"] | values
    elif env.family in general["families"]:
        values = general["all"] | (general["pixels"] if env.pixels else general["vectors"] | values)
    values = evaluation(env.family) | values
    for ids, table in tables.get("env", {}).items():
        values |= table if env.id in ids.split() else {}
    return values | tables.get("custom", {}) if is_custom else values


def evaluation(family: str) -> dict[str, Any]:
    """Returns the part of every preset that says how the envs of a family are evaluated."""
    return _EVALUATION.get(family, {})


@functools.cache
def _read(name: str) -> dict[str, Any]:
    file = resources.files(__name__).joinpath(f"{name}.toml")
    if not file.is_file():
        raise UsageError(f"preset = {name!r} must be general, or a built-in algorithm's name.")
    return tomllib.loads(file.read_text("utf-8"))
