"""Finds the user's own code, written as `file.py:name` or `package.module:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.errors import UsageError, suggest


def is_reference(text: str) -> bool:
    place, _, name = text.rpartition(":")
    return _is_dotted(name) and (place.endswith(".py") or _is_dotted(place))


def anchored(reference: str, folder: Path) -> str:
    """The reference with its file, if it has one, as `located` finds it."""
    place, _, name = reference.rpartition(":")
    return f"{located(place, folder)}:{name}" if place.endswith(".py") else reference


def located(path: str, folder: Path) -> str:
    """An absolute path: in `folder` if it exists there, and else from the working directory."""
    path = os.path.expanduser(path)
    return os.path.abspath(folder / path if os.path.exists(folder / path) else path)


def load(reference: str) -> Any:
    """Runs the file or imports the module. The caller must know that the user trusts it."""
    place, _, name = reference.rpartition(":")
    if place.endswith(".py") and not os.path.isfile(place):
        raise UsageError(f"there is no file {place}.")
    try:
        module = _run_file(Path(place)) if place.endswith(".py") else _import(place)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" in line {frame.lineno}" for frame in frames if frame.filename == place]
        raise UsageError(
            f"importing {place} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{place} has no {name!r}.{suggest(name, dir(module))}") from None


def _import(name: str) -> ModuleType:
    with _searching(Path.cwd()):  # as `python -m jaxrl` does, and the `jaxrl` script does not
        return importlib.import_module(name)


def _run_file(file: Path) -> ModuleType:
    """Once for each text of a file, under a name that hides no other module."""
    digest = hashlib.sha256(os.fsencode(file) + file.read_bytes()).hexdigest()
    name = f"_jaxrl_user_{digest[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up
        try:
            with _searching(file.parent):
                spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextlib.contextmanager
def _searching(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
