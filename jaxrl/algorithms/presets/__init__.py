"""Tuned settings: a TOML file per algorithm, with tables by env family and by env id."""

import functools
import tomllib
from importlib import resources
from typing import Any


def preset(
    algo: str, family: str, env_id: str, pixels: bool = False, custom: bool = False
) -> dict[str, Any]:
    """The general settings, under the family's, under those of the env.

    If `general` lists its `families`, it serves only those, and `pixels` replaces their tables.
    The table `custom` lies over all others. It is for envs whose units we do not know.
    """
    tables = _read(algo)
    general = tables["general"]
    own = tables["family"].get(family, {})
    if "families" not in general:
        own = general["all"] | general["pixels" if pixels else "vectors"] | own
    elif family in general["families"]:
        own = general["all"] | (general["pixels"] if pixels else general["vectors"] | own)
    own = own | tables.get("env", {}).get(env_id, {})
    return own | tables.get("custom", {}) if custom else own


@functools.cache
def _read(algo: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__name__).joinpath(f"{algo}.toml").read_text("utf-8"))
