"""What a user has asked for, in a run file and in flags or keywords."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.algorithms import ALGORITHMS
from jaxrl.algorithms.choice import EXTENSIONS, AlgorithmChoice, read_algorithm
from jaxrl.config import fields, tables, trust, user_code
from jaxrl.config.fields import Setting, override, parse_valid
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.envs import lookup
from jaxrl.errors import ErrorCollector, UsageError, suggest
from jaxrl.planning.resolve import COMMON_SETTINGS, LAUNCH_SETTINGS, known_settings
from jaxrl.planning.run_settings import LaunchSettings, OutputSettings
from jaxrl.storage import config_file, files, migrations, run_file


@dataclass(frozen=True)
class RunRequest:
    """The parsed values of a request. A value with an error is left out.

    Attributes:
        choice: The algorithm and its extensions.
        written_algo: The algorithm that the run file names.
        env: The env, or None if that is an error.
        same_env: Whether the run file was written for this env.
        file_settings: The run's settings in the run file.
        overrides: The flags or keywords, which override those.
        launch: The settings of this start of the run.
        output: Where it writes.
        errors: A line for each error.
    """

    choice: AlgorithmChoice
    written_algo: ObjectRef | None
    env: ObjectRef | None
    same_env: bool
    file_settings: Values
    overrides: Values
    launch: LaunchSettings
    output: OutputSettings
    errors: list[str]

    @property
    def user_settings(self) -> Values:
        """The overrides, laid over the run file's settings."""
        return override(known_settings(self.choice), self.file_settings, self.overrides)


class RunFile(NamedTuple):
    """The contents of a run file, whose values are not parsed yet. Without a file, it is empty.

    Attributes:
        path: The file.
        algo: The algorithm that it names.
        top: The settings at its top, with the env.
        sections: The settings of each built-in algorithm that has a section.
        errors: A line for each error in its layout.
        added: The settings at its top that a migration has added, which an algorithm may lack.
    """

    path: Path | None
    algo: ObjectRef | None
    top: Values
    sections: dict[str, Values]
    errors: list[str]
    added: frozenset[str] = frozenset()

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    def top_for(self, declarations: Mapping[str, Any]) -> Values:
        """Returns the settings at its top, without the `added` ones that are not declared."""
        return {n: x for n, x in self.top.items() if n in declarations or n not in self.added}


def is_file_name(algo: Any) -> bool:
    """Returns whether what stands in an algorithm's place is the path of a run file."""
    if not isinstance(algo, str | os.PathLike):
        return False
    text = os.fspath(algo)
    return not user_code.is_reference(text) and (bool(Path(text).suffix) or os.sep in text)


def split_source(algo: Any, file: str | os.PathLike[str] | None) -> tuple[Any, Path | None]:
    """Returns the algorithm and the run file, given what stands in the places of the two."""
    if file is None and is_file_name(algo):
        return None, Path(algo)
    return algo, None if file is None else Path(file)


def read_file(path: Path | None, text: str | None = None) -> RunFile:
    """Reads a run file, and imports nothing. `text` is the file's, if it has been read already."""
    if path is None:
        return RunFile(None, None, {}, {}, [])
    errors = ErrorCollector()
    content = run_file.parse(run_file.read_text(path) if text is None else text, path)
    top = _by_plain_names(content, errors, f"{path}: ")
    version = top.pop("format_version", config_file.FORMAT_VERSION)
    files.check_version(path, version, config_file.FORMAT_VERSION)
    written_names = set(top)
    top = migrations.settings(version, str(top.get("env")), top)
    added = frozenset(top.keys() - written_names)
    sections = {}
    for name in (name for name in ALGORITHMS if name in top):
        section = top.pop(name)
        where = f"{path}, section {name}: "
        if not isinstance(section, dict | None):
            errors.lines.append(f"{where}it must hold settings by their names.")
            section = None
        sections[name] = _by_plain_names(section or {}, errors, where)
    written = top.pop("algo", None)
    algo = None if written is None else read_algorithm(str(written)).with_absolute_path(path.parent)
    return RunFile(path, algo, top, sections, errors.lines, added)


def find_choice(
    algo: Any, overrides: Mapping[str, Any], path: Path | None = None
) -> AlgorithmChoice:
    """Imports the algorithm and the extensions that the user or their run file names."""
    return _load_choice(algo, overrides, read_file(path), trusted=True)


