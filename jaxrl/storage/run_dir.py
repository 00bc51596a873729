"""Choosing and creating a run's folder, and what a finished run hands back."""

import contextlib
import importlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxrl.errors import UsageError
from jaxrl.storage import files, links

SUMMARY_VERSION = 1
CONFIG = "config.toml"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
PROFILE = "profile"
_LOCK = ".lock"


def import_writers() -> None:
    """These take most of a second, which a run can spend while it waits for the compiler."""
    importlib.import_module("jaxrl.loggers.tensorboard")
    importlib.import_module("orbax.checkpoint")


def check_free(out: Path) -> None:
    """Refuses a folder in which a run could overwrite anything."""
    if (out / CONFIG).exists():
        raise UsageError(
            f"out = '{out}' already holds a run. Choose another folder, or carry on with "
            f"`jaxrl resume {out}`."
        )
    leftovers = {out / _LOCK, files.partial_of(out / CONFIG)}  # of a start that was killed
    if out.is_file() or (out.is_dir() and any(path not in leftovers for path in out.iterdir())):
        raise UsageError(f"out = '{out}' exists and is not an empty folder. Choose another.")


@contextlib.contextmanager
def created(out: Path | None, name: str, config: str) -> Iterator[Path]:
    """A new run's folder, locked and with its config. It is `runs/NAME-N` by default."""
    with contextlib.ExitStack() as stack:
        try:
            folder = out or _numbered(name)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            check_free(folder)  # another run may have begun there while this one compiled
            files.write_whole(folder / CONFIG, config.encode())
        except OSError as error:
            place = out or "runs"
            raise UsageError(f"out = '{place}' cannot be written: {error.strerror}.") from None
        yield folder


def _numbered(name: str) -> Path:
    stem, numbers = re.sub(r"[^\w.-]+", "-", name), itertools.count(1)
    Path("runs").mkdir(exist_ok=True)
    while True:
        with contextlib.suppress(FileExistsError):
            (folder := Path("runs", f"{stem}-{next(numbers)}")).mkdir()
            return folder


def check_is_run(path: Path) -> None:
    if not (path / CONFIG).is_file():
        raise UsageError(f"{path} is not a run: it has no {CONFIG}.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes a folder safe to write to, and keeps other processes out until this one ends."""
    lock = folder / _LOCK
    with contextlib.ExitStack() as stack:
        try:
            links.refuse_links([lock])
            if lock.is_file() and lock.stat().st_nlink > 1 and lock.stat().st_size:
                lock.unlink()  # it is someone's file, which locking could empty
            stack.enter_context(filelock.FileLock(lock, timeout=0))
            logs = links.logs_in(folder)
            links.refuse_links([*logs, folder / CHECKPOINTS])
            links.unshare(logs)
        except filelock.Timeout:
            raise UsageError(f"{folder} is in use by a run that is still going.") from None
        except OSError as error:
            raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None
        yield


def write_summary(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary as a reader of the file will see it."""
    text = json.dumps({"format_version": SUMMARY_VERSION, **summary}, indent=2, default=str)
    files.write_whole(folder / SUMMARY, f"{text}\n".encode())
    return json.loads(text)
