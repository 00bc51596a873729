"""Reads the env model of another I2A run, for the setting `model_from`."""

import jax
import numpy as np

from jaxrl.algorithms.i2a.imagination import MODEL, Imagination
from jaxrl.config import fields
from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.errors import UsageError
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import files, policy_file


def read(algorithm: Algorithm, path: str) -> dict[str, np.ndarray]:
    """Returns the model's tensors from the best member of a run, if they fit `algorithm`."""
    try:
        return _read(algorithm, policy_file.read(path))
    except UsageError as error:
        raise UsageError(f"model_from: {error}") from None


def _read(algorithm: Algorithm, stored: policy_file.PolicyFile) -> dict[str, np.ndarray]:
    described = stored.description(stored.default)
    found = _of_model(stored.arrays(stored.default))
    if not found:
        raise UsageError(
            f"{stored.file} is a policy of {described['algo']}, which has none to give."
        )
    mismatch = algorithm.context.spec.mismatch(EnvSpec.from_json(described["spec"]))
    if mismatch:
        raise UsageError(mismatch)
    wanted = _of_model(files.named(policy_shapes(algorithm)))
    if jax.tree.map(np.shape, wanted) != jax.tree.map(np.shape, found):
        ours = fields.flatten(algorithm)
        theirs = {name: described["settings"].get(name) for name in fields.declared(Imagination)}
        other = [f"{name} = {x}" for name, x in theirs.items() if x != ours[name]]
        raise UsageError(f"its weights have other shapes. It was made with {', '.join(other)}.")
    return found


def _of_model(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: x for name, x in arrays.items() if name.startswith(MODEL)}