def make(
    algo: Any,
    env: Any,
    overrides: Mapping[str, Any],
    path: Path | None = None,
    text: str | None = None,
    trusted: bool = True,
) -> RunRequest:
    """Parses a request.

    Args:
        algo: The algorithm, or None for the run file's.
        env: The env, or None for the run file's.
        overrides: The settings that override the run file's.
        path: The run file, if there is one.
        text: Its contents, if they have been read already.
        trusted: Whether an algorithm or an extension that only the file names may be imported.
    """
    return make_from(read_file(path, text), algo, env, overrides, trusted)


def make_from(
    file: RunFile, algo: Any, env: Any, overrides: Mapping[str, Any], trusted: bool = True
) -> RunRequest:
    """Does what `make` does, with a run file that has been read."""
    path = file.path
    errors = ErrorCollector(file.errors)
    choice = _load_choice(algo, overrides, file, trusted)
    declarations = _declarations(choice)
    file_settings = _parse_level(choice, file.top_for(declarations), errors, f"{path}: ")
    for name, section in file.sections.items():
        is_in_use = name == choice.algorithm.name
        of_section = choice if is_in_use else _load_choice(name, {}, file, trusted)
        values = _parse_level(of_section, section, errors, f"{path}, section {name}: ")
        if is_in_use:
            file_settings = override(declarations, file_settings, values)
    file_settings = _with_absolute_paths(declarations, file_settings, file.folder)

    written_env = file_settings.pop("env", None)
    env = None if env is None else lookup.read(env).with_absolute_path(Path())
    if not env and not any("env" in level for level in _levels(file, choice.algorithm)):
        errors.lines.append(
            f"{path} names no env. Add one, such as CartPole-v1, or give --env."
            if path
            else f"{choice.name!r} is not a run file, so name an env too: ppo CartPole-v1."
        )
    parsed = _parse_overrides(choice, overrides, errors)
    return RunRequest(
        choice=choice,
        written_algo=file.algo,
        env=env or written_env,
        same_env=written_env is None or env is None or env.stands_for(written_env),
        file_settings={name: x for name, x in file_settings.items() if name not in LAUNCH_SETTINGS},
        overrides={name: x for name, x in parsed.items() if name not in LAUNCH_SETTINGS},
        launch=fields.build(LaunchSettings, file_settings | parsed),
        output=fields.build(OutputSettings, file_settings | parsed),
        errors=errors.lines,
    )


def read_config(path: Path) -> tuple[RunFile, Values, Values]:
    """Reads a run's own config for a report, and imports nothing.

    Returns:
        The file, its settings, and their defaults. The settings of the user's own algorithm or
        extensions stay as the file has them, and have no defaults.
    """
    file = read_file(path)
    declarations = COMMON_SETTINGS
    if file.algo and file.algo.name in ALGORITHMS:
        declarations = known_settings(file.algo.name)
    values = tables.without(file.top_for(declarations), "env")
    values |= fields.parse(
        declarations, {name: x for name, x in values.items() if name in declarations}
    )
    return file, values, {name: declared.default for name, declared in declarations.items()}


def _load_choice(
    algo: Any, overrides: Mapping[str, Any], file: RunFile, trusted: bool
) -> AlgorithmChoice:
    """Loads the algorithm and its extensions, which must come first since they declare settings."""

    def extensions(values: Mapping[str, Any], folder: Path) -> Values:
        parsed = fields.parse(COMMON_SETTINGS, {n: x for n, x in values.items() if n in EXTENSIONS})
        return _with_absolute_paths(COMMON_SETTINGS, parsed, folder)

    from_user = extensions(overrides, Path())
    if algo is not None:
        from_user["algo"] = read_algorithm(algo).with_absolute_path(Path())
    from_file = {"algo": from_user.get("algo") or file.algo or _only_section(file)}
    for level in _levels(file, from_file["algo"]):
        from_file |= extensions(level, file.folder)
    if not trusted:
        trust.check(str(file.folder), trust.not_given(from_file, from_user))
    named = from_file | from_user
    return AlgorithmChoice.load(named["algo"], named)


def _levels(file: RunFile, algo: ObjectRef) -> list[Values]:
    """Returns the parts of a run file that apply to an algorithm, from the weakest up."""
    return [file.top, file.sections.get(algo.name, {})]


def _only_section(file: RunFile) -> ObjectRef:
    names = list(file.sections)
    if len(names) != 1:
        held = f"has sections for {' and '.join(names)}" if names else "names no algo"
        raise UsageError(f"{file.path} {held}. Set algo in it, such as to ppo, or give --algo.")
    return read_algorithm(names[0])


