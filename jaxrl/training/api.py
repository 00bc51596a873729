"""Starting a new run, and resuming one."""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config import fields
from jaxrl.config.user_code import ObjectRef, load_objects
from jaxrl.engine import memory
from jaxrl.envs import lookup
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.loggers import user_loggers
from jaxrl.loggers.base import Logger
from jaxrl.loggers.console import Console
from jaxrl.loggers.trackers.logger import TRACKERS
from jaxrl.planning import request, resuming, warm_start
from jaxrl.planning.experiment import checksum_settings
from jaxrl.planning.population import Population, make_population
from jaxrl.planning.request import RunRequest
from jaxrl.planning.resolve import COMMON_SETTINGS, ConfigResolver
from jaxrl.planning.run_settings import LaunchSettings
from jaxrl.policy.policy import Policy
from jaxrl.policy.run import Run
from jaxrl.runtime import hardware, listening, multihost, xla
from jaxrl.runtime.interrupts import Guard
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.storage import checkpoints, config_file, files, links, run_dir, run_file
from jaxrl.training import callbacks, code_record, messages
from jaxrl.training.launch import Launch
from jaxrl.training.run_state import start_run

PathLike = str | os.PathLike[str]


class PreparedRun(NamedTuple):
    """A request that has passed every check. `start` is the policy of `init_from`."""

    population: Population
    start: Policy | None
    callbacks: list[ObjectRef]
    env_resources: EnvResources
    code: list[code_record.CodeFile]


