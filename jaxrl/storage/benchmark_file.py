"""Reads and writes `benchmark.json`, which lists the runs of a benchmark."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from jaxrl.errors import UsageError
from jaxrl.storage import files

FILE_NAME = "benchmark.json"
FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Entry:
    """One run of a benchmark. It need not have begun.

    Attributes:
        algo: The name to report for the algorithm or its variant.
        env: The env's name.
        seeds: The seeds of its members, in order.
        steps: The budget of each.
        folder: The run's folder, relative to the benchmark's.
        settings: The settings that decide its results, but for those that have their defaults.
    """

    algo: str
    env: str
    seeds: list[int]
    steps: int
    folder: str
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


def read(folder: Path) -> list[Entry]:
    """Returns the runs of the benchmark in a folder, or none if it has no `benchmark.json`."""
    file = folder / FILE_NAME
    if not file.exists():
        return []
    try:
        stored = files.read_json(file, FORMAT_VERSION)
        return list(map(_entry, stored["runs"]))
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"{file} is damaged: it must list runs, each with its algo, env, seeds and steps, and "
            f"with a folder inside {folder}."
        ) from None


def write(folder: Path, entries: Sequence[Entry]) -> None:
    """Writes the list, with a line for each run."""
    runs = ",\n".join(f"  {json.dumps(dataclasses.asdict(entry))}" for entry in entries)
    text = f'{{"format_version": {FORMAT_VERSION}, "runs": [\n{runs}\n]}}\n'
    files.write_whole(folder / FILE_NAME, text.encode())


def _entry(stored: dict[str, Any]) -> Entry:
    entry = Entry(**{x.name: stored[x.name] for x in dataclasses.fields(Entry) if x.name in stored})
    folder = PureWindowsPath(entry.folder)  # It knows the separators and roots of every system.
    is_inside = folder.parts and not folder.anchor and ".." not in folder.parts
    kinds = [type(x) for x in (entry.algo, entry.env, entry.settings, entry.steps, *entry.seeds)]
    if not is_inside or kinds != [str, str, dict, int] + [int] * len(entry.seeds):
        raise ValueError
    return entry
