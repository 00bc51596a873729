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
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.config.literals import name_of
from jaxrl.errors import UsageError, suggest

NOT_STORED = "not stored: "
USER_MODULE = "_jaxrl_user_"


@dataclass(frozen=True, eq=False)
class ObjectRef:
    """Code that is named, and not yet imported; or an object, of which a config keeps a note."""

    name: str
    value: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, given: Any) -> "ObjectRef":
        if isinstance(given, ObjectRef):
            return given
        return cls(given) if isinstance(given, str) else cls(NOT_STORED + name_of(given), given)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.name)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ObjectRef) and self.name == other.name and self.value is other.value
        )

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_code(self) -> bool:
        """Whether using it imports what a file could have named."""
        return self.value is None and ":" in self.name and not self.is_unresolved

    @property
    def is_unresolved(self) -> bool:
        return self.value is None and self.name.startswith(NOT_STORED)

    @property
    def parts(self) -> tuple[str, str]:
        """Its file or module, and the name in that."""
        place, _, name = self.name.rpartition(":")
        return place, name

    @property
    def short_name(self) -> str:
        place, name = self.parts
        if (
            not self.name.startswith(NOT_STORED) and place and name == "parallel_env"
        ):  # what PettingZoo calls every factory
            return Path(place).stem if place.endswith(".py") else place.rpartition(".")[2]
        return name.strip()

    def stands_for(self, other: "ObjectRef") -> bool:
        """Whether it is `other`, or code that the user gives again in its place."""
        return self.short_name == other.short_name or (other.is_unresolved and ":" in self.name)

    def with_absolute_path(self, folder: Path) -> "ObjectRef":
        """With its file, if it has one, as `located` finds it."""
        place, name = self.parts
        if not self.is_code or not place.endswith(".py"):
            return self
        return ObjectRef(f"{located(place, folder)}:{name}")

    def load(self) -> Any:
        """The caller must know that the user trusts it."""
        if self.is_unresolved:
            raise UsageError(
                f"{self.short_name} was given in Python, and not stored. Give it again."
            )
        return load(self.name) if self.value is None else self.value

    def loaded(self) -> "ObjectRef":
        return ObjectRef(self.name, self.load())


def is_reference(text: str) -> bool:
    """Returns whether `text` has the form `file.py:name` or `package.module:name`."""
    place, name = ObjectRef(text).parts
    return _is_dotted(name) and (place.endswith(".py") or _is_dotted(place))


def read_callable(given: Any, form: str) -> ObjectRef:
    """Reads a class or a function, or a reference to one, and imports nothing.

    `form` completes the sentence "it must be ..." in the error for anything else.
    """
    code = ObjectRef.of(given)
    if not (callable(code.value) or code.is_unresolved or is_reference(code.name)):
        raise ValueError(form)
    return code


def located(path: str, folder: Path) -> str:
    """An absolute path: in `folder` if it exists there, and else from the working directory."""
    path = os.path.expanduser(path)
    return os.path.abspath(folder / path if os.path.exists(folder / path) else path)


def load(reference: str) -> Any:
    """What a reference names. The caller must know that the user trusts it."""
    place, name = ObjectRef(reference).parts
    found = module(place)
    try:
        return functools.reduce(getattr, name.split("."), found)
    except AttributeError:
        raise UsageError(f"{place} has no {name!r}.{suggest(name, dir(found))}") from None


def module(place: str) -> ModuleType:
    """Runs the file or imports the module."""
    if place.endswith(".py") and not os.path.isfile(place):
        raise UsageError(f"there is no file {place}.")
    try:
        return _run_file(Path(place)) if place.endswith(".py") else _import(place)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" in line {frame.lineno}" for frame in frames if frame.filename == place]
        raise UsageError(
            f"importing {place} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error


def _import(name: str) -> ModuleType:
    with _searching(Path.cwd()):  # as `python -m jaxrl` does, and the `jaxrl` script does not
        return importlib.import_module(name)


def _run_file(file: Path) -> ModuleType:
    """Once for each text of a file, under a name that hides no other module."""
    digest = hashlib.sha256(os.fsencode(file) + file.read_bytes()).hexdigest()
    name = f"{USER_MODULE}{digest[:16]}"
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
    """The folder stays at the end of the path, for what the code imports later."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))
