"""Puts off the imports that an env package makes only for drawing."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any


class _StandIn(ModuleType):
    """Imports the real module when something is first asked of it."""

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        _withdraw()
        return getattr(importlib.import_module(self.__name__), attribute)


@contextlib.contextmanager
def deferring(package: str, *submodules: str) -> Iterator[None]:
    """Within the block, importing `package` or its `submodules` gives stand-ins."""
    if package not in sys.modules:
        sys.modules[package] = parent = _StandIn(package)
        for name in submodules:
            sys.modules[f"{package}.{name}"] = child = _StandIn(f"{package}.{name}")
            setattr(parent, name, child)
    try:
        yield
    finally:
        _withdraw()


def _withdraw() -> None:
    for name, module in list(sys.modules.items()):
        if type(module) is _StandIn:
            del sys.modules[name]
