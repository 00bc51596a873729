"""Brings what earlier releases stored up to today's formats, without changing what it means."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl.settings import Values


def settings(algo: str, env: str, stored: Values) -> Values:
    """Those of a config before version 3, or of a policy before version 5, as plain values.

    Such a run did without the settings that have been added since, which a preset may turn on.
    """
    added = {"rescale": False} | ({} if algo == "bc" else {"center_rewards": False})
    return added | stored


def description(stored: dict[str, Any]) -> dict[str, Any]:
    """That of a policy before version 5."""
    return stored | {"settings": settings(stored["algo"], stored["env"], stored["settings"])}


def variances(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays of a policy before version 5, or of a checkpoint before version 4.

    Their normalisers added 1e-8 to each variance whenever they used it. Here it is added once.
    """
    counted = (name.removesuffix("count") for name in arrays if name.endswith("/count"))
    names = {f"{normalizer}var" for normalizer in counted}
    return {name: x + np.float32(1e-8) if name in names else x for name, x in arrays.items()}
