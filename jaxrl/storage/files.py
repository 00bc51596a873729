"""Helpers that the stored formats share: safe writes, versions, checksums and named arrays."""

import contextlib
import errno
import hashlib
import itertools
import json
import os
import re
import secrets
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.errors import DiskFullError, UsageError

NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which atomically replaces `path` if the block succeeds."""
    partial = partial_of(path)
    partial.unlink(missing_ok=True)  # One that was left behind could be a link.
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def partial_of(path: Path) -> Path:
    """Returns the temporary path under which `replacing` writes a file."""
    return path.with_name(f".{path.name}.partial")


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file atomically, so that a reader never sees half of it."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def sync(path: Path) -> None:
    """Waits until a file, or the list of a folder's entries, would survive a power cut."""
    if os.name != "posix":  # Windows syncs only what is open for writing.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems do not sync folders.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def watching_room(path: Path, advice: Callable[[], str] = str) -> Iterator[None]:
    """Turns any error that a full disk has caused inside the block into a `DiskFullError`.

    Args:
        path: The place that is being written, for the message.
        advice: It returns a sentence to add to the message.
    """
    try:
        yield
    except Exception as error:
        if cause := cause_among(error, NO_ROOM):
            raise DiskFullError(f"cannot write to {path}: {cause}. {advice()}".strip()) from error
        raise


def cause_among(error: Exception, causes: list[str]) -> str | None:
    """Returns the first of `causes` that appears in an error, or in one that it wraps."""
    report = "".join(traceback.format_exception(error))
    return next((text for text in causes if text in report), None)


def check_target(name: str, path: Path, suffixes: tuple[str, ...]) -> None:
    """Checks that the setting `name` gives a writable path with one of the `suffixes`."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{name} = '{path}': it must end in {' or '.join(suffixes)}.")
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{name} = '{path}' cannot be written. Choose another place.")


def unused(path: Path) -> Path:
    """Returns `path` if it is free, and else the first free one of `NAME-2.EXT` and so on."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(x for x in itertools.chain([path], numbered) if not os.path.lexists(x))


def sha256(arrays: Mapping[str, np.ndarray], text: str = "") -> str:
    """Returns the checksum of a text and of arrays, including their names, dtypes and shapes."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def check_version(path: Path, found: Any, newest: int) -> None:
    """Raises `UsageError` unless a file's format version is an integer from 1 to `newest`."""
    if type(found) is not int or found < 1:
        raise UsageError(f"{path}: format_version = {found!r} is not a version.")
    if found > newest:
        raise UsageError(
            f"{path} has format version {found}, but this jaxrl reads up to {newest}. Upgrade it."
        )


def read_json(file: Path, newest: int) -> Any:
    """Returns the content of a JSON file, once its format version has passed `check_version`."""
    stored = json.loads(file.read_bytes())
    check_version(file, stored["format_version"], newest)
    return stored


def lasting_id(file: Path, version: int) -> str:
    """Returns the random id in a JSON file of this format version, which it first may create."""
    if not file.exists():
        content = {"format_version": version, "id": secrets.token_hex(8)}
        write_whole(file, f"{json.dumps(content)}\n".encode())
    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
        record = read_json(file, version)
        if re.fullmatch(r"[0-9a-f]{16}", record["id"]):
            return str(record["id"])
    raise UsageError(f"{file} is damaged: it must hold an id of 16 hexadecimal digits.")


def named(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of a pytree by their paths, such as `weights/value/kernel`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


def from_named(arrays: Mapping[str, np.ndarray], like: PyTree, source: Path) -> PyTree:
    """Rebuilds a pytree from the result of `named`.

    Args:
        arrays: The leaves by their paths.
        like: A pytree with the structure, shapes and dtypes to restore.
        source: The file that the arrays came from, for error messages.

    Raises:
        UsageError: If an array is missing, is unknown or has another shape.
    """
    wanted = named(like)
    for name in sorted(wanted.keys() | arrays.keys()):
        found = tuple(arrays[name].shape) if name in arrays else "absent"
        needed = tuple(wanted[name].shape) if name in wanted else "absent"
        if found != needed:
            raise UsageError(
                f"{source} does not fit its settings: {name} is {found}, and should be {needed}."
            )
    leaves = [np.asarray(arrays[name], x.dtype) for name, x in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


class AppendOnlyFiles:
    """Appends to files in one folder, which a resume cuts back to their sizes at a checkpoint.

    It keeps no file open, since a population can have more files than a process may open.

    Args:
        folder: The folder that the files' names are relative to.
        saved_sizes: What `sizes` returned for the checkpoint, or None for a new run.
    """

    def __init__(self, folder: Path, saved_sizes: Mapping[str, int] | None) -> None:
        self._folder = folder
        self._saved_sizes = saved_sizes or {}
        self._sizes: dict[str, int] = {}
        self._unsynced: set[str] = set()

    def has(self, name: str) -> bool:
        """Returns whether a file exists."""
        return (self._folder / name).exists()

    def rewind(self, name: str, text: bool = True) -> int:
        """Creates a file or cuts it back to its saved size, and returns the new size.

        A `text` file that someone has made shorter than that keeps its whole lines.
        """
        path = self._folder / name
        size = self._saved_sizes.get(name, 0)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            if text and file.tell() < size:
                size = path.read_bytes().rfind(b"\n") + 1
            self._sizes[name] = file.truncate(min(file.tell(), size))
        return self._sizes[name]

    def append(self, name: str, content: bytes) -> None:
        """Adds `content` to the end of a file."""
        with (self._folder / name).open("ab") as file:
            file.write(content)
            self._sizes[name] = file.tell()
        self._unsynced.add(name)

    def sizes(self) -> dict[str, int]:
        """Returns the size of each file in bytes."""
        return dict(self._sizes)

    def sync(self) -> None:
        """Waits until everything that has been written would survive a power cut."""
        while self._unsynced:
            sync(self._folder / self._unsynced.pop())
