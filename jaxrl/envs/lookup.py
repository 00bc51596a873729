"""Finds an env by its id or its code, and builds it with the suite that has it."""

import contextlib
import dataclasses
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.config import literals
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import DeviceEnv, HostEnv, JaxEnv
from jaxrl.envs import jax_envs, jax_suites, params, registry, torch_envs
from jaxrl.envs.adapters import first_observations
from jaxrl.envs.adapters.autoreset import AutoResetEnv
from jaxrl.envs.adapters.staggering import StaggeredEnv
from jaxrl.envs.env_settings import Backend, EnvId, EnvSettings
from jaxrl.envs.suite import EnvContext, EnvSuite
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import EnvError, UsageError, suggest
from jaxrl.spaces import origins

# No id built into gymnax looks like this, which spares Atari and MuJoCo runs its slow import.
NOT_GYMNAX = re.compile(r".*-v[2-9]|.*NoFrameskip-v0")

# The folders of jaxrl, JAX and NumPy. An error is reported at its last line outside these.
_LIBRARIES = (Path(__file__).parents[1], Path(jax.__file__).parent, Path(np.__file__).parent)


def read(source: Any) -> ObjectRef:
    """Returns a reference to what the user gave as an env. It imports nothing."""
    if isinstance(source, str) and source.strip():
        return ObjectRef(source.strip())
    if isinstance(source, ObjectRef):
        return source
    is_gymnax_pair = isinstance(source, tuple) and len(source) == 2
    env = source[0] if is_gymnax_pair else source
    if callable(env) or hasattr(env, "step"):
        return ObjectRef(ObjectRef.of(env).name, source)
    raise UsageError(
        f"env = {source!r:.200}: it must be an id such as CartPole-v1, file.py:Name, or in Python "
        "a class, a factory or an env."
    )


def find(source: Any, backend: Backend | None = None) -> EnvId:
    """Finds an env, and imports any code that names it.

    An id is looked up among the user's own registrations, then in the built-in suites, the
    outside ones and jaxrl's extras. So installing a suite never changes what an existing id trains.

    Args:
        source: An id, `file.py:Name`, a class, a factory or an env.
        backend: The only suite to look in, if any.

    Raises:
        UsageError: If no suite has the id, or several outside suites do.
    """
    env = read(source)
    if env.is_code or env.is_unresolved or env.value is not None:
        return _find_code(env, backend)
    if backend:
        suite = registry.load(backend)
        found = _find_in(backend, suite, env.name)
        if not found:
            raise _unknown(env.name, [suite], [])
        return found
    return _find_anywhere(env.name)


def choose(source: Any, user_settings: Mapping[str, Any]) -> EnvId:
    """Finds an env in the suite that the user's settings ask for or imply.

    `workers` and `wrapper` imply Gymnasium, and so does an option that only its env has, or one
    for the resets of an id that it has too.
    """
    backend = user_settings.get("backend")
    if not backend and ("workers" in user_settings or user_settings.get("wrapper")):
        backend = "gymnasium"
    env = find(source, backend)
    options = {*user_settings.get("env_kwargs", ()), *user_settings.get("eval_env_kwargs", ())}
    may_move = not backend and not env.source and env.family != "custom"
    for_resets = user_settings.get("reset_options") or user_settings.get("eval_reset_options")
    if may_move and (
        (for_resets and env.family != "atari")  # Gymnasium's Atari games ignore those.
        or (options and not options <= registry.load(env.backend).option_names(env))
    ):
        gymnasium = registry.load("gymnasium")
        other = gymnasium.find(read(source).name)
        if other and options <= gymnasium.option_names(other):
            env = other
    if env.backend == "gymnasium" and env.family == "atari":
        from jaxrl.envs.envpool import atari  # It imports Gymnasium.

        return atari.with_protocol_choice(env, user_settings)
    return env


def search(text: str, backend: Backend | None = None) -> list[EnvId]:
    """Returns the envs whose id or family contains `text`, in upper or lower case."""
    if backend:
        suites = [registry.load(backend)]
    else:
        names = [*registry.BUILT_IN, *registry.outside_names()]
        suites = list(_load_each(names, failures=[]))
        suites += [suite for suite in registry.extras() if suite.is_installed]
    envs = (EnvId(x.name, env_id, x.preset_for(env_id)) for x in suites for env_id in x.ids())
    return [env for env in envs if text.lower() in env.id.lower() or text.lower() in env.family]


