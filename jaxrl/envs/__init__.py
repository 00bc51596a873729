"""Finds envs by id. A back end's package is imported only when it is asked."""

import importlib
import re
import sys
from types import ModuleType

from jaxrl.envs.settings import EnvId, EnvSettings
from jaxrl.errors import UsageError, suggest
from jaxrl.types import DeviceEnv, HostEnv

BACKENDS = ("gymnax", "envpool")

# No id built into gymnax looks like this, which spares Atari and MuJoCo runs its slow import.
NOT_GYMNAX = re.compile(r".*-v[2-9]|.*NoFrameskip-v0")


def find(name: str, backend: str | None = None) -> EnvId:
    """The first back end's env of this name, or a `UsageError` with the nearest ids."""
    if not isinstance(name, str):
        raise UsageError(f"env = {name!r}: it must be an id, such as 'CartPole-v1'.")
    backends = (backend,) if backend else BACKENDS
    if not backend and NOT_GYMNAX.fullmatch(name) and "gymnax" not in sys.modules:
        backends = BACKENDS[::-1]
    for candidate in backends:
        if found := _adapter(candidate).find(name):
            return found
    known = [env.id for candidate in backends for env in _adapter(candidate).catalogue()]
    raise UsageError(
        f"unknown env {name!r} in {' and '.join(sorted(backends))}.{suggest(name, known)} "
        "`jaxrl envs` lists the ids."
    )


def search(text: str, backend: str | None = None) -> list[EnvId]:
    """The envs whose id or family holds `text`, in any case."""
    return [
        env
        for candidate in ((backend,) if backend else BACKENDS)
        for env in _adapter(candidate).catalogue()
        if text.lower() in env.id.lower() or text.lower() in env.family
    ]


def make(env: EnvId, settings: EnvSettings) -> DeviceEnv | HostEnv:
    """Checks the settings and reads the spaces. No host env runs before its `start`."""
    made: DeviceEnv | HostEnv = _adapter(env.backend).make(env, settings)
    return made


def _adapter(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{backend}")
    except (ImportError, OSError) as error:
        fix = f"Reinstall it: pip install --force-reinstall {backend}"
        if re.search(r"lib(EGL|OpenGL|GL)\w*\.so", str(error)):
            fix = (
                "It needs the system's EGL and OpenGL libraries, even for Atari. "
                "Debian and Ubuntu: apt-get install libegl1 libopengl0. "
                "Fedora: dnf install libglvnd-egl libglvnd-opengl"
            )
        elif "cannot open shared object" in str(error):
            fix = "Install the system package that provides this library"
        raise UsageError(f"{backend} cannot be loaded: {error}. {fix}.") from error
