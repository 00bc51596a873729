"""Offers the env suites that are installed as extras, each in a module of its name.

A suite's library takes seconds to import, and may be absent. So its ids are listed in `ids.toml`,
and its module is imported only to make an env.
"""

import contextlib
import functools
import importlib
import io
import sys
import tomllib
from collections.abc import Iterator
from importlib import resources, util
from typing import Any

from jaxrl.config import user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import HostEnv, JaxEnv
from jaxrl.envs.env_settings import EnvId
from jaxrl.envs.suite import EnvContext, EnvSuite
from jaxrl.errors import UsageError, install_command

# The name of each back end and its extra, and the library that it imports.
LIBRARIES = {
    "playground": "mujoco_playground",
    "brax": "brax",
    "craftax": "craftax",
    "jumanji": "jumanji",
    "navix": "navix",
    "jaxmarl": "jaxmarl",
    "mjlab": "mjlab",
}
_ELSEWHERE = {"mjlab": "jaxrl.envs.torch_envs.mjlab"}  # The module of a suite that is not in JAX.

ROBOTS = "jax_robots"  # The family of Playground's robots, and of the user's own.

# An env gets this in place of its own time limit, so that it reports only terminations.
NO_LIMIT = 2**31 - 1


class OptionalSuite(EnvSuite):
    """Stands in for the suite of an extra, which it imports when an env is made."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.preset = list(known_ids(name).values())[-1]

    @property
    def is_installed(self) -> bool:
        return util.find_spec(LIBRARIES[self.name]) is not None

    def ids(self) -> list[str]:
        """Returns the known ids, and any that the user has registered with the library."""
        known = list(known_ids(self.name))
        if not sys.modules.get(LIBRARIES[self.name]):
            return known
        return list(dict.fromkeys([*known, *self._load().ids()]))

    def preset_for(self, env_id: str) -> str:
        known = known_ids(self.name)
        if env_id not in known and self.name == "playground":
            return self._load().preset_for(env_id)
        return known.get(env_id, self.preset)

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> JaxEnv | HostEnv:
        suite = self._load()
        with contextlib.redirect_stdout(sys.stderr):  # Some envs report on downloads and caches.
            return suite.make(env_id, options, context)

    def _load(self) -> EnvSuite:
        install = install_command(self.name)
        if self.name == "navix" and sys.version_info < (3, 12):
            install += ", with Python 3.12 or newer"
        if not self.is_installed:
            raise UsageError(f"this env needs the extra {self.name}: {install}.")
        module = _ELSEWHERE.get(self.name, f"{__name__}.{self.name}")
        try:
            with _without_prints():
                return importlib.import_module(module).Suite()
        except ImportError as error:
            raise UsageError(f"{self.name} cannot be loaded: {error}. Run {install}.") from error


def find_robot(code: ObjectRef, insist: bool) -> EnvId | None:
    """Returns the Playground env that the user's code stands for, or None. It imports the code.

    Args:
        code: An `MjxEnv`, its class, or an id that its module registers with Playground.
        insist: Whether to take any other object for a function that makes an `MjxEnv`.
    """
    if user_code.may_be_id(code):
        is_imported = sys.modules.get(LIBRARIES["playground"])
        return OptionalSuite("playground").find(code.parts[1]) if is_imported else None
    code = code.loaded()
    library = sys.modules.get(LIBRARIES["playground"])
    source = getattr(code.value, "func", code.value)
    cls = source if isinstance(source, type) else type(source)
    if insist or (library and issubclass(cls, library.MjxEnv)):
        return EnvId("playground", code.short_name, ROBOTS, source=code)
    return None


@contextlib.contextmanager
def _without_prints() -> Iterator[None]:
    """Drops what a library prints as it is imported, and restores the streams afterwards.

    JaxMARL's import sets both streams to the process's original ones, which silences a notebook.
    """
    streams = {name: getattr(sys, name) for name in ("stdout", "__stdout__", "stderr")}
    vars(sys).update(dict.fromkeys(("stdout", "__stdout__"), io.StringIO()))
    try:
        yield
    finally:
        vars(sys).update(streams)


@functools.cache
def known_ids(suite: str) -> dict[str, str]:
    """Returns the ids that come with a suite, and the family of each."""
    tables = tomllib.loads(resources.files(__name__).joinpath("ids.toml").read_text("utf-8"))
    return {env_id: family for family, ids in tables[suite].items() for env_id in ids}


def failed_download(env_id: str, what: str, error: Exception) -> UsageError:
    """Returns the error for an env whose files could not be fetched."""
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return UsageError(
        f"{env_id} needs {what}, and the download failed ({cause}). Make the env once on a "
        "machine with a network."
    )
