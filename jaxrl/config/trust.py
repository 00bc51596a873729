"""A stored run may name code, a program or a path only if the user allows it, or names it again."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from jaxrl.config import literals
from jaxrl.config.literals import Missing
from jaxrl.config.parsers import literal
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError

MODULES = ("encoder", "network")
OF_ENV = ("env", "backend", "env_kwargs", "wrapper")
ALLOW = "Allow it with --trust (trust=True)"
OPTIONS = ("env_kwargs", "eval_env_kwargs")
PATHS = ("expert", "init_from", "model_from", "pretrained")

_WORD = re.compile(r"\w[\w-]*", re.ASCII)
_TAKES_A_PLACE = re.compile(
    r"(path|dir|directory|folder|file|filename|module|program|executable)s?(\.|$)", re.IGNORECASE
)
# Those of Gymnasium's wrappers that only change observations, actions, rewards or episodes.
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


@dataclass(frozen=True)
class Trusted:
    """What a policy needs beside its description, as the user gave it in this process."""

    modules: tuple[ObjectRef, ...] = ()  # loaded
    env: Values = field(default_factory=dict, compare=False)  # the values of OF_ENV


def named(value: Any) -> Iterator[ObjectRef]:
    """The code in a setting's value."""
    for part in value if isinstance(value, tuple | list) else [value]:
        if isinstance(code := getattr(part, "code", part), ObjectRef):
            yield code


def check(owner: str, values: Mapping[str, Any]) -> None:
    """Refuses if these settings, which come from a file, could name code, a program or a path."""
    found = {name: list(_doubtful(name, value)) for name, value in values.items()}
    if found := {name: texts for name, texts in sorted(found.items()) if texts}:
        code = ", ".join(text for texts in found.values() for text in texts)
        is_code = all(any(x.is_code for x in named(values[name])) for name in found)
        what = "names code to run" if is_code else "holds what could name code, a program or a path"
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in found)
        optional = " ".join(f"--{name} none" for name in ("callbacks", "loggers") if name in found)
        spare = f", or go without it with {optional}" if optional else ""
        again = f", {'' if spare else 'or '}name it again with {flags}{spare}"
        can_repeat = found.keys().isdisjoint((*PATHS, "sweep"))
        raise UsageError(f"{owner} {what}: {code}. {ALLOW}{again * can_repeat}.")


def not_given(stored: Values, given: Values) -> Values:
    """The options in a `stored` table that those which the user has `given` do not replace."""
    both = [n for n, x in given.items() if type(x) is dict and type(stored.get(n)) is dict]
    rest = {name: x for name, x in stored.items() if name not in given}
    return rest | {name: not_given(stored[name], given[name]) for name in both}


def _doubtful(name: str, value: Any) -> Iterator[str]:
    """What in a setting's value is not known to be safe."""
    yield from (code.name for code in named(value) if code.is_code)
    if name in PATHS and value:
        yield f"{name} = {value!r:.200}"
    elif name in OPTIONS:
        yield from _not_plain(name, value)
    elif name == "sweep":
        for path, values in value.items():
            if "." in path:
                yield from _not_plain(path, literals.restored(list(map(_as_swept, values))))
            elif path in (*MODULES, *PATHS):
                swept = map(ObjectRef.of, filter(None, values)) if path in MODULES else values
                yield from (text for x in swept for text in _doubtful(path, x))
    elif name == "wrapper":
        for wrapper in (x for x in value if not x.code.is_code and not x.code.is_unresolved):
            if wrapper.code.name not in _SAFE_WRAPPERS:
                yield wrapper.code.name
            yield from _not_plain(wrapper.code.name, wrapper.options)


def _as_swept(value: Any) -> Any:
    return literal(value) if isinstance(value, str) else value


def _not_plain(path: str, value: Any) -> Iterator[str]:
    """All but numbers, flags, plain words, and lists and tables of those."""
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
    """Even one word is a path or a module if the option takes such, or if it names a run's file."""
    if not isinstance(value, str) or not value:
        return value == ""
    words = value.split(",")
    if _TAKES_A_PLACE.search(path) or not all(map(_WORD.fullmatch, words)):
        return False
    is_inside_a_run = any(map(os.path.exists, ("config.toml", "policy.safetensors")))
    files = (word + suffix for word in words for suffix in ("", ".py"))
    return not (is_inside_a_run and any(map(os.path.lexists, files)))


def modules(
    owner: str, stored: Values, given: Values, trust: bool, known: Trusted
) -> tuple[ObjectRef, ...]:
    """The loaded modules of a policy whose settings are `stored`, under their stored names."""
    if not trust and not stored.get("encoder"):  # which would then be read from `pretrained`
        check(owner, {"pretrained": stored.get("pretrained")})
    found = []
    for name in MODULES:
        code, again = stored.get(name), given.get(name)
        if again and not (isinstance(code, ObjectRef) and isinstance(again, ObjectRef)):
            raise UsageError(f"{name} would have no effect: it stands for a policy's own module.")
        if isinstance(code, ObjectRef):
            again = again or next((x for x in known.modules if x.name == code.name), None)
            if not again and not trust:
                check(owner, {name: code})
            if not again and code.is_unresolved:
                raise UsageError(
                    f"the {name} {code.short_name} was given in Python, and not stored. Give it "
                    f"again as {name}."
                )
            found.append(ObjectRef(code.name, (again or code).load()))
    return tuple(found)
