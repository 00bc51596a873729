"""Choosing and creating a run's folder, and what a finished run hands back."""

import contextlib
import importlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from jaxrl.errors import UsageError
from jaxrl.runs import files
from jaxrl.runs.policy import Policy

SUMMARY_VERSION = 1
CONFIG = "config.toml"
SUMMARY = "summary.json"
CHECKPOINTS = "checkpoints"
PROFILE = "profile"


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever the path of its folder can.

    Of a population, `policy` is the best member of the best settings.
    """

    path: Path
    summary: dict[str, Any] = field(repr=False)
    policy: Policy

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def import_writers() -> None:
    """These take most of a second, which a run can spend while it waits for the compiler."""
    importlib.import_module("jaxrl.runs.events")
    importlib.import_module("orbax.checkpoint")


def check_free(out: Path) -> None:
    """Refuses a folder in which a run could overwrite anything."""
    if (out / CONFIG).exists():
        raise UsageError(
            f"out = '{out}' already holds a run. Choose another folder, or carry on with "
            f"`jaxrl resume {out}`."
        )
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise UsageError(f"out = '{out}' exists and is not an empty folder. Choose another.")


@contextlib.contextmanager
def created(out: Path | None, name: str, config: str) -> Iterator[Path]:
    """A new run's folder, locked."""
    folder = _create(out, name, config)
    with locked(folder):
        yield folder


def _create(out: Path | None, name: str, config: str) -> Path:
    """Makes the folder, `runs/NAME-N` by default, and claims it by writing the config."""
    stem = re.sub(r"[^\w.-]+", "-", name)
    numbered = (Path("runs", f"{stem}-{number}") for number in itertools.count(1))
    folder = out or next(path for path in numbered if not path.exists())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / CONFIG).open("x", encoding="utf-8") as file:
            file.write(config)
    except OSError as error:
        if out is None and (folder / CONFIG).exists():  # another run took this number first
            return _create(out, name, config)
        raise UsageError(f"out = '{folder}' cannot be written: {error.strerror}.") from None
    return folder


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second process from writing to a run. The lock ends with its process."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UsageError(f"{folder} is in use by a run that is still going.") from None
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def write_summary(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary as a reader of the file will see it."""
    text = json.dumps({"format_version": SUMMARY_VERSION, **summary}, indent=2)
    files.write_whole(folder / SUMMARY, f"{text}\n".encode())
    return json.loads(text)
