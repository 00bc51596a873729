"""What cloning and distillation share: both make given continuous actions as likely as they can."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.config.fields import CONTINUOUS, setting
from jaxrl.core.types import PyTree, Scalar

MARGIN = 1e-2  # An imitated action at a bound would be infinitely far out before tanh.


def least_std() -> Any:
    return setting(
        0.1,
        "the floor of the deviation of continuous actions, so that the policy can still explore",
        gt=0,
        condition=CONTINUOUS,
    )


def with_least_std(weights: PyTree, floor: Scalar) -> PyTree:
    """Returns the weights with each learnt deviation raised to at least `floor`."""
    if "policy" not in weights:
        return weights
    log_stds = {name: x for name, x in weights["policy"].items() if name.startswith("log_std")}
    log_stds = jax.tree.map(lambda x: jnp.maximum(x, jnp.log(floor)), log_stds)
    return weights | {"policy": weights["policy"] | log_stds}
