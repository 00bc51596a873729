"""Creates and locks a run's folder, and writes its summary."""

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

SUMMARY_VERSION = 2
CONFIG = "config.toml"
SUMMARY = "summary.json"
STUDY = "study.json"  # This marks the folder of a study.
CHECKPOINTS = "checkpoints"
PROFILE = "profile"
LOCK = ".lock"


def import_writers() -> None:
    """Imports TensorBoard's writer and Orbax, so that a run can do so while it compiles."""
    importlib.import_module("jaxrl.loggers.tensorboard")
    importlib.import_module("jaxrl.storage.orbax_arrays")


def check_free(out: Path, first_file: str = CONFIG) -> None:
    """Refuses a folder in which a run or a study, which writes this file first, could do harm."""
    if (out / CONFIG).exists():
        # A run that has diverged before its first checkpoint has results, but nothing to resume.
        can_resume = not (out / SUMMARY).exists() or any((out / CHECKPOINTS).glob("*"))
        advice = f", or carry on with `jaxrl resume {out}`" if can_resume else ""
        raise UsageError(f"out = '{out}' already holds a run. Choose another folder{advice}.")
    leftovers = {out / LOCK, files.partial_of(out / first_file)}  # A killed start leaves these.
    if out.is_file() or (out.is_dir() and any(path not in leftovers for path in out.iterdir())):
        raise UsageError(f"out = '{out}' exists and is not an empty folder. Choose another.")


@contextlib.contextmanager
def created(out: Path | None, name: str, config: str) -> Iterator[Path]:
    """Creates a new run's folder with its config, and keeps it locked inside the block.

    Args:
        out: The folder, or None for the first free `runs/NAME-N`.
        name: NAME in that default.
        config: The text of `config.toml`.

    Yields:
        The folder.
    """
    with contextlib.ExitStack() as stack:
        try:
            folder = out or numbered(name)
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            check_free(folder)  # Another run may have begun there while this one compiled.
            files.write_whole(folder / CONFIG, config.encode())
        except OSError as error:
            place = out or "runs"
            raise UsageError(f"out = '{place}' cannot be written: {error.strerror}.") from None
        yield folder


def numbered(name: str) -> Path:
    """Creates and returns the first free folder `runs/NAME-N`."""
    stem = re.sub(r"[^\w.-]+", "-", name)
    numbers = itertools.count(1)
    Path("runs").mkdir(exist_ok=True)
    while True:
        folder = Path("runs", f"{stem}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


def check_is_run(path: Path) -> None:
    """Raises `UsageError` unless `path` is a run's folder."""
    if (path / STUDY).is_file():
        raise UsageError(
            f"{path} is a study, and not a run. Its `jaxrl tune` command resumes it, and `jaxrl "
            f"train {path}/best.toml` trains its result."
        )
    if not (path / CONFIG).is_file():
        raise UsageError(f"{path} is not a run: it has no {CONFIG}.")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of a folder, and makes sure that no write leaves it by a link."""
    lock = folder / LOCK
    with contextlib.ExitStack() as stack:
        try:
            links.refuse_links([lock])
            if lock.is_file() and lock.stat().st_nlink > 1 and lock.stat().st_size:
                lock.unlink()  # It is a hard link to a file, which locking could empty.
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
    """Writes `summary.json`, and returns the summary as a reader of that file will see it."""
    text = json.dumps({"format_version": SUMMARY_VERSION, **summary}, indent=2, default=str)
    files.write_whole(folder / SUMMARY, f"{text}\n".encode())
    return json.loads(text)
