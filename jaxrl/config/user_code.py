"""Finds the user's own code, written as `file.py:name` or `package.module:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from jaxrl.config import parsers
from jaxrl.config.literals import name_of
from jaxrl.errors import ErrorCollector, UsageError, suggest

T = TypeVar("T")

NOT_STORED = "not stored: "
USER_MODULE = "_jaxrl_user_"


@dataclass(frozen=True, eq=False)
class ObjectRef:
    """A reference to the user's code, which is imported only by `load`.

    Attributes:
        name: `file.py:name` or `package.module:name`. For an object that was given in Python, it is
            `NOT_STORED` and the object's name, which is all that a config keeps of it.
        value: The object, if it was given in Python or has been imported, and otherwise None.
    """

    name: str
    value: Any = field(default=None, repr=False)

    @classmethod
    def of(cls, raw: Any) -> "ObjectRef":
        """Wraps a reference's text or an object. An `ObjectRef` is returned as it is."""
        if isinstance(raw, ObjectRef):
            return raw
        return cls(raw) if isinstance(raw, str) else cls(NOT_STORED + name_of(raw), raw)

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
        """Whether loading it would import code, which needs the user's trust if a file named it."""
        return self.value is None and ":" in self.name and not self.is_unresolved

    @property
    def is_unresolved(self) -> bool:
        """Whether it is the stored note of an object that must be given again in Python."""
        return self.value is None and self.name.startswith(NOT_STORED)

    @property
    def parts(self) -> tuple[str, str]:
        """The file or module, and the name within it."""
        location, _, name = self.name.rpartition(":")
        return location, name

    @property
    def short_name(self) -> str:
        """The name to show to the user, without the file or module."""
        location, name = self.parts
        # PettingZoo gives every env's factory this name, so the module's name says more.
        if not self.name.startswith(NOT_STORED) and location and name == "parallel_env":
            return Path(location).stem if location.endswith(".py") else location.rpartition(".")[2]
        return name.strip()

    def stands_for(self, other: "ObjectRef") -> bool:
        """Returns whether this names the same code as `other`, or can replace it if unresolved."""
        return self.short_name == other.short_name or (other.is_unresolved and ":" in self.name)

    def with_absolute_path(self, folder: Path) -> "ObjectRef":
        """Returns the reference with the path of its file, if any, made absolute by `located`."""
        location, name = self.parts
        if not self.is_code or not location.endswith(".py"):
            return self
        return ObjectRef(f"{located(location, folder)}:{name}")

    def load(self) -> Any:
        """Returns the object, and imports it if needed. The caller must have checked trust."""
        if self.is_unresolved:
            raise UsageError(
                f"{self.short_name} was given in Python, and not stored. Give it again."
            )
        return load(self.name) if self.value is None else self.value

    def loaded(self) -> "ObjectRef":
        """Returns a reference of the same name that holds the imported object."""
        return ObjectRef(self.name, self.load())


def is_reference(text: str) -> bool:
    """Returns whether `text` has the form `file.py:name` or `package.module:name`."""
    location, name = ObjectRef(text).parts
    return _is_dotted(name) and (location.endswith(".py") or _is_dotted(location))


def read_callable(raw: Any, form: str) -> ObjectRef:
    """Reads a class or a function, or a reference to one, and imports nothing.

    `form` completes the sentence "it must be ..." in the error for anything else.
    """
    code = ObjectRef.of(raw)
    if not (callable(code.value) or code.is_unresolved or is_reference(code.name)):
        raise ValueError(form)
    return code


def located(path: str, folder: Path) -> str:
    """Returns `path` as an absolute one: in `folder` if it is there, else in the working folder."""
    path = os.path.expanduser(path)
    return os.path.abspath(folder / path if os.path.exists(folder / path) else path)


def load(reference: str) -> Any:
    """Imports and returns what a reference names. The caller must have checked trust."""
    location, name = ObjectRef(reference).parts
    found = module(location)
    try:
        return functools.reduce(getattr, name.split("."), found)
    except AttributeError:
        raise UsageError(f"{location} has no {name!r}.{suggest(name, dir(found))}") from None


def module(location: str) -> ModuleType:
    """Runs a `.py` file or imports a module by its name, and returns the module."""
    if location.endswith(".py") and not os.path.isfile(location):
        raise UsageError(f"there is no file {location}.")
    try:
        return _run_file(Path(location)) if location.endswith(".py") else _import(location)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f" in line {frame.lineno}" for frame in frames if frame.filename == location]
        raise UsageError(
            f"importing {location} failed{''.join(lines[-1:])}: {type(error).__name__}: {error}"
        ) from error


def may_be_id(code: ObjectRef) -> bool:
    """Returns whether a module lacks the name, which may then be an id that it registers."""
    if not code.is_code:
        return False
    place, name = code.parts
    return not hasattr(module(place), name.partition(".")[0])


def is_imported(location: str) -> bool:
    """Returns whether this process has run a `.py` file or imported a module already."""
    run = (x.__file__ for name, x in list(sys.modules.items()) if name.startswith(USER_MODULE))
    return location in sys.modules or location in run


def _import(name: str) -> ModuleType:
    with _searching(Path.cwd()):  # as `python -m jaxrl` does, and the `jaxrl` script does not
        return importlib.import_module(name)


def _run_file(file: Path) -> ModuleType:
    """Runs a file once for each version of its text, under a name that hides no other module."""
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
    """Puts `folder` first on `sys.path`, and afterwards last, for the code's later imports."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def parse_objects(
    raw: Any, accepts: Callable[[Any], bool], kind: str, built_in: Mapping[str, Any] | None = None
) -> tuple[ObjectRef, ...]:
    """Reads one or more objects, or references to them. It imports nothing.

    Args:
        raw: An object, a reference such as "file.py:name", a list of those, or "none".
        accepts: Returns whether an object is of the right kind.
        kind: Names that kind in an error, in the plural.
        built_in: jaxrl's own objects of that kind, which are given by name.
    """
    references = []
    built_in = built_in or {}
    for part in raw if isinstance(raw, list | tuple) else [raw]:
        names = parsers.names(part.lower()) if isinstance(part, str) else ()
        if names and built_in.keys() >= set(names):
            named = (ObjectRef(name, built_in[name]) for name in names)
            references += [x for x in named if x not in references]
            continue
        is_named = isinstance(part, str) and (ObjectRef(part).is_unresolved or is_reference(part))
        if is_named or accepts(part):
            references.append(ObjectRef.of(part))
        elif str(part).lower() != "none":
            raise ValueError(f"{kind}, each written as file.py:name or package.module:name")
    return tuple(references)


def load_objects(
    references: Sequence[ObjectRef],
    kind: str,
    check: Callable[[str, Any], T],
    warn: Callable[[str], None],
) -> list[T]:
    """Imports the objects, and leaves out with a warning those that a config could not store.

    Args:
        references: The result of `parse_objects`. The caller must know that the user trusts them.
        kind: Names their kind in messages, in the singular.
        check: Takes a name and its object, and returns the result or raises a `UsageError`.
        warn: Receives the text of each warning.
    """
    loaded = []
    errors = ErrorCollector()
    for reference in references:
        name = reference.name.removeprefix(NOT_STORED)
        if reference.is_unresolved:
            warn(f"the {kind} {name} was given in Python, so it is left out. Give it again.")
            continue
        with errors.noted(f"{kind}s: "):
            loaded.append(check(name, reference.load()))
    errors.raise_if_any()
    return loaded
