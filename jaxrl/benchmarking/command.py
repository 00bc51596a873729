"""`jaxrl benchmark` and `jaxrl.benchmark`."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxrl.algorithms.choice import read_algorithm
from jaxrl.benchmarking import folder, plan
from jaxrl.benchmarking.scheduler import Scheduler
from jaxrl.benchmarking.settings import BenchmarkSettings, with_sets_expanded
from jaxrl.config import fields
from jaxrl.envs import lookup
from jaxrl.errors import BenchmarkError, ErrorCollector, UsageError
from jaxrl.loggers.console import Console
from jaxrl.planning import request


def benchmark(
    algos: Any, envs: Any, *, out: str | os.PathLike[str] | None = None, **settings: Any
) -> Path:
    """Trains each algorithm on each env, as ordinary runs that are evaluated at the same steps.

    The same call with the same `out` skips the runs that have ended, and resumes the others.
    Several calls at once, on any machines that share the folder, split the runs between them.

    Args:
        algos: A list of algorithms in any form that `train` takes. A run file is a variant, which
            takes the file's name. A dict gives each a name of your choice.
        envs: A list of envs in any form that `train` takes, and of the sets "atari5", "atari57",
            "minatar", "mujoco" and "classic".
        out: The benchmark's folder. By default it is `runs/benchmark`.
        **settings: The flags of `jaxrl benchmark`, such as `jobs`, and any settings that all runs
            share, such as `seeds=range(10)` and `steps="1M"`.

    Returns:
        The benchmark's folder.

    Raises:
        UsageError: If any run has an error in its settings, or the folder was made with others.
            Nothing is trained or written then.
        BenchmarkError: If runs have failed. It is raised once the others have ended.
    """
    errors = ErrorCollector()
    declared = fields.declared(BenchmarkSettings)
    settings |= {} if out is None else {"out": out}
    values = {name: settings.pop(name) for name in declared if name in settings}
    options = fields.build(BenchmarkSettings, fields.parse_valid(declared, values, errors))
    if not isinstance(algos, Mapping):
        algos = _by_name("algos", _listed(algos), _name_of_algorithm, errors)
    envs = _by_name("envs", with_sets_expanded(_listed(envs)), _name_of_env, errors)
    if not errors.lines and not (algos and envs):
        errors.lines.append("a benchmark needs algos and envs, such as ppo and CartPole-v1.")
    with errors.noted():
        folder.check_usable(Path(options.out))
    errors.raise_if_any()

    console = Console(options.quiet)
    with console.explaining("checking the runs"):
        checked = plan.make({str(name): x for name, x in algos.items()}, envs, settings)
    scheduler = Scheduler(folder.add_runs(checked.pairs, options), checked, options, console)
    scheduler.train()
    failures = scheduler.failures.items()
    lines = [f"{run.path}: {cause.rstrip('.')}. See {run.log}." for run, cause in failures]
    lines += [f"{run.path}: a signal has stopped the benchmark." for run in scheduler.waiting]
    if lines:
        head = "these runs have failed, and the same command resumes any that can go on:"
        raise BenchmarkError("\n".join([head, *lines]))
    return Path(options.out)


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def _by_name(
    setting: str, values: list[Any], name_of: Callable[[Any], str], errors: ErrorCollector
) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for value in values:
        with errors.noted():
            name = name_of(value)
            if named.setdefault(name, value) != value:
                raise UsageError(f"two of the {setting} have the name {name}. Rename one.")
    return named


def _name_of_algorithm(algo: Any) -> str:
    return Path(algo).stem if request.is_file_name(algo) else read_algorithm(algo).short_name


def _name_of_env(env: Any) -> str:
    code = lookup.read(env)
    return code.short_name if code.is_code or code.value is not None else code.name
