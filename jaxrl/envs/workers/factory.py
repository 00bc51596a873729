"""How one env is built, in whichever process it is to run."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import TimeLimit

from jaxrl.config import user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.envs.workers import atari, old_gym
from jaxrl.envs.workers.parallel import Team, is_pettingzoo
from jaxrl.envs.workers.registry import registered
from jaxrl.envs.workers.wrappers import Wrapper
from jaxrl.errors import UsageError, suggest


@dataclass(frozen=True)
class EnvFactory:
    """`source` is a reference, a registered spec, a class or factory, or an env that is ready."""

    source: ObjectRef
    options: dict[str, Any]
    wrappers: tuple[Wrapper, ...] = ()
    own_limit: bool = True  # whether a time limit that is registered with the env holds
    drawn: bool = False
    protocol: atari.Protocol | None = None  # the wrappers see its frames before they are stacked

    def build(self, rank: int, seed: int) -> Any:
        """A Gymnasium env or vector env."""
        env, limit = self._construct(find(self.source), {"rank": rank, "seed": seed})
        if hasattr(env, "num_envs") and hasattr(env, "step"):
            return self._checked_vector(env)
        _check(env, self.source)
        try:
            env = atari.Frames(env, self.protocol) if self.protocol else env
            for wrapper in self.wrappers:
                wrap = _wrapper(wrapper.code)
                if not _is_old(wrap) and not is_pettingzoo(env):
                    env, limit = _modern(env, limit), None
                env = wrap(env, **_arguments(wrap, wrapper.options, f"wrapper {wrapper.code}"))
            env = _modern(env, limit)
            return atari.Stack(env, self.protocol) if self.protocol else env
        except BaseException:
            with contextlib.suppress(Exception):
                env.close()
            raise

    def _construct(self, source: Any, identity: dict[str, int]) -> tuple[Any, int | None]:
        """Also returns a time limit that is still to be applied."""
        if is_ready(source):
            if self.options:
                raise UsageError("env_kwargs would have no effect: this env is built already.")
            return source, None
        options, limit = dict(self.options), None
        make: Any
        if isinstance(source, EnvSpec):
            entry = source.entry_point
            inspected = load_env_creator(entry) if isinstance(entry, str) else entry
            given = {"max_episode_steps": options.pop("max_episode_steps", None)}
            if not self.own_limit and given["max_episode_steps"] is None:
                given["max_episode_steps"] = -1
            # jaxrl checks every step itself.
            make = functools.partial(gymnasium.make, source, disable_env_checker=True, **given)
            options = source.kwargs | options
        elif hasattr(source, "entry_point"):
            inspected = make = old_gym.constructor(source)
            limit = source.max_episode_steps if self.own_limit else None
            limit, options = options.pop("max_episode_steps", limit), make.keywords | options
        elif callable(source):
            inspected = make = source
        else:
            raise UsageError(
                f"{self.source} is {source!r:.100}, and not an env's class or factory."
            )
        named = _parameters(inspected)
        offered: dict[str, Any] = {name: x for name, x in identity.items() if name in named}
        offered = {n: x for n, x in offered.items() if n not in getattr(inspected, "keywords", ())}
        metadata = getattr(inspected, "metadata", None)  # a wrapper's is a property
        modes = metadata.get("render_modes", ()) if isinstance(metadata, Mapping) else ()
        draws = "rgb_array" in modes or str(getattr(make, "__module__", "")).startswith(
            "pettingzoo."
        )
        if self.drawn and ("render_mode" in named or (draws and _is_open(named))):
            options["render_mode"] = "rgb_array"
        return make(**_arguments(inspected, offered | options, "env_kwargs")), limit

    def _checked_vector(self, env: Any) -> Any:
        mode = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
        if not isinstance(env, VectorEnv) or AutoresetMode(mode) != AutoresetMode.NEXT_STEP:
            raise UsageError(
                f"{self.source.short_name} is a vector env that does not reset on the step after "
                "an episode's end. Give a Gymnasium one in its default mode, "
                "AutoresetMode.NEXT_STEP, or a function that makes one env."
            )
        if self.wrappers:
            raise UsageError("wrapper applies to single envs. Wrap the vector env yourself.")
        for own in env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else ():
            old_gym.accept_seeds(own)
        return env


def find(source: ObjectRef) -> Any:
    """What `source` names. After a module, an id is looked up where the module registered it."""
    if not source.is_code:
        return source.load()
    place, name = source.parts
    module = user_code.module(place)
    spec = registered(name, old_first=place.partition(".")[0] == "gym")
    if spec and not hasattr(module, name):
        return spec
    if not user_code.is_reference(source.name):
        hint = suggest(name, gymnasium.registry)
        raise UsageError(f"importing {place} registers no env {name!r}.{hint}")
    return user_code.load(source.name)


def options_of(spec: Any) -> set[str]:
    """The options that a registered env names, in its class or in those that it builds on."""
    entry = spec.entry_point
    entry = load_env_creator(entry) if isinstance(entry, str) else entry
    makers = getattr(entry, "__mro__", [entry])
    return {"max_episode_steps"}.union(*map(_parameters, makers)) - {"self"}


def is_ready(source: Any) -> bool:
    return not isinstance(source, type) and hasattr(source, "step") and hasattr(source, "reset")


def is_for_gymnax(source: Any) -> bool:
    """Its spaces are methods, as PettingZoo's are too. Of a factory, there is no telling."""
    first = source[0] if isinstance(source, tuple) and source else source
    space = getattr(first, "action_space", None)
    return (inspect.isfunction(space) or inspect.ismethod(space)) and not is_pettingzoo(first)