def is_same_backend(requested: Backend, of_run: Backend | None) -> bool:
    """Returns whether `requested` is a stored run's suite, which may be given again as code."""
    if not isinstance(requested, ObjectRef):
        return requested == of_run
    if isinstance(of_run, ObjectRef):
        return requested.stands_for(of_run)
    return registry.load(requested).name == of_run


def make(
    env: EnvId,
    settings: EnvSettings,
    env_resources: EnvResources | None = None,
    training: bool = False,
) -> DeviceEnv | HostEnv:
    """Builds an env for the collectors, and checks the settings against it.

    Args:
        env: The result of `find` or `choose`.
        settings: The run's env settings.
        env_resources: The run's resources, which close any processes that the env starts.
        training: Whether the env is for training, and not for evaluation.

    Returns:
        The env. A host env takes no step before its `start` is called.
    """
    missing = [
        *literals.missing(settings.env_kwargs, "env_kwargs"),
        *literals.missing(settings.reset_options, "reset_options"),
    ]
    if missing:
        names = ", ".join(missing)
        raise UsageError(f"{names} was given in Python, and not stored. Give it again.")
    if settings.reset_options and env.backend != "gymnasium":
        raise UsageError(
            f"reset_options would have no effect: it needs a Gymnasium env, and the resets of "
            f"{env} take no options."
        )
    if settings.domain_randomization and env.backend != "playground":
        raise UsageError(
            f"domain_randomization needs an env of the back end playground, and {env} is none. "
            "Use randomize to draw another env's parameters."
        )
    resources = env_resources or EnvResources(0)
    if env.notice:
        resources.notices.append(env.notice)
    suite = registry.load(env.backend)
    context = EnvContext(env, settings, resources, training)
    with_options = f" with env_kwargs = {settings.env_kwargs!r:.300}" if settings.env_kwargs else ""
    with _as_usage_error(f"{suite.name} cannot run {env.id}{with_options}"):
        made = suite.make(env.id, dict(settings.env_kwargs), context)
        built = _on_device(made, context) if isinstance(made, JaxEnv) else made
    if not isinstance(built, AutoResetEnv | HostEnv):
        raise UsageError(
            f"{type(suite).__name__}.make returned {made!r:.100}. It must return a jaxrl.JaxEnv "
            "or a jaxrl.HostEnv."
        )
    if isinstance(built, HostEnv):
        _check_host_env(built, settings)
    raw = built.spec.preprocessor.raw
    if env.backend == "envpool" and any(box.origin for box in spaces.boxes(raw)):
        raise UsageError("the policy's observations have an origin, which envpool cannot subtract.")
    # A Gymnasium env finds its origins itself, and envpool's observations need none.
    needs_origins = first_observations.are_needed(raw, settings.view, training)
    if env.backend in ("gymnasium", "envpool") or not needs_origins:
        return built
    view = dataclasses.replace(
        settings.view, origins=origins.find(raw, first_observations.of(built))
    )
    if view.origins == origins.as_setting(raw):
        return built
    return make(env, dataclasses.replace(settings, view=view), resources, training)


def _on_device(env: JaxEnv, context: EnvContext) -> AutoResetEnv:
    settings = context.settings
    if settings.stagger_episodes and not len(env.possible_agents):
        if time_limit := settings.time_limit or env.time_limit:
            return StaggeredEnv(env, settings, time_limit)
        context.resources.notices.append(
            "episodes are not staggered, since the env declares no time limit. Give time_limit"
        )
    return AutoResetEnv(env, settings)


def _find_in(backend: Backend, suite: EnvSuite, name: str) -> EnvId | None:
    """Looks an id up in one suite, which the result names as `backend`."""
    with _as_usage_error(f"{suite.name} cannot look up {name!r}"):
        found = suite.find(name)
    if not found:
        return None
    if backend not in registry.BUILT_IN:
        registry.check_preset(suite, found.family)
    return dataclasses.replace(found, backend=backend)


def _find_anywhere(name: str) -> EnvId:
    failures: list[str] = []
    searched = []
    for suite in _load_each(_built_in_order(name), failures):
        found = _find_in(suite.name, suite, name)
        if found:
            return dataclasses.replace(found, notice=" ".join(failures) or found.notice)
        searched.append(suite)

    candidates = []
    for suite in _load_each(registry.outside_names(), failures):
        try:
            found = _find_in(suite.name, suite, name)
        except UsageError as error:
            failures.append(str(error))
            continue
        searched.append(suite)
        if found:
            candidates.append(found)
    if not candidates:
        searched += (extras := registry.extras())
        candidates = [found for suite in extras if (found := _find_in(suite.name, suite, name))]
    if not candidates:
        raise _unknown(name, searched, failures)
    if len(candidates) > 1:
        owners = " and ".join(env.backend_name for env in candidates)
        raise UsageError(f"the suites {owners} each have an env {name!r}. Pick one with --backend.")
    return dataclasses.replace(candidates[0], notice=" ".join(failures))


