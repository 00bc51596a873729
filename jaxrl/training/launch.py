"""Starting a new run, and resuming one."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl import envs, xla
from jaxrl import settings as declarations
from jaxrl.envs.settings import EnvSettings
from jaxrl.errors import Mistakes, UsageError
from jaxrl.imports import Code
from jaxrl.runs import checkpoints, config, files, folder, run_file
from jaxrl.runs.folder import Run
from jaxrl.runs.policy import Policy
from jaxrl.training import (
    budget,
    callbacks,
    hardware,
    hosts,
    listening,
    request,
    resuming,
    warm_start,
)
from jaxrl.training.console import Console
from jaxrl.training.driver import Driver
from jaxrl.training.hosts import Hosts
from jaxrl.training.plan import Planner, known_settings
from jaxrl.training.population import Population, make_population
from jaxrl.training.request import Request
from jaxrl.training.settings import LaunchSettings, RunSettings
from jaxrl.workers.fleet import Fleet

PathLike = str | os.PathLike[str]


class Ready(NamedTuple):
    """A request that has passed every check."""

    population: Population
    start: Policy | None
    callbacks: list[Code]
    fleet: Fleet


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
            _prepare(asked, Hosts(), Console(quiet=True, silent=True), stack)
    path, quiet = Path(asked.output.out) if asked.output.out else None, asked.output.quiet
    command = [asked.algo, asked.env, *map(config.to_json, (asked.stored, asked.given)), path]
    team = hosts.join(asked.launch, command, Console(quiet))
    console = Console(quiet, silent=not team.first)

    with team.watching(), contextlib.ExitStack() as stack:
        if path:
            team.from_first(functools.partial(folder.check_free, path))
        population, start, functions, fleet = _prepare(asked, team, console, stack)
        text = population.config.to_toml()
        driver = Driver(population, functions, fleet, team, console, launched)
        stack.callback(driver.close)
        driver.start(None, start)

        def claim() -> str:
            name = f"{population.config.algo}-{Code(population.config.env).short_name}"
            return str(stack.enter_context(folder.created(path, name, text)))

        path = Path(team.from_first(claim))
        console.say(f"writing to {path}")
        return driver.run(path, asked.launch.profile)


def resume(
    path: PathLike,
    *,
    env: Any = None,
    steps: int | float | str | None = None,
    devices: int | str | None = None,
    env_loop: str | None = None,
    callbacks: Sequence[Any] | None = None,
    exact_resume: bool | None = None,
    trust: bool = False,
    quiet: bool = False,
    **others: Any,
) -> Run:
    """Carries on from a run's latest sound checkpoint.

    `steps` is a new total budget, and `devices` a new number of them. `env_loop` and `callbacks`
    replace the run's; code that only the run names is imported only with `trust`.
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
        "exact_resume": exact_resume,
    }
    changed = {name: x for name, x in changed.items() if x is not None}
    known = declarations.declared(RunSettings) | declarations.declared(EnvSettings)
    given = declarations.parse(known, changed)
    team = hosts.join(launch, [path, config.to_json(given)], Console(quiet))
    console, file = Console(quiet, silent=not team.first), path / folder.CONFIG

    with team.watching(), contextlib.ExitStack() as stack:

        def claim() -> tuple[str, bool]:
            folder.check_is_run(path)
            stack.enter_context(folder.locked(path))
            return run_file.read_text(file), _has_checkpoint(path, console)

        text, saved = team.from_first(claim)
        changed |= {name: x for name, x in again.items() if x is not None}
        asked = request.make(None, None, changed, file, text)
        env = None if env is None else envs.read(env).anchored(Path())
        asked = resuming.checked(path, asked, env, trust, saved)
        population, start, functions, fleet = _prepare(asked, team, console, stack, not saved)
        resuming.check_experts(asked.stored, population.config.settings)
        driver = Driver(population, functions, fleet, team, console, launched)
        stack.callback(driver.close)
        driver.start(path if saved else None, start)
        if population.run.steps != (before := asked.stored.get("steps", population.run.steps)):
            console.say(_new_budget(population, before, driver))
        changes = config.to_json(asked.stored) != config.to_json(asked.chosen)
        if team.first and (changes or env is not None):
            with files.watching_room(path):
                files.write_whole(file, population.config.to_toml().encode())
        return driver.run(path, launch.profile)


