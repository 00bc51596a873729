"""What the stored formats share: whole writes, versions and named arrays."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.errors import UsageError
from jaxrl.types import PyTree


def write_whole(path: Path, content: bytes) -> None:
    """Replaces `path` in one step, so that it is never seen half written."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_version(path: Path, found: Any, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise UsageError(f"{path}: format_version = {found!r} is not a version.")
    if found > newest:
        raise UsageError(
            f"{path} has format version {found}, but this jaxrl reads up to {newest}. Upgrade it."
        )


def named(tree: PyTree) -> dict[str, Any]:
    """The leaves of a pytree by their paths, such as `weights/value/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def from_named(arrays: Mapping[str, np.ndarray], like: PyTree, source: Path) -> PyTree:
    """The inverse of `named`. `like` gives the structure and the shapes."""
    wanted = named(like)
    for name in sorted(wanted.keys() | arrays.keys()):
        found, needed = (tuple(x[name].shape) if name in x else "absent" for x in (arrays, wanted))
        if found != needed:
            raise UsageError(
                f"{source} does not fit its settings: {name} is {found}, and should be {needed}."
            )
    leaves = [np.asarray(arrays[name], x.dtype) for name, x in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