def ids_of_gymnax() -> list[str]:
    return list(getattr(sys.modules.get("gymnax"), "registered_envs", ()))


def _check(env: Any, source: ObjectRef) -> None:
    if is_for_gymnax(env):
        raise UsageError(
            f"{source.short_name} makes a gymnax env. Train it with backend = 'gymnax', and "
            "without workers or wrappers."
        )
    for name in ("reset", "step", "observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise UsageError(f"{source.short_name} makes {env!r:.100}, which has no {name}.")


def _modern(env: Any, limit: int | None) -> Any:
    if is_pettingzoo(env):
        return Team(env)
    env = env if isinstance(env, gymnasium.Env) else old_gym.OldEnv(env)
    old_gym.accept_seeds(env)
    return TimeLimit(env, limit) if limit else env


def _is_old(wrap: Any) -> bool:
    return any(cls.__module__.startswith("gym.") for cls in getattr(wrap, "__mro__", ()))


def _wrapper(code: ObjectRef) -> Callable[..., Any]:
    if code.value is not None or ":" in code.name:
        return code.load()
    if code.name not in gymnasium.wrappers.__all__:
        raise UsageError(
            f"wrapper: Gymnasium has no wrapper {code}."
            f"{suggest(code.name, gymnasium.wrappers.__all__)} Write your own as file.py:{code}."
        )
    return getattr(gymnasium.wrappers, code.name)


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        # A class's own signature may be that of a generic base's `__new__`.
        own = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
        return {} if own is object.__init__ else dict(inspect.signature(own).parameters)
    except (TypeError, ValueError):
        return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}


def _is_open(named: dict[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())


def _arguments(function: Any, options: dict[str, Any], owner: str) -> dict[str, Any]:
    """Checks the names. A file has no tuples, so a list becomes one where one is declared."""
    named, made = _parameters(function), {}
    for name, value in options.items():
        if name not in named and not _is_open(named):
            known = sorted(named.keys() - {"self", "env"})
            raise UsageError(
                f"{owner}: there is no option {name!r}.{suggest(name, known)} "
                f"It has: {', '.join(known) or 'none'}."
            )
        wants = name in named and (
            isinstance(named[name].default, tuple)
            or str(named[name].annotation).removeprefix("typing.").lower().startswith("tuple")
        )
        made[name] = tuple(value) if wants and type(value) is list else _own_copy(value)
    return made


def _own_copy(value: Any) -> Any:
    """An env that changes its table of options must change neither the config nor other envs."""
    if type(value) is dict:
        return {key: _own_copy(part) for key, part in value.items()}
    return list(map(_own_copy, value)) if type(value) is list else value
