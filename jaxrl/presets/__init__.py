"""Tuned settings: a TOML file per algorithm, with tables by env family and by env id."""

import tomllib
from importlib import resources
from typing import Any


def preset(algo: str, family: str, env_id: str) -> dict[str, Any]:
    """The family's settings, under those of the env itself."""
    tables = tomllib.loads(resources.files(__name__).joinpath(f"{algo}.toml").read_text("utf-8"))
    return {**tables["family"].get(family, {}), **tables["env"].get(env_id, {})}
