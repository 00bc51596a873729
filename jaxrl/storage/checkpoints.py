"""`checkpoints/STEP/`: the training state as named arrays, and a record of the run so far."""

import errno
import functools
import json
import logging
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.replay import replay_state
from jaxrl.storage import buffer_file, files, migrations

FORMAT_VERSION = 5
_RECORD = "record.json"
_BUFFERS = "buffers.zip"
LARGE_BUFFER_BYTES = 200_000_000  # only the newest checkpoint keeps buffers with more room
_ESCAPES = (("%", "%25"), (".", "%2E"), ("/", "."))  # Orbax makes a folder of each name
_NO_NEWS = r"Skipping merge of OCDBT|_SignalingThread\.run|never retrieved\n.*/orbax/"
_NO_DAMAGE = [
    "MemoryError",
    *map(os.strerror, (errno.EACCES, errno.ENOMEM, errno.EMFILE, errno.ESTALE)),
    *files.NO_ROOM,
]


class DamagedError(UsageError):
    """A checkpoint is not as it was written."""


class Checkpoint(NamedTuple):
    record: dict[str, Any]
    state: PyTree


def saved(folder: Path) -> list[Path]:
    """The complete checkpoints, oldest first."""
    complete = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(complete, key=lambda path: int(path.name))


def save(
    folder: Path,
    step: int,
    checkpoint: Checkpoint,
    keep: int,
    buffers: buffer_file.Parts | None = None,
) -> None:
    """Writes a new folder and then renames it: overwriting would lose both on a kill.

    `buffers` holds the contents of the replay buffers, which the checkpoint's state lacks.
    """
    final, partial = folder / str(step), folder / "partial"
    if final.exists():
        return
    arrays = {name: x for name, x in files.named(checkpoint.state).items() if x.size}
    record = {"format_version": FORMAT_VERSION, **checkpoint.record}
    record["sha256"] = files.sha256(arrays, json.dumps(record))
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(partial.resolve() / "state", _rename(arrays, *_ESCAPES))
        for marker in partial.glob("state/commit_success.txt"):
            marker.write_bytes(b"")  # Orbax has written the absolute path into it
        if buffers:
            buffer_file.save(partial / _BUFFERS, buffers)
        (partial / _RECORD).write_text(json.dumps(record, indent=2), "utf-8")
        for path in (*partial.rglob("*"), partial):
            files.sync(path)
        partial.rename(final)
        files.sync(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for old in saved(folder)[:-keep]:
        shutil.rmtree(old.rename(partial))  # a kill must not leave half of one under its number
    if sum(x.nbytes for parts in (buffers or {}).values() for x in parts) > LARGE_BUFFER_BYTES:
        for old in saved(folder)[:-1]:
            (old / _BUFFERS).unlink(missing_ok=True)


def read(path: Path, like: PyTree) -> Checkpoint:
    """Raises `DamagedError`, or `UsageError` if it is too new or does not fit `like`.

    If the checkpoint has no replay buffers, they are emptied in the state.
    """
    try:
        record = json.loads((path / _RECORD).read_bytes())
        if type(version := record["format_version"]) is not int or version < 1:
            raise ValueError("it has no version")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _unreadable(path, error) from error
    files.check_version(path, version, FORMAT_VERSION)
    try:
        with _checkpointer() as checkpointer:
            arrays = checkpointer.restore(path.resolve() / "state")
        arrays = _rename(arrays, *(pair[::-1] for pair in reversed(_ESCAPES)))
        has_buffers = (path / _BUFFERS).exists()
        buffers = buffer_file.read(path / _BUFFERS, path.parent) if has_buffers else {}
    except Exception as error:  # Orbax has no error class of its own
        raise _unreadable(path, error) from error
    checksum = record.pop("sha256", None)
    if (checksum or version >= 3) and checksum != files.sha256(arrays, json.dumps(record)):
        raise _damaged(path, "its contents do not match its checksum")

    del record["format_version"]
    record, arrays = migrations.checkpoint(version, record, arrays | buffers)
    wanted = files.named(replay_state.saved_buffers(like))
    if any(x.size and name not in arrays for name, x in wanted.items()):
        like = replay_state.emptied(like)
        arrays = {name: x for name, x in arrays.items() if name not in wanted}
    # Orbax refuses empty arrays, so they are not stored.
    empty = {name: np.zeros(x.shape) for name, x in files.named(like).items() if not x.size}
    return Checkpoint(record, files.from_named({**arrays, **empty}, like, path))


def read_latest(folder: Path, like: PyTree) -> tuple[Checkpoint, dict[Path, str]]:
    """The newest sound checkpoint, and what is wrong with each newer one."""
    damaged: dict[Path, str] = {}
    for path in reversed(saved(folder)):
        try:
            return read(path, like), damaged
        except DamagedError as error:
            damaged[path] = str(error)
    again = f"No checkpoint is left. Train anew with `jaxrl train {folder.parent / 'config.toml'}`."
    raise UsageError("\n".join([*damaged.values(), again]))


def set_aside(path: Path) -> None:
    """Frees a damaged checkpoint's number, and keeps its files."""
    aside = path.with_suffix(".damaged")
    shutil.rmtree(aside, ignore_errors=True)
    path.rename(aside)


def _unreadable(path: Path, error: Exception) -> UsageError:
    """A fault of the machine's must not cost a sound checkpoint its place."""
    if cause := files.cause_among(error, _NO_DAMAGE):
        return UsageError(f"cannot read {path}: {cause}. Mend that, or remove this checkpoint.")
    return _damaged(path, str(error))


def _damaged(path: Path, cause: str) -> DamagedError:
    line = cause.partition("\n")[0][:200]
    return DamagedError(f"{path} is damaged ({line}).")


def _rename(arrays: dict[str, Any], *changes: tuple[str, ...]) -> dict[str, Any]:
    for old, new in changes:
        arrays = {name.replace(old, new): x for name, x in arrays.items()}
    return arrays


@functools.cache
def _hush_orbax() -> None:
    """Hides a note on each save, and the tracebacks with which threads repeat a failure."""
    report = sys.unraisablehook

    def unless_late(raised: Any) -> None:
        if str(raised.exc_value) != "Event loop is closed":
            report(raised)

    sys.unraisablehook = unless_late
    for name in ("absl", "asyncio"):
        logging.getLogger(name).addFilter(lambda x: not re.search(_NO_NEWS, x.getMessage()))


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import: see `folder.import_writers`

    _hush_orbax()
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    # With OCDBT, Orbax reads the path as a glob pattern, and under a folder such as "run[1]" it
    # writes a checkpoint that cannot be opened.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