def _declarations(choice: AlgorithmChoice) -> dict[str, Setting]:
    env = Setting("env", str, False, None, "", parser=_read_env_id)
    return known_settings(choice) | LAUNCH_SETTINGS | {"env": env}


def _read_env_id(raw: Any) -> ObjectRef:
    if not isinstance(raw, str) or not raw.strip():
        raise ValueError("an id, such as CartPole-v1")
    return lookup.read(raw)


def _parse_level(
    choice: AlgorithmChoice, values: Values, errors: ErrorCollector, where: str
) -> Values:
    """Parses the settings at a file's top, or in one section."""
    declarations = _declarations(choice)
    strays = [
        name for name, x in values.items() if isinstance(x, dict) and name not in declarations
    ]
    for name in strays:
        hint = suggest(name, [*declarations, *ALGORITHMS])
        errors.lines.append(
            f"{where}{name!r} is neither a setting nor an algorithm.{hint} Settings stand at the "
            f"top, or in the section of one of: {', '.join(ALGORITHMS)}."
        )
    return _parse(choice, {n: x for n, x in values.items() if n not in strays}, errors, where)


def _parse_overrides(
    choice: AlgorithmChoice, overrides: Mapping[str, Any], errors: ErrorCollector
) -> Values:
    """Parses the overrides, and adds an instance's arguments that no keyword or sweep names."""
    values = _parse(choice, overrides, errors)
    errors.lines += [
        f"unknown setting {n!r}." for n in values if _declarations(choice)[n].only_stored
    ]
    arguments = choice.arguments(only_from_python=True)
    named = {*overrides, *values.get("sweep", {})}
    values |= _parse(choice, {n: x for n, x in arguments.items() if n not in named}, errors)
    return _with_absolute_paths(_declarations(choice), values, Path())


def _parse(
    choice: AlgorithmChoice, values: Mapping[str, Any], errors: ErrorCollector, where: str = ""
) -> Values:
    """Parses settings. The error for a setting of another algorithm names that algorithm."""
    declarations = _declarations(choice)
    of_algorithm = dict(values)
    for name in (name for name in values if name not in declarations):
        owners = [other for other, cls in ALGORITHMS.items() if name in fields.declared(cls)]
        if owners:
            errors.lines.append(
                f"{where}{name} would have no effect: it is a setting of {', '.join(owners)}, "
                f"and not of {choice.name}."
            )
            del of_algorithm[name]
    return parse_valid(declarations, of_algorithm, errors, where)


def _by_plain_names(table: dict[Any, Any], errors: ErrorCollector, where: str) -> Values:
    """Reads `Num-Envs` and `--num-envs` as `num_envs`."""
    values: Values = {}
    spellings: Values = {}
    for key, value in table.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if name in values:
            errors.lines.append(
                f"{where}{name} is given twice, as {spellings[name]!r} and {key!r}."
            )
        values[name] = value
        spellings[name] = key
    return values


def _with_absolute_paths(
    declarations: Mapping[str, Setting], values: Values, folder: Path
) -> Values:
    """Returns parsed settings with absolute paths to the code and the files that a run reads.

    A path counts from `folder` if it exists there, and else from the working directory.
    """
    result = {
        name: x if name in LAUNCH_SETTINGS else _absolute(declarations[name], x, folder)
        for name, x in values.items()
    }
    if "sweep" in values:
        result["sweep"] = {
            name: [_absolute_swept(declarations[name], x, folder) for x in swept]
            if name in declarations
            else swept
            for name, swept in values["sweep"].items()
        }
    return result


def _absolute(declared: Setting, value: Any, folder: Path) -> Any:
    if type(value) is tuple:
        return tuple(_absolute(declared, part, folder) for part in value)
    if hasattr(value, "with_absolute_path"):
        return value.with_absolute_path(folder)
    if declared.is_path and value and isinstance(value, str | os.PathLike):
        found = user_code.located(os.fspath(value), folder)
        return found if os.path.exists(found) else value  # It may be an id, as on a model hub.
    return value


def _absolute_swept(declared: Setting, value: Any, folder: Path) -> Any:
    """Does what `_absolute` does for a value of a sweep, which is not parsed yet."""
    if isinstance(value, str) and declared.parser and user_code.is_reference(value):
        return ObjectRef(value).with_absolute_path(folder).name
    return _absolute(declared, value, folder)
