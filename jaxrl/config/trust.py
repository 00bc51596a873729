"""Refuses the code, programs and paths that a stored run names, unless the user allows them."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from jaxrl.config import literals
from jaxrl.config.fields import Setting
from jaxrl.config.literals import Missing
from jaxrl.config.parsers import literal
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError

MODULES = ("algo", "encoder", "network")  # A policy's own code, which a user may give again.
OF_ENV = ("env", "backend", "env_kwargs", "reset_options", "wrapper")
OPTIONS = ("env_kwargs", "eval_env_kwargs", "reset_options", "eval_reset_options")

_WORD = re.compile(r"\w[\w-]*", re.ASCII)
_TAKES_A_PLACE = re.compile(
    r"(path|dir|directory|folder|file|filename|module|program|executable)s?(\.|$)", re.IGNORECASE
)
# These wrappers of Gymnasium's only change observations, actions, rewards or episodes.
_SAFE_WRAPPERS = (
    *("AddRenderObservation", "AddWhiteNoise", "AtariPreprocessing", "Autoreset", "ClipAction"),
    *("ClipReward", "DelayObservation", "DiscretizeAction", "DiscretizeObservation"),
    *("DtypeObservation", "FilterObservation", "FlattenObservation", "FrameStackObservation"),
    *("GrayscaleObservation", "JaxToNumpy", "MaxAndSkipObservation", "NormalizeObservation"),
    *("NormalizeReward", "ObstructView", "OrderEnforcing", "PassiveEnvChecker"),
    *("RecordEpisodeStatistics", "RenderCollection", "RepeatAction", "RescaleAction"),
    *("RescaleObservation", "ReshapeObservation", "ResizeObservation", "StickyAction"),
    *("TimeAwareObservation", "TimeLimit"),
)


class UntrustedError(UsageError):
    """Something stored names code or a path, and the user has not allowed it."""


@dataclass(frozen=True)
class Trusted:
    """What a policy needs beside its description, as the user gave it in this process.

    Attributes:
        modules: The loaded code that builds its network.
        env: The values of the settings in `OF_ENV`.
    """

    modules: tuple[ObjectRef, ...] = ()
    env: Values = field(default_factory=dict, compare=False)


def named(value: Any) -> Iterator[ObjectRef]:
    """Yields the references to code in a setting's value."""
    for part in value if isinstance(value, tuple | list) else [value]:
        code = getattr(part, "code", part)
        if isinstance(code, ObjectRef):
            yield code


def check(
    owner: str,
    values: Mapping[str, Any],
    declarations: Mapping[str, Setting] | None = None,
    offers_trust: bool = True,
) -> None:
    """Refuses stored settings that could name code, a program or a path.

    Args:
        owner: The run or the policy that stored them, for the message.
        values: The parsed settings.
        declarations: Their declarations, which say which are paths and how swept values are read.
        offers_trust: Whether the caller has a `trust` option, which the message then names.
    """
    declarations = declarations or {}
    found = {name: list(_unsafe(name, values[name], declarations)) for name in sorted(values)}
    found = {name: texts for name, texts in found.items() if texts}
    if not found:
        return
    is_code = all(any(x.is_code for x in named(values[name])) for name in found)
    what = "names code to run" if is_code else "holds what could name code, a program or a path"
    fixes = ["allow it with --trust (trust=True)"] if offers_trust else []
    without_flag = {"sweep", *(n for n, x in declarations.items() if x.is_path and not x.checksum)}
    if without_flag.isdisjoint(found):
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in found)
        fixes.append(f"name it again with {flags}")
        optional = [f"--{name} none" for name in ("callbacks", "loggers") if name in found]
        if optional:
            fixes.append(f"go without it with {' '.join(optional)}")
    fix = ", or ".join([", ".join(fixes[:-1]), fixes[-1]]) if len(fixes) > 1 else "".join(fixes)
    listed = ", ".join(text for texts in found.values() for text in texts)
    advice = f" {fix[0].upper()}{fix[1:]}." if fix else ""
    raise UntrustedError(f"{owner} {what}: {listed}.{advice}")


def not_given(run_values: Values, user_values: Values) -> Values:
    """Returns the entries of a stored run's settings that the user has not given again."""
    both = [
        n for n, x in user_values.items() if type(x) is dict and type(run_values.get(n)) is dict
    ]
    rest = {name: x for name, x in run_values.items() if name not in user_values}
    return rest | {name: not_given(run_values[name], user_values[name]) for name in both}


def _unsafe(name: str, value: Any, declarations: Mapping[str, Setting]) -> Iterator[str]:
    """Yields whatever in a setting's value is not known to be safe."""
    yield from (code.name for code in named(value) if code.is_code)
    if name in declarations and declarations[name].is_path and value:
        yield f"{name} = {value!r:.200}"
    elif name in OPTIONS:
        yield from _not_plain(name, value)
    elif name == "sweep":
        for path, values in value.items():
            if path.startswith("env_kwargs."):
                yield from _not_plain(path, literals.restored(list(map(_as_swept, values))))
            elif (
                path in declarations and declarations[path].sweepable
            ):  # Any other is refused before its use.
                for x in values:
                    yield from _unsafe(path, declarations[path].parse(x), declarations)
    elif name == "wrapper":
        for wrapper in (x for x in value if not x.code.is_code and not x.code.is_unresolved):
            if wrapper.code.name not in _SAFE_WRAPPERS:
                yield wrapper.code.name
            yield from _not_plain(wrapper.code.name, wrapper.options)


def _as_swept(value: Any) -> Any:
    return literal(value) if isinstance(value, str) else value


def _not_plain(path: str, value: Any) -> Iterator[str]:
    """Yields all but numbers, flags, plain words, and lists and tables of those."""
    if isinstance(value, dict):
        for key, part in value.items():
            if not isinstance(key, Number) and not (isinstance(key, str) and _WORD.fullmatch(key)):
                yield f"{path}.{key!r:.200}"
            yield from _not_plain(f"{path}.{key}", part)
    elif isinstance(value, list | tuple | set):
        for part in value:
            yield from _not_plain(path, part)
    elif not isinstance(value, Number | Missing | None) and not _is_plain_word(path, value):
        yield f"{path} = {value!r:.200}"


def _is_plain_word(path: str, value: Any) -> bool:
    """Returns False for a word that the option takes as a place, or that names a file or folder."""
    if not isinstance(value, str) or not value:
        return value == ""
    words = value.split(",")
    if _TAKES_A_PLACE.search(path) or not all(map(_WORD.fullmatch, words)):
        return False
    is_inside_a_run = any(map(os.path.exists, ("config.toml", "policy.safetensors")))
    suffixes = ("", ".py") if is_inside_a_run else ("",)  # Elsewhere, a module is the user's.
    # Users name a run's folder after its options, as in `--env-kwargs level=easy --out easy`.
    words = [word for word in words if not os.path.exists(f"{word}/policy.safetensors")]
    return not any(os.path.lexists(word + suffix) for word in words for suffix in suffixes)