def _has_checkpoint(path: Path, console: Console) -> bool:
    if checkpoints.saved(path / folder.CHECKPOINTS):
        return True
    if (path / folder.SUMMARY).exists():
        raise UsageError(
            f"{path} has results but no checkpoint, and starting again would overwrite "
            f"them. Train anew with `jaxrl train {path / folder.CONFIG}`."
        )
    console.say("there is no checkpoint yet, so the run starts again")
    return False


def _new_budget(population: Population, before: float, driver: Driver) -> str:
    """Of a sweep, it tells of the first member that has a schedule to move."""
    head = f"the budget has changed from {before:,} to {population.run.steps:,} steps"
    for number in range(0, len(population.members), len(population.seeds)):
        member, iteration = population.members[number], driver.iteration_of(number)
        plan = member.plan
        if moves := ", ".join(budget.moves(plan.config.settings, before, iteration, plan.batch)):
            who = f" in member {number}" if member.settings else ""
            return f"{head}: schedules now end with it, which{who} moves {moves}"
    return f"{head}, which moves no setting now"


def _prepare(
    asked: Request,
    team: Hosts,
    console: Console,
    stack: contextlib.ExitStack,
    from_the_start: bool = True,
) -> Ready:
    """Starts JAX, and reports all the mistakes that can be found. No env has stepped yet.

    `stack` closes the envs that it has built.
    """
    mistakes, chosen = Mistakes(asked.mistakes), asked.chosen
    devices = chosen.get("devices", 1)
    hosts.show_own_gpus(team, devices)
    if team.count == 1 and devices != 1:
        listening.confine_gpus_to_this_host()
    cpu_devices = min(team.exchange(xla.cores() if devices == "all" else devices))
    hardware.prepare(chosen.get("deterministic", True), console.warn, cpu_devices)
    start, functions, seed = None, [], (chosen.get("seeds") or [chosen.get("seed", 0)])[0]
    fleet = stack.enter_context(contextlib.closing(Fleet(seed, index=team.index, count=team.count)))
    with team.together():
        if from_the_start and chosen.get("init_from"):
            with mistakes.noted("init_from: "):
                start = warm_start.load(chosen)
        if team.first:
            with mistakes.noted():
                functions = callbacks.load(chosen.get("callbacks", ()), console.warn)
        if asked.env:
            with mistakes.noted():
                planner = Planner(asked.algo, asked.env, asked.same_env, start, fleet)
                population = make_population(planner, asked.stored, asked.given, team.count)
                for member in population.members[:: len(population.seeds)] * from_the_start:
                    warm_start.changes(member.plan.agent, member.plan.config.settings)
        mistakes.report()
    plans = (member.plan for member in population.members[:: len(population.seeds)])
    experts = team.exchange([plan.config.settings.get("expert_sha256") for plan in plans])
    if any(own != experts[0] for own in experts):
        raise UsageError(
            "the processes have read different files as expert. Copy one to all hosts."
        )
    _announce(population, console)
    for remark in dict.fromkeys(fleet.remarks):
        console.say(remark)
    return Ready(population, start, functions, fleet)


def _announce(population: Population, console: Console) -> None:
    members, seeds = population.members, len(population.seeds)
    plan, who = members[0].plan, f"seed {members[0].seed}"
    if len(members) > 1:
        who = f"{len(members):,} members (settings: {len(members) // seeds:,}, seeds: {seeds:,})"
    console.say(f"{plan.config.algo} on {plan.env_id}, {who}")
    known = known_settings(plan.config.algo)
    found = [budget.warnings(known, x.plan.config.settings, x.plan.steps) for x in members[::seeds]]
    for line in dict.fromkeys(line for lines in found for line in lines):
        console.warn(line)
    each = " each" if len(members) > 1 else ""
    if plan.run.steps == math.inf:
        console.say("there is no budget, so the preset's schedules that follow one are constant")
    elif len(budgets := sorted({member.plan.run.steps for member in members})) > 1:
        console.warn(f"the presets of the swept choices have budgets of {budgets}. Give steps.")
    elif len({member.plan.batch for member in members}) > 1:
        console.say(f"{plan.run.steps:,} steps each, rounded up to whole iterations")
    else:
        rounded = "" if plan.steps == plan.run.steps else f" (rounded up from {plan.run.steps:,})"
        console.say(
            f"{plan.steps:,} steps{each}{rounded}, in {plan.iterations:,} iterations of "
            f"{plan.batch:,}"
        )
