"""`policy.safetensors`, which holds the policies of a run's members without any code."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxrl.errors import UsageError
from jaxrl.runs import files
from jaxrl.runs.policy import Policy, agent_of
from jaxrl.types import PyTree, acting_shapes

FORMAT_VERSION = 2
FILE_NAME = "policy.safetensors"


class Stack(NamedTuple):
    """The parameters of members of one shape, along a leading axis, in NumPy."""

    members: Sequence[int]
    params: PyTree


def sha256(arrays: Mapping[str, np.ndarray], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def save(path: Path, stacks: Sequence[Stack], descriptions: Sequence[str], default: int) -> None:
    """`descriptions` has one for each member, and `default` is the one that `load` takes."""
    distinct = {text: index for index, text in enumerate(dict.fromkeys(descriptions))}
    tensors: dict[str, np.ndarray] = {}
    places: dict[int, list[int]] = {}
    for number, stack in enumerate(stacks):
        # safetensors scrambles an array that is not C-contiguous.
        named = files.named(stack.params).items()
        tensors |= {_prefix(number) + name: np.ascontiguousarray(x) for name, x in named}
        places |= {
            m: [number, row, distinct[descriptions[m]]] for row, m in enumerate(stack.members)
        }
    index = {
        "default": default,
        "places": [places[member] for member in range(len(descriptions))],
        "descriptions": [json.loads(text) for text in distinct],
    }
    metadata = {"description": descriptions[default], "members": json.dumps(index)}
    metadata["sha256"] = sha256(tensors, metadata["description"] + metadata["members"])
    metadata["format_version"] = str(FORMAT_VERSION)
    files.write_whole(path, safetensors.numpy.save(tensors, metadata))


def load(path: str | os.PathLike[str], *, member: int | None = None) -> Policy:
    """The policy of a run folder or of a `.safetensors` file. Needs no env, and runs no code.

    Of a population it takes `member`, or else the best member of the best settings.
    """
    file, tensors, index = _read(path)
    size = len(index["places"])
    member = index["default"] if member is None else member
    if (
        isinstance(member, bool)
        or not isinstance(member, int | np.integer)
        or not 0 <= member < size
    ):
        held = f"members 0 to {size - 1}" if size > 1 else "only member 0"
        raise UsageError(f"member = {member!r}, but {file} holds {held}.")
    stack, row, described = index["places"][member]
    description = json.dumps(index["descriptions"][described], sort_keys=True)
    like = acting_shapes(agent_of(Policy(None, description)))
    own = {
        name.removeprefix(_prefix(stack)): x[row]
        for name, x in tensors.items()
        if _stack_of(name) == stack
    }
    params = jax.device_put(files.from_named(own, like, file), may_alias=False)
    return Policy(params, description)


def members(path: str | os.PathLike[str]) -> tuple[int, int]:
    """The member that `load` takes by default, and how many there are."""
    index = _read(path)[2]
    return index["default"], len(index["places"])


def _read(path: str | os.PathLike[str]) -> tuple[Path, dict[str, np.ndarray], dict[str, Any]]:
    """The file, its tensors and its index of members."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    if not file.is_file():
        raise UsageError(f"no policy at {file}. Give a run's folder, or its {FILE_NAME}.")
    try:
        with safetensors.safe_open(file, "numpy") as stored:
            metadata = stored.metadata() or {}
            if not metadata.get("format_version", "").isdecimal():
                raise UsageError(f"{file} is not a jaxrl policy: it has no format version.")
            files.check_version(file, int(metadata["format_version"]), FORMAT_VERSION)
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise UsageError(f"{file} is damaged, or not a policy: {error}.") from None
    text = metadata.get("description", "") + metadata.get("members", "")
    if metadata.get("sha256") != sha256(tensors, text):
        raise UsageError(f"{file} is damaged: its contents do not match its checksum.")
    if "members" in metadata:
        return file, tensors, json.loads(metadata["members"])
    described = json.loads(metadata["description"])  # version 1 holds one member, and no index
    return file, tensors, {"default": 0, "places": [[0, 0, 0]], "descriptions": [described]}


def _prefix(stack: int) -> str:
    return f"{stack}/" if stack else ""


def _stack_of(name: str) -> int:
    head = name.partition("/")[0]
    return int(head) if head.isdecimal() else 0