def train(
    algo: Any,
    env: Any = None,
    *,
    file: PathLike | None = None,
    out: PathLike | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> Run:
    """Trains an algorithm on an env, and writes the run to a folder.

    Args:
        algo: A built-in algorithm's name, such as "ppo"; an `Algorithm` class or instance;
            "file.py:Name"; or the path of a run file.
        env: An id, "file.py:Name", a class, a function that makes an env, or an env. A run file may
            name it instead.
        file: A run file, if `algo` picks one of its algorithms.
        out: The run's folder, new or empty. By default it is `runs/ALGO-ENV-N`.
        quiet: Show only warnings and errors.
        **settings: Any settings by name. They override the run file, which overrides the preset.

    Returns:
        The finished `Run`, with its `path`, `summary` and `policy`.

    Raises:
        UsageError: If the settings or the env have an error. Nothing is written then.
        DivergenceError: If every member has met a NaN or an infinity.
        EnvError: If an env has failed for good.
    """
    launched = time.monotonic()
    if quiet is not None:
        settings["quiet"] = bool(quiet)
    if out is not None:
        settings["out"] = Path(out)
    algo, file = request.split_source(algo, file)
    parsed = request.make(algo, env, settings, file)
    if parsed.errors:
        # This raises them with whatever else is wrong, and does not wait for other processes.
        with contextlib.ExitStack() as stack:
            prepare(parsed, ProcessGroup(), Console(quiet=True, silent=True), stack)
    path = Path(parsed.output.out) if parsed.output.out else None
    values = map(config_file.to_json, (parsed.file_settings, parsed.overrides))
    command = [parsed.choice.algorithm, parsed.env, *values, path]
    process_group = multihost.join(parsed.launch, command, Console(parsed.output.quiet))
    console = Console(parsed.output.quiet, silent=not process_group.is_primary)

    with process_group.watching(), contextlib.ExitStack() as stack:
        if path:
            process_group.on_primary(functools.partial(run_dir.check_free, path))
        population, start, functions, env_resources, code = prepare(
            parsed, process_group, console, stack
        )
        text = population.config.to_toml()
        loggers = _load_loggers(population.run.loggers, population, process_group, console)
        guard = Guard()
        run = start_run(population, None, start, process_group, console, guard.changing, stack)

        def claim() -> str:
            name = f"{parsed.choice.name}-{ObjectRef(population.config.env).short_name}"
            folder = stack.enter_context(run_dir.created(path, name, text))
            with files.watching_room(folder):
                code_record.extend(folder, 0, code)
            return str(folder)

        path = Path(process_group.on_primary(claim))
        console.say(f"writing to {path}")
        launch = Launch(run, path, loggers, functions, env_resources, console, guard, launched)
        return launch.train(parsed.launch.profile)


def resume(
    path: PathLike,
    *,
    steps: int | float | str | None = None,
    devices: int | str | None = None,
    env_loop: str | None = None,
    callbacks: Sequence[Any] | None = None,
    loggers: Sequence[Any] | None = None,
    exact_resume: bool | None = None,
    trust: bool = False,
    quiet: bool = False,
    algo: Any = None,
    env: Any = None,
    **others: Any,
) -> Run:
    """Carries on from a run's latest sound checkpoint.

    Args:
        path: The run's folder.
        steps: A new total budget.
        devices: A new number of devices.
        env_loop: The env loop, in place of the run's.
        callbacks: The callbacks, in place of the run's.
        loggers: The user's loggers, in place of the run's.
        exact_resume: False starts new episodes, in place of replaying the run's actions.
        trust: Allow the code and the paths that only the run names.
        quiet: Show only warnings and errors.
        algo: The run's own algorithm again, which then needs no trust.
        env: The run's own env again.
        **others: The run's other code and options again, such as `encoder`, `optimizer`,
            `loss_terms`, `wrapper`, `env_kwargs` or `expert`. Also `profile`, `coordinator`,
            `processes` and `process_id`.

    Returns:
        The finished `Run`.
    """
    launched = time.monotonic()
    path = Path(path)
    of_launch = fields.declared(LaunchSettings)
    launch_values = {name: others.pop(name) for name in of_launch if name in others}
    launch = fields.build(LaunchSettings, fields.parse(of_launch, launch_values))
    changed = {
        "steps": steps,
        "devices": devices,
        "env_loop": env_loop,
        "callbacks": callbacks,
        "loggers": loggers,
        "exact_resume": exact_resume,
    }
    changed = {name: x for name, x in changed.items() if x is not None}
    given = changed | {name: x for name, x in others.items() if x is not None}
    command = [path, config_file.to_json(fields.parse(COMMON_SETTINGS, changed))]
    process_group = multihost.join(launch, command, Console(quiet))
    console = Console(quiet, silent=not process_group.is_primary)
    file = path / run_dir.CONFIG

    with process_group.watching(), contextlib.ExitStack() as stack:

        def claim() -> tuple[str, bool]:
            run_dir.check_is_run(path)
            stack.enter_context(run_dir.locked(path))
            if not trust:
                links.refuse_outside(file)
            return run_file.read_text(file), _has_checkpoint(path, console)

        text, saved = process_group.on_primary(claim)
        parsed = request.make(algo, None, given, file, text, trust)
        env = None if env is None else lookup.read(env).with_absolute_path(Path())
        parsed = resuming.validate(path, parsed, env, trust, saved)
        population, start, functions, env_resources, code = prepare(
            parsed, process_group, console, stack, from_the_start=not saved
        )
        known = population.experiments[0].declarations
        resuming.check_data_unchanged(known, parsed.file_settings, population.config.settings)
        for change in process_group.on_primary(lambda: list(code_record.changes(path, code))):
            console.warn(change)
        allowed: Sequence[ObjectRef] = population.run.loggers
        if process_group.is_primary and not trust and loggers is None:
            allowed = resuming.loggers_allowed(path, allowed, console.warn)
        resumed = path if saved else None
        instances = _load_loggers(allowed, population, process_group, console)
        guard = Guard()
        run = start_run(population, resumed, start, process_group, console, guard.changing, stack)
        before = parsed.file_settings.get("steps", population.run.steps)
        if population.run.steps != before:
            console.say(messages.new_budget(population, before, run.iteration_of))
        has_changes = config_file.to_json(parsed.file_settings) != config_file.to_json(
            parsed.user_settings
        )
        if process_group.is_primary:
            with files.watching_room(path):
                if has_changes or env is not None or algo is not None:
                    files.write_whole(file, population.config.to_toml().encode())
                code_record.extend(path, run.step, code)
        again = Launch(run, path, instances, functions, env_resources, console, guard, launched)
        return again.train(launch.profile)


def _load_loggers(
    loggers: Sequence[ObjectRef],
    population: Population,
    process_group: ProcessGroup,
    console: Console,
) -> list[Logger]:
    """Makes the loggers that the user has named, in the primary process alone."""

    def make(name: str, logger: Any) -> Logger:
        if name in TRACKERS:
            return TRACKERS[name](console, len(population.members))
        return user_loggers.instantiate(name, logger)

    with process_group.barrier():
        return load_objects(
            loggers if process_group.is_primary else (), "logger", make, console.warn
        )


def _has_checkpoint(path: Path, console: Console) -> bool:
    if checkpoints.saved(path / run_dir.CHECKPOINTS):
        return True
    if (path / run_dir.SUMMARY).exists():
        raise UsageError(
            f"{path} has results but no checkpoint, and starting again would overwrite "
            f"them. Train anew with `jaxrl train {path / run_dir.CONFIG}`."
        )
    console.say("there is no checkpoint yet, so the run starts again")
    return False


def prepare(
    parsed: RunRequest,
    process_group: ProcessGroup,
    console: Console,
    stack: contextlib.ExitStack,
    from_the_start: bool = True,
) -> PreparedRun:
    """Starts JAX, and raises all the errors that can be found before any env has stepped.

    `stack` closes the envs that it has built.
    """
    errors = ErrorCollector(parsed.errors)
    settings = parsed.user_settings
    start_jax(settings, process_group, console)
    seed = (settings.get("seeds") or [settings.get("seed", 0)])[0]
    env_resources = EnvResources(seed, index=process_group.index, count=process_group.count)
    stack.callback(env_resources.close)
    start = None
    functions = []
    hosts = process_group.all_gather(platform.node())
    with process_group.barrier():
        if from_the_start and settings.get("init_from"):
            with errors.noted("init_from: "):
                start = warm_start.load(parsed.choice, settings)
        if process_group.is_primary:
            with errors.noted():
                functions = callbacks.load(settings.get("callbacks", ()), console.warn)
        if parsed.env:
            with errors.noted():
                resolver = ConfigResolver(
                    parsed.choice,
                    parsed.env,
                    parsed.same_env,
                    start,
                    env_resources,
                    parsed.launch.debug,
                )
                population = make_population(
                    resolver, parsed.file_settings, parsed.overrides, process_group.count
                )
                share_of_host = hosts.count(platform.node()) / len(hosts)
                members = len(population.seeds) * share_of_host
                memory.check_training_envs(population.experiments, members)
                if from_the_start:  # This reads any first weights, to report their errors now.
                    for experiment in population.experiments:
                        warm_start.initial_arrays(experiment.algorithm, start)
        errors.raise_if_any()
        code = code_record.of_run(population) if process_group.is_primary else []
    checksums = process_group.all_gather([x.data_checksum for x in population.experiments])
    if any(other != checksums[0] for other in checksums):
        paths = checksum_settings(population.experiments[0].declarations) or ["data"]
        raise UsageError(
            f"the processes have read different files as {', '.join(paths)}. Copy one to all hosts."
        )
    messages.announce(population, console)
    for notice in dict.fromkeys(env_resources.notices):
        console.say(notice)
    return PreparedRun(population, start, functions, env_resources, code)


def start_jax(settings: dict[str, Any], process_group: ProcessGroup, console: Console) -> None:
    """Starts JAX with the devices that the parsed settings ask for."""
    devices = settings.get("devices", 1)
    multihost.show_own_gpus(process_group, devices)
    if process_group.count == 1 and devices != 1:
        listening.confine_gpus_to_this_host()
    cpu_devices = min(process_group.all_gather(xla.cores() if devices == "all" else devices))
    hardware.prepare(settings.get("deterministic", True), console.warn, cpu_devices)
