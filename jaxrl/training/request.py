"""What a user has asked for, in a run file and in flags or keywords."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.algorithms import ALGORITHMS, algorithm_class
from jaxrl.config import fields, trust, user_code
from jaxrl.config.fields import Setting, override, parse_valid
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.envs import suites
from jaxrl.errors import ErrorCollector, UsageError, suggest
from jaxrl.storage import config_file, files, migrations, run_file
from jaxrl.training.resolve import known_settings
from jaxrl.training.run_settings import LaunchSettings, OutputSettings

_declared = functools.cache(fields.declared)
_OF_ONE_START = fields.declared(LaunchSettings, OutputSettings)


@dataclass(frozen=True)
class RunRequest:
    """Its values are parsed, and those with a mistake are left out."""

    algo: str
    env: ObjectRef | None
    same_env: bool  # whether the file was written for this env
    stored: Values  # the run's settings in the file
    given: Values  # and those that override it
    launch: LaunchSettings
    output: OutputSettings
    mistakes: list[str]

    @property
    def chosen(self) -> Values:
        return override(known_settings(self.algo), self.stored, self.given)


def is_file_name(text: str) -> bool:
    return bool(Path(text).suffix) or os.sep in text


def make(
    algo: str | None,
    env: Any,
    given: Mapping[str, Any],
    file: Path | None = None,
    text: str | None = None,
) -> RunRequest:
    """`algo`, `env` and `given` override the file. `text` is the file's, if it has been read."""
    mistakes, where = ErrorCollector(), f"{file}: "
    top: Values = {}
    if file:
        content = run_file.parse(run_file.read_text(file) if text is None else text, file)
        top = _by_plain_names(content, mistakes, where)
        version = top.pop("format_version", config_file.FORMAT_VERSION)
        files.check_version(file, version, config_file.FORMAT_VERSION)
        if version < 3:
            top = migrations.settings(str(top.get("algo")), str(top.get("env")), top)
    sections = {name: top.pop(name) for name in ALGORITHMS if name in top}
    algo = _algorithm(algo, top.pop("algo", None), list(sections), file)

    own = _level(algo, top, mistakes, where)
    for name, section in sections.items():
        inside = f"{file}, section {name}: "
        if not isinstance(section, dict | None):
            mistakes.lines.append(f"{inside}it must hold settings by their names.")
            continue
        values = _level(name, _by_plain_names(section or {}, mistakes, inside), mistakes, inside)
        own = override(_known(algo), own, values) if name == algo else own

    own = _anchored(own, file.parent if file else Path())
    written_for = own.pop("env", None)
    env = None if env is None else suites.read(env).with_absolute_path(Path())
    if not env and not written_for and not any("env = " in line for line in mistakes.lines):
        mistakes.lines.append(
            f"{file} names no env. Add one, such as CartPole-v1, or give --env."
            if file
            else f"{algo!r} is not a run file, so name an env too: ppo CartPole-v1."
        )
    over = _anchored(_parsed(algo, given, mistakes), Path())
    return RunRequest(
        algo,
        env or written_for,
        written_for is None or env is None or env.stands_for(written_for),
        {name: x for name, x in own.items() if name not in _OF_ONE_START},
        {name: x for name, x in over.items() if name not in _OF_ONE_START},
        fields.build(LaunchSettings, own | over),
        fields.build(OutputSettings, own | over),
        mistakes.lines,
    )


def _algorithm(asked: str | None, written: Any, sections: list[str], file: Path | None) -> str:
    if asked is None and written is None and len(sections) != 1:
        held = f"has sections for {' and '.join(sections)}" if sections else "names no algo"
        raise UsageError(f"{file} {held}. Set algo in it, such as to ppo, or give --algo.")
    name = str(asked or (sections[0] if written is None else written)).strip().lower()
    algorithm_class(name)
    return name


def _known(algo: str) -> dict[str, Setting]:
    env = Setting("env", str, False, None, "", parser=_env_id)
    return known_settings(algo) | _OF_ONE_START | {"env": env}


def _env_id(given: Any) -> ObjectRef:
    if not isinstance(given, str) or not given.strip():
        raise ValueError("an id, such as CartPole-v1")
    return suites.read(given)


def _level(algo: str, values: Values, mistakes: ErrorCollector, where: str) -> Values:
    """The settings at a file's top, or in one section."""
    known = _known(algo)
    tables = [name for name, x in values.items() if isinstance(x, dict) and name not in known]
    mistakes.lines += [
        f"{where}{name!r} is neither a setting nor an algorithm.{suggest(name, [*known, *ALGORITHMS])} "
        f"Settings stand at the top, or in the section of one of: {', '.join(ALGORITHMS)}."
        for name in tables
    ]
    return _parsed(algo, {n: x for n, x in values.items() if n not in tables}, mistakes, where)


def _parsed(
    algo: str, values: Mapping[str, Any], mistakes: ErrorCollector, where: str = ""
) -> Values:
    """Of another algorithm's setting, it says whose that is."""
    known, ours = _known(algo), dict(values)
    for name in (name for name in values if name not in known):
        if owners := [other for other, cls in ALGORITHMS.items() if name in _declared(cls)]:
            mistakes.lines.append(
                f"{where}{name} would have no effect: it is a setting of {', '.join(owners)}, "
                f"and not of {algo}."
            )
            del ours[name]
    return parse_valid(known, ours, mistakes, where)


def _by_plain_names(table: dict[Any, Any], mistakes: ErrorCollector, where: str) -> Values:
    """Reads `Num-Envs` and `--num-envs` as `num_envs`."""
    values: Values = {}
    spelt: Values = {}
    for key, value in table.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name in values:
            mistakes.lines.append(f"{where}{name} is given twice, as {spelt[name]!r} and {key!r}.")
        values[name], spelt[name] = value, key
    return values


def _anchored(values: Values, folder: Path) -> Values:
    """With absolute paths to what a run reads, so that its config holds from any folder."""
    values = dict(values)
    if values.get("init_from"):
        values["init_from"] = user_code.located(values["init_from"], folder)

    def if_there(text: Any) -> Any:
        found = (
            text and isinstance(text, str | os.PathLike) and user_code.located(str(text), folder)
        )
        return found if found and os.path.exists(found) else text

    for name in ("pretrained", "expert", "model_from"):  # the first two may be ids
        if name in values:
            values[name] = if_there(values[name])
        if name in values.get("sweep", {}):
            values["sweep"] = values["sweep"] | {name: list(map(if_there, values["sweep"][name]))}
    for name in values.keys() & {"env", "backend", *trust.MODULES}:
        values[name] = (
            values[name].with_absolute_path(folder)
            if isinstance(values[name], ObjectRef)
            else values[name]
        )
    for name in values.keys() & {"callbacks", "loggers", "wrapper"}:
        values[name] = tuple(x.with_absolute_path(folder) for x in values[name])
    for name in values.get("sweep", {}).keys() & set(trust.MODULES):
        codes = [
            ObjectRef.of(x or "none").with_absolute_path(folder) for x in values["sweep"][name]
        ]
        values["sweep"] = values["sweep"] | {name: [x if x.value else x.name for x in codes]}
    return values
