"""Finds envs by id or by their code. A back end's package is imported only when it is asked."""

import dataclasses
import importlib
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from jaxrl.config import literals
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import DeviceEnv, HostEnv
from jaxrl.envs.env_settings import EnvId, EnvSettings
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import UsageError, suggest

BACKENDS = ("gymnax", "envpool", "gymnasium")

# No id built into gymnax looks like this, which spares Atari and MuJoCo runs its slow import.
NOT_GYMNAX = re.compile(r".*-v[2-9]|.*NoFrameskip-v0")


def read(given: Any) -> ObjectRef:
    """What the user gave as an env. It imports nothing."""
    first = given[0] if isinstance(given, tuple) and len(given) == 2 else given
    if isinstance(given, str) and given.strip():
        return ObjectRef(given.strip())
    if isinstance(given, ObjectRef) or callable(first) or hasattr(first, "step"):
        return (
            ObjectRef(ObjectRef.of(first).name, given)
            if first is not given
            else ObjectRef.of(given)
        )
    raise UsageError(
        f"env = {given!r:.200}: it must be an id such as CartPole-v1, file.py:Name, or in Python "
        "a class, a factory or an env."
    )


def find(given: Any, backend: str | None = None) -> EnvId:
    """The env of this name, or a `UsageError` with the nearest ids.

    It is the one that the user has registered, or else the first back end's. It imports the code
    that `given` names.
    """
    env = read(given)
    if env.is_code or env.is_unresolved or env.value is not None:
        return _find_code(env, backend)
    name = env.name
    backends: list[str] = []
    failures: list[str] = []
    for candidate, adapter in _adapters((backend,) if backend else _order(name), failures):
        if found := adapter.find(name):
            return dataclasses.replace(found, remark=" ".join(failures) or found.remark)
        backends.append(candidate)
    known = [env.id for candidate in backends for env in _adapter(candidate).catalogue()]
    raise UsageError(
        f"unknown env {name!r} in {', '.join(sorted(backends))}.{suggest(name, known)} "
        f"`jaxrl envs` lists the ids. For one that a package registers, write PACKAGE:{name}, and "
        f"for your own class file.py:Name. {' '.join(failures)}".rstrip()
    )


def choose(given: Any, chosen: Mapping[str, Any]) -> EnvId:
    """The env that `find` gives, on the back end that the `chosen` settings ask for or need."""
    implied = "gymnasium" if "workers" in chosen or chosen.get("wrapper") else None
    backend = chosen.get("backend") or implied
    env = find(given, backend)
    options = {*chosen.get("env_kwargs", ()), *chosen.get("eval_env_kwargs", ())}
    may_move = options and not backend and not env.source and env.family != "custom"
    if may_move and not options <= _adapter(env.backend).options(env):
        other = _adapter("gymnasium").find(read(given).name)
        env = other if other and options <= _adapter("gymnasium").options(other) else env
    if (env.backend, env.family) == ("gymnasium", "atari"):
        from jaxrl.envs import atari  # which imports Gymnasium

        return atari.as_chosen(env, chosen)
    return env


def search(text: str, backend: str | None = None) -> list[EnvId]:
    """The envs whose id or family holds `text`, in any case."""
    return [
        env
        for _, adapter in _adapters((backend,) if backend else BACKENDS, [])
        for env in adapter.catalogue()
        if text.lower() in env.id.lower() or text.lower() in env.family
    ]


def make(
    env: EnvId,
    settings: EnvSettings,
    env_resources: EnvResources | None = None,
    training: bool = False,
) -> DeviceEnv | HostEnv:
    """Checks the settings and reads the spaces. No host env steps before its `start`.

    Envs that are written in Python join `fleet`, which closes them.
    """
    if lost := list(literals.missing(settings.env_kwargs, "env_kwargs")):
        raise UsageError(f"{', '.join(lost)} was given in Python, and not stored. Give it again.")
    if env_resources and env.remark:
        env_resources.remarks.append(env.remark)
    extra = [env_resources or EnvResources(0), training] if env.backend == "gymnasium" else []
    made: DeviceEnv | HostEnv = _adapter(env.backend).make(env, settings, *extra)
    return made


def _order(name: str) -> tuple[str, ...]:
    """That in which the back ends are asked. Nothing is registered with one not yet imported."""
    if sys.modules.keys() & {"gymnasium", "gym"}:
        from jaxrl.envs.workers import registry

        if (spec := registry.registered(name)) and not registry.family(spec):
            return ("gymnasium",)
    if NOT_GYMNAX.fullmatch(name) and "gymnax" not in sys.modules:
        return ("envpool", "gymnasium", "gymnax")
    return BACKENDS


def _adapters(backends: Sequence[str], failures: list[str]) -> Iterator[tuple[str, ModuleType]]:
    """Of several back ends, it passes over those that cannot be loaded, and notes why."""
    for backend in backends:
        try:
            yield backend, _adapter(backend)
        except UsageError as error:
            if len(backends) == 1:
                raise
            failures.append(str(error))


def _find_code(env: ObjectRef, backend: str | None) -> EnvId:
    if backend == "envpool":
        raise UsageError(f"backend = 'envpool' takes ids, and {env.short_name} is Python code.")
    found: EnvId | None = _adapter("gymnasium").find_code(env, backend)
    return found or _adapter("gymnax").find_code(env)


def _adapter(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"jaxrl.envs.{backend}")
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