def _built_in_order(name: str) -> list[str]:
    """Returns the built-in suites in the order in which they are asked for an id.

    The user cannot have registered anything with a library that has not been imported yet.
    """
    if sys.modules.keys() & {"gymnasium", "gym"}:
        from jaxrl.envs.workers.registry import family, registered  # It imports Gymnasium.

        spec = registered(name)
        if spec and not family(spec):
            return ["gymnasium"]
    if NOT_GYMNAX.fullmatch(name) and "gymnax" not in sys.modules:
        return sorted(registry.BUILT_IN, key=lambda suite: suite == "gymnax")
    return list(registry.BUILT_IN)


def _load_each(names: Iterable[str], failures: list[str]) -> Iterator[EnvSuite]:
    """Loads suites one at a time. It skips any that fails, and adds the reason to `failures`."""
    for name in names:
        try:
            yield registry.load(name)
        except UsageError as error:
            failures.append(str(error))


def _unknown(name: str, searched: list[EnvSuite], failures: list[str]) -> UsageError:
    ids = {suite.name: list(suite.ids()) for suite in searched}
    where = sorted(suite for suite in ids if ids[suite] or len(ids) == 1)
    hint = suggest(name, (env_id for suite_ids in ids.values() for env_id in suite_ids))
    return UsageError(
        f"unknown env {name!r} in {', '.join(where)}.{hint} `jaxrl envs` lists the ids. For one "
        f"that a package registers, write PACKAGE:{name}, and for your own class file.py:Name. "
        f"{' '.join(failures)}".rstrip()
    )


def _find_code(env: ObjectRef, backend: Backend | None) -> EnvId:
    """Finds the built-in suite that runs an env which is given as code."""
    if backend in (None, "playground"):
        if robot := jax_suites.find_robot(env, insist=bool(backend)):
            return robot
        if backend:
            raise UsageError(f"{env} is neither an MjxEnv nor an id that its module registers.")
    if backend == "torch" or (not backend and torch_envs.is_torch_env(env)):
        return EnvId("torch", env.short_name, torch_envs.FAMILY, source=env.loaded())
    if backend not in (None, "jax", "gymnasium", "gymnax"):
        name = registry.load(backend).name
        raise UsageError(f"backend = {name!r} takes ids, and {env.short_name} is Python code.")
    if backend == "jax" or jax_envs.is_jax_env(env):
        if backend not in (None, "jax"):
            raise UsageError(
                f"{env.short_name} is a JaxEnv, which {backend} cannot run. Leave out backend, "
                "workers and wrapper."
            )
        return EnvId("jax", env.short_name, "custom", source=env.loaded())
    found = None
    if backend != "gymnax":
        gymnasium: Any = registry.load("gymnasium")
        found = gymnasium.find_code(env, insist=backend == "gymnasium")
    if not found:
        gymnax: Any = registry.load("gymnax")
        found = gymnax.find_code(env)
    return found


def _check_host_env(env: HostEnv, settings: EnvSettings) -> None:
    """Checks that a host env is complete, and has not ignored a setting."""
    name = type(env).__name__
    if not hasattr(env, "spec"):
        raise UsageError(f"{name} has no spec. Take it from context.timestep_builder(...).")
    if settings.env_groups not in (None, env.groups):
        raise UsageError(f"env_groups = {settings.env_groups}, but {name} has {env.groups}.")
    if env.info_keys != settings.log_info:
        raise UsageError(
            f"log_info = {settings.log_info}, but {name} has info_keys = {env.info_keys}."
        )
    params.fixed(env, settings.env_params)
    if env.env_loop == "stepwise":
        settings.loop(f"a compiled program cannot step {name}")


@contextlib.contextmanager
def _as_usage_error(attempt: str) -> Iterator[None]:
    """Reports an exception from a suite's or an env's code in one line, with its place."""
    try:
        yield
    except (UsageError, EnvError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        places = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename != contextlib.__file__
            and not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        ]
        raise UsageError(f"{attempt}: {cause}{places[-1] if places else ''}") from error
