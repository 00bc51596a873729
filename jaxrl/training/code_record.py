"""Records in `code.json` which files of the user's code a run has trained with."""

import functools
import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config import trust, user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError
from jaxrl.planning.population import Population
from jaxrl.storage import files

FILE_NAME = "code.json"
FORMAT_VERSION = 1
_REPLACEABLE = ("callbacks", "loggers")  # On a resume, another file may take their place.


class CodeFile(NamedTuple):
    """A file that a setting names. `file` is its name without the folder."""

    setting: str
    file: str
    sha256: str


def of_run(population: Population) -> list[CodeFile]:
    """Returns the files that hold a run's code now. The caller must have checked trust."""
    named: dict[tuple[str, ObjectRef], None] = {}
    for experiment in population.experiments:
        own = {"algo": experiment.choice.algorithm, "env": experiment.source}
        for name, value in (own | experiment.config.settings).items():
            named |= dict.fromkeys((name, code) for code in trust.named(value))
    found = (
        CodeFile(name, file.name, hashlib.sha256(file.read_bytes()).hexdigest())
        for name, code in named
        if (file := _file_of(code)) and file.is_file()
    )
    return sorted(set(found))


def changes(folder: Path, current: list[CodeFile]) -> Iterator[str]:
    """Yields a warning for each file that is not as it was when the run last started."""
    history = _read(folder)
    before = history[-1][1] if history else []
    for code in current:
        earlier = [x for x in before if x.setting == code.setting]
        if code.setting in _REPLACEABLE:
            earlier = [x for x in earlier if x.file == code.file]
        if earlier and all(x.sha256 != code.sha256 for x in earlier):
            yield (
                f"the code of {code.setting}, in {code.file}, has changed since the run last "
                f"started. It goes on with the new code, and {folder / FILE_NAME} lists both."
            )


def extend(folder: Path, step: int, current: list[CodeFile]) -> None:
    """Notes that the run trains with these files from `step` on, unless it has done so already."""
    history = _read(folder)
    if current == (history[-1][1] if history else []):
        return
    versions = [
        {"from_step": start, "files": [x._asdict() for x in code]}
        for start, code in [*history, (step, current)]
    ]
    text = json.dumps({"format_version": FORMAT_VERSION, "versions": versions}, indent=2)
    files.write_whole(folder / FILE_NAME, f"{text}\n".encode())


def _read(folder: Path) -> list[tuple[int, list[CodeFile]]]:
    file = folder / FILE_NAME
    if not file.exists():
        return []
    try:
        stored = files.read_json(file, FORMAT_VERSION)
        return [(x["from_step"], [CodeFile(**y) for y in x["files"]]) for x in stored["versions"]]
    except (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError):
        raise UsageError(f"{file} is damaged. Remove it, and the run starts it anew.") from None


def _file_of(code: ObjectRef) -> Path | None:
    """Returns the file that a reference names, or that defines an object which is not jaxrl's."""
    location, _ = code.parts
    if not location:  # It is the name of something built in, or an env's id.
        return None
    # An object may stand in for a reference that only a stored run names, and that is not trusted.
    if not code.is_code and not user_code.is_imported(location):
        return _file_defining(code.value)
    if location.endswith(".py"):
        return Path(location)
    return _file_of_module(user_code.module(location))


def _file_defining(value: Any) -> Path | None:
    value = value[0] if isinstance(value, tuple) and value else value  # gymnax's env and parameters
    value = value.func if isinstance(value, functools.partial) else value
    if not isinstance(value, type):
        value = getattr(value, "unwrapped", value)  # a Gymnasium env inside its wrappers
    name = getattr(value, "__module__", None) or ""
    return None if name.startswith("jaxrl.") else _file_of_module(sys.modules.get(name))


def _file_of_module(module: Any) -> Path | None:
    file = getattr(module, "__file__", None)  # A notebook's cells have none.
    return Path(file) if file else None
