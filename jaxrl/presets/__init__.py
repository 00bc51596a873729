"""Tuned settings: a TOML file per algorithm, with tables by env family and by env id."""

import functools
import tomllib
from importlib import resources
from typing import Any


def preset(algo: str, family: str, env_id: str, pixels: bool = False) -> dict[str, Any]:
    """The general settings, under the family's, under those of the env.

    If `general` lists its `families`, it serves only those, and `pixels` replaces their tables.
    """
    tables = _read(algo)
    general = tables["general"]
    own = tables["family"].get(family, {})
    if "families" not in general:
        own = general["all"] | general["pixels" if pixels else "vectors"] | own
    elif family in general["families"]:
        own = general["all"] | (general["pixels"] if pixels else general["vectors"] | own)
    return {**own, **tables.get("env", {}).get(env_id, {})}


@functools.cache
def _read(algo: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__name__).joinpath(f"{algo}.toml").read_text("utf-8"))
