"""Starting a new run, and resuming one."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.config import fields as declarations
from jaxrl.config.user_code import ObjectRef
from jaxrl.envs import suites
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.loggers.console import Console
from jaxrl.policy.policy import Policy
from jaxrl.policy.run import Run
from jaxrl.runtime import hardware, listening, multihost, xla
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.storage import checkpoints, config_file, files, run_dir, run_file
from jaxrl.training import budget, callbacks, request, resuming, warm_start
from jaxrl.training.population import Population, make_population
from jaxrl.training.request import RunRequest
from jaxrl.training.resolve import ConfigResolver, known_settings
from jaxrl.training.run_settings import LaunchSettings, RunSettings
from jaxrl.training.trainer import Trainer

PathLike = str | os.PathLike[str]


class Ready(NamedTuple):
    """A request that has passed every check."""

    population: Population
    start: Policy | None
    callbacks: list[ObjectRef]
    env_resources: EnvResources


def train(
    algo: PathLike,
    env: Any = None,
    *,
    file: PathLike | None = None,
    out: PathLike | None = None,
    quiet: bool | None = None,
    **settings: Any,
) -> Run:
    """Trains `algo` on `env`, and writes the run to the folder `out`.

    `algo` is a name, such as "ppo", or the path of a run file. To pick one of a file's algorithms,
    give its name and the `file`. `env` is an id, "file.py:Name", a class, a factory or an env.
    `settings` override the file, which overrides the preset of the env's family. `quiet` hides all
    output but warnings.
    """
    launched, name = time.monotonic(), os.fspath(algo)
    settings |= {} if quiet is None else {"quiet": bool(quiet)}
    settings |= {} if out is None else {"out": Path(out)}
    if file is None and request.is_file_name(name):
        asked = request.make(None, env, settings, Path(name))
    else:
        asked = request.make(name, env, settings, None if file is None else Path(file))
    if asked.mistakes:  # with whatever else is wrong, and without waiting for other processes
        with contextlib.ExitStack() as stack:
            _prepare(asked, ProcessGroup(), Console(quiet=True, silent=True), stack)
    path, quiet = Path(asked.output.out) if asked.output.out else None, asked.output.quiet
    command = [asked.algo, asked.env, *map(config_file.to_json, (asked.stored, asked.given)), path]
    process_group = multihost.join(asked.launch, command, Console(quiet))
    console = Console(quiet, silent=not process_group.is_primary)

    with process_group.watching(), contextlib.ExitStack() as stack:
        if path:
            process_group.on_primary(functools.partial(run_dir.check_free, path))
        population, start, functions, env_resources = _prepare(asked, process_group, console, stack)
        text = population.config.to_toml()
        trainer = Trainer(population, functions, env_resources, process_group, console, launched)
        stack.callback(trainer.close)
        trainer.start(None, start)

        def claim() -> str:
            name = f"{population.config.algo}-{ObjectRef(population.config.env).short_name}"
            return str(stack.enter_context(run_dir.created(path, name, text)))

        path = Path(process_group.on_primary(claim))
        console.say(f"writing to {path}")
        return trainer.run(path, asked.launch.profile)


def resume(
    path: PathLike,
    *,
    env: Any = None,
    steps: int | float | str | None = None,
    devices: int | str | None = None,
    env_loop: str | None = None,
    callbacks: Sequence[Any] | None = None,
    loggers: Sequence[Any] | None = None,
    exact_resume: bool | None = None,
    trust: bool = False,
    quiet: bool = False,
    **others: Any,
) -> Run:
    """Carries on from a run's latest sound checkpoint.

    `steps` is a new total budget, and `devices` a new number of them. `env_loop`, `callbacks` and
    `loggers` replace the run's; code that only the run names is imported only with `trust`.
    `exact_resume=False` gives up replaying. `env`, `env_kwargs`, `eval_env_kwargs`, `wrapper`,
    `encoder` and `network` give the run's own again. The other keywords are `profile`,
    `coordinator`, `processes` and `process_id`.
    """
    launched, path = time.monotonic(), Path(path)
    again = {name: others.pop(name, None) for name in resuming.GIVEN_AGAIN}
    values = declarations.parse(declarations.declared(LaunchSettings), others)
    launch: LaunchSettings = declarations.build(LaunchSettings, values)
    changed = {
        "steps": steps,
        "devices": devices,
        "env_loop": env_loop,
        "callbacks": callbacks,
        "loggers": loggers,
        "exact_resume": exact_resume,
    }
    changed = {name: x for name, x in changed.items() if x is not None}
    known = declarations.declared(RunSettings) | declarations.declared(EnvSettings)
    given = declarations.parse(known, changed)
    process_group = multihost.join(launch, [path, config_file.to_json(given)], Console(quiet))
    console, file = Console(quiet, silent=not process_group.is_primary), path / run_dir.CONFIG

    with process_group.watching(), contextlib.ExitStack() as stack:

        def claim() -> tuple[str, bool]:
            run_dir.check_is_run(path)
            stack.enter_context(run_dir.locked(path))
            return run_file.read_text(file), _has_checkpoint(path, console)

        text, saved = process_group.on_primary(claim)
        changed |= {name: x for name, x in again.items() if x is not None}
        asked = request.make(None, None, changed, file, text)
        env = None if env is None else suites.read(env).with_absolute_path(Path())
        asked = resuming.validate(path, asked, env, trust, saved)
        population, start, functions, env_resources = _prepare(
            asked, process_group, console, stack, not saved
        )
        resuming.check_experts(asked.stored, population.config.settings)
        trainer = Trainer(population, functions, env_resources, process_group, console, launched)
        stack.callback(trainer.close)
        trainer.start(path if saved else None, start)
        if population.run.steps != (before := asked.stored.get("steps", population.run.steps)):
            console.say(_new_budget(population, before, trainer))
        changes = config_file.to_json(asked.stored) != config_file.to_json(asked.chosen)
        if process_group.is_primary and (changes or env is not None):
            with files.watching_room(path):
                files.write_whole(file, population.config.to_toml().encode())
        return trainer.run(path, launch.profile)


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


def _new_budget(population: Population, before: float, trainer: Trainer) -> str:
    """Of a sweep, it tells of the first member that has a schedule to move."""
    head = f"the budget has changed from {before:,} to {population.run.steps:,} steps"
    for number in range(0, len(population.members), len(population.seeds)):
        member, iteration = population.members[number], trainer.iteration_of(number)
        experiment = member.experiment
        if moves := ", ".join(
            budget.jumps(
                experiment.config.settings, before, iteration, experiment.steps_per_iteration
            )
        ):
            who = f" in member {number}" if member.settings else ""
            return f"{head}: schedules now end with it, which{who} moves {moves}"
    return f"{head}, which moves no setting now"


def _prepare(
    asked: RunRequest,
    process_group: ProcessGroup,
    console: Console,
    stack: contextlib.ExitStack,
    from_the_start: bool = True,
) -> Ready:
    """Starts JAX, and reports all the mistakes that can be found. No env has stepped yet.

    `stack` closes the envs that it has built.
    """
    mistakes, chosen = ErrorCollector(asked.mistakes), asked.chosen
    devices = chosen.get("devices", 1)
    multihost.show_own_gpus(process_group, devices)
    if process_group.count == 1 and devices != 1:
        listening.confine_gpus_to_this_host()
    cpu_devices = min(process_group.all_gather(xla.cores() if devices == "all" else devices))
    hardware.prepare(chosen.get("deterministic", True), console.warn, cpu_devices)
    start, functions, seed = None, [], (chosen.get("seeds") or [chosen.get("seed", 0)])[0]
    env_resources = stack.enter_context(
        contextlib.closing(EnvResources(seed, index=process_group.index, count=process_group.count))
    )
    with process_group.barrier():
        if from_the_start and chosen.get("init_from"):
            with mistakes.noted("init_from: "):
                start = warm_start.load(chosen)
        if process_group.is_primary:
            with mistakes.noted():
                functions = callbacks.load(chosen.get("callbacks", ()), console.warn)
        if asked.env:
            with mistakes.noted():
                resolver = ConfigResolver(
                    asked.algo, asked.env, asked.same_env, start, env_resources
                )
                population = make_population(
                    resolver, asked.stored, asked.given, process_group.count
                )
                for member in population.members[:: len(population.seeds)] * from_the_start:
                    warm_start.changes(
                        member.experiment.algorithm, member.experiment.config.settings
                    )
        mistakes.raise_if_any()
    experiments = (member.experiment for member in population.members[:: len(population.seeds)])
    experts = process_group.all_gather(
        [experiment.config.settings.get("expert_sha256") for experiment in experiments]
    )
    if any(own != experts[0] for own in experts):
        raise UsageError(
            "the processes have read different files as expert. Copy one to all hosts."
        )
    _announce(population, console)
    for remark in dict.fromkeys(env_resources.notices):
        console.say(remark)
    return Ready(population, start, functions, env_resources)


def _announce(population: Population, console: Console) -> None:
    members, seeds = population.members, len(population.seeds)
    experiment, who = members[0].experiment, f"seed {members[0].seed}"
    if len(members) > 1:
        who = f"{len(members):,} members (settings: {len(members) // seeds:,}, seeds: {seeds:,})"
    console.say(f"{experiment.config.algo} on {experiment.env_id}, {who}")
    known = known_settings(experiment.config.algo)
    found = [
        budget.warnings(known, x.experiment.config.settings, x.experiment.steps)
        for x in members[::seeds]
    ]
    for line in dict.fromkeys(line for lines in found for line in lines):
        console.warn(line)
    each = " each" if len(members) > 1 else ""
    if experiment.run.steps == math.inf:
        console.say("there is no budget, so the preset's schedules that follow one are constant")
    elif len(budgets := sorted({member.experiment.run.steps for member in members})) > 1:
        console.warn(f"the presets of the swept choices have budgets of {budgets}. Give steps.")
    elif len({member.experiment.steps_per_iteration for member in members}) > 1:
        console.say(f"{experiment.run.steps:,} steps each, rounded up to whole iterations")
    else:
        rounded = (
            ""
            if experiment.steps == experiment.run.steps
            else f" (rounded up from {experiment.run.steps:,})"
        )
        console.say(
            f"{experiment.steps:,} steps{each}{rounded}, in {experiment.iterations:,} iterations of "
            f"{experiment.steps_per_iteration:,}"
        )
