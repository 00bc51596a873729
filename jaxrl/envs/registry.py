"""Keeps the env suites by name: the built-in, installed and registered ones, and the extras.

A suite's module is imported only when the suite is loaded.
"""

import re
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from jaxrl.config.user_code import ObjectRef
from jaxrl.envs.env_settings import Backend
from jaxrl.envs.jax_suites import LIBRARIES, OptionalSuite
from jaxrl.envs.suite import EnvSuite
from jaxrl.errors import UsageError, suggest

ENTRY_POINT_GROUP = "jaxrl.suites"

# The built-in suites, in the order in which an id is looked up.
BUILT_IN = {
    "gymnax": "jaxrl.envs.gymnax.suite:GymnaxSuite",
    "envpool": "jaxrl.envs.envpool.suite:EnvPoolSuite",
    "gymnasium": "jaxrl.envs.gymnasium.suite:GymnasiumSuite",
    "jax": "jaxrl.envs.jax_envs:JaxSuite",
    "torch": "jaxrl.envs.torch_envs:TorchSuite",
}

# The families whose presets an outside suite may ask for. Those of Atari and ViZDoom are left out,
# because they rely on lives and frame stacks that only the built-in suites provide.
PRESETS = (
    *("custom", "box2d", "classic", "craftax", "dm_control", "highway", "jumanji", "locomotion"),
    *("metaworld", "minatar", "minigrid", "mujoco", "pgx", "playground", "robotics", "toy_text"),
    *("jax_brax", "jax_craftax", "jax_jaxmarl", "jax_jumanji", "jax_navix", "jax_playground"),
    *("jax_robots", "torch_robots"),
)

_NAME = re.compile(r"(?!none$|null$)[a-z][a-z0-9_-]*")
_registered: dict[str, EnvSuite] = {}


def register_suite(suite: EnvSuite | type[EnvSuite]) -> None:
    """Adds an env suite for the rest of this process.

    Its name becomes a value of `backend`. An id that no other suite has then needs no `backend`.
    Registering the same class again replaces it, so a notebook's cell can run twice.

    Args:
        suite: An `EnvSuite`, or a subclass that takes no arguments.

    Raises:
        UsageError: If the suite is incomplete, or another suite has its name.
    """
    suite = _checked(suite)
    cls = type(suite)
    earlier = _registered.get(suite.name)
    if earlier is not None and type(earlier).__qualname__ != cls.__qualname__:
        raise _clash(suite.name, cls.__name__, type(earlier).__name__)
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=suite.name):
        # A package may both declare its suite and register it on import.
        if entry.module.partition(".")[0] != cls.__module__.partition(".")[0]:
            raise _clash(suite.name, cls.__name__, f"the installed {entry.value}")
    _registered[suite.name] = suite


def outside_names() -> list[str]:
    """Returns the names of the registered and the installed suites, without importing any."""
    installed = entry_points(group=ENTRY_POINT_GROUP).names
    return sorted({*_registered, *installed} - BUILT_IN.keys())


def extras() -> list[OptionalSuite]:
    """Returns the suites of jaxrl's extras, installed or not. An outside suite may take a name."""
    taken = outside_names()
    return [OptionalSuite(name) for name in LIBRARIES if name not in taken]


def load(backend: Backend) -> EnvSuite:
    """Returns the suite that a value of the setting `backend` stands for.

    If that is code, the caller must know that the user trusts it.
    """
    if isinstance(backend, ObjectRef):
        return _checked(backend.load())
    if backend in BUILT_IN:
        return _load_built_in(backend)
    if backend in _registered:
        return _registered[backend]
    return _load_installed(backend)


def check_preset(suite: EnvSuite, preset: Any) -> None:
    """Checks that an outside suite asks for a preset which exists."""
    if preset not in PRESETS:
        raise UsageError(
            f"the suite {suite.name} asks for the preset {preset!r}.{suggest(str(preset), PRESETS)}"
            f" It must be one of {', '.join(PRESETS)}."
        )


def _load_built_in(name: str) -> EnvSuite:
    try:
        return EntryPoint(name, BUILT_IN[name], ENTRY_POINT_GROUP).load()()
    except (ImportError, OSError) as error:
        fix = f"Reinstall it: pip install --force-reinstall {name}"
        if re.search(r"lib(EGL|OpenGL|GL)\w*\.so", str(error)):
            fix = (
                "It needs the system's EGL and OpenGL libraries, even for Atari. "
                "Debian and Ubuntu: apt-get install libegl1 libopengl0. "
                "Fedora: dnf install libglvnd-egl libglvnd-opengl"
            )
        elif "cannot open shared object" in str(error):
            fix = "Install the system package that provides this library"
        raise UsageError(f"{name} cannot be loaded: {error}. {fix}.") from error


def _load_installed(name: str) -> EnvSuite:
    entries = {x.value: x for x in entry_points(group=ENTRY_POINT_GROUP, name=name)}
    if not entries and name in LIBRARIES:
        return OptionalSuite(name)
    if not entries:
        known = list(dict.fromkeys([*BUILT_IN, *LIBRARIES, *outside_names()]))
        raise UsageError(
            f"backend = {name!r}: it must be one of {', '.join(known)}, or file.py:Name."
            f"{suggest(name, known)} To add a suite, install its package or call register_suite."
        )
    entry, *others = entries.values()
    if others:
        raise _clash(name, entry.value, others[0].value)
    try:
        loaded = entry.load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UsageError(f"{name} cannot be loaded from {entry.value}: {cause}.") from error
    suite = _checked(loaded)
    if suite.name != name:
        raise UsageError(
            f"the entry point {name} = {entry.value} gives a suite named {suite.name!r}. The two "
            "names must be the same."
        )
    return suite


def _checked(suite: Any) -> EnvSuite:
    """Returns an outside suite, which is built first if a class is given."""
    if isinstance(suite, type) and issubclass(suite, EnvSuite):
        try:
            suite = suite()
        except TypeError as error:
            raise UsageError(f"the suite {suite.__name__} cannot be built: {error}.") from error
    if not isinstance(suite, EnvSuite):
        raise UsageError(f"a suite must be a jaxrl.EnvSuite, and {suite!r:.100} is not.")
    name = getattr(suite, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise UsageError(
            f"the suite {type(suite).__name__} has name = {name!r}. It needs a name of lower-case "
            "letters, digits, _ and -, such as 'brax'."
        )
    if name in BUILT_IN:
        raise _clash(name, type(suite).__name__, "a built-in suite")
    check_preset(suite, suite.preset)
    return suite


def _clash(name: str, one: str, other: str) -> UsageError:
    return UsageError(f"two suites are named {name!r}: {one} and {other}. Rename or remove one.")
