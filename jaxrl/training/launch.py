"""Starting a new run, and resuming one."""

import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Any

from jaxrl import settings as declarations
from jaxrl import xla
from jaxrl.errors import UsageError
from jaxrl.runs import checkpoints, config, files, folder
from jaxrl.runs.config import Config
from jaxrl.runs.folder import Run
from jaxrl.settings import Values
from jaxrl.training import hardware, hosts
from jaxrl.training.console import Console
from jaxrl.training.driver import Driver
from jaxrl.training.hosts import Hosts
from jaxrl.training.plan import Planner, known_settings, override, parse
from jaxrl.training.population import Population, make_population
from jaxrl.training.settings import LaunchSettings, RunSettings

PathLike = str | os.PathLike[str]


def train(
    algo: PathLike,
    env: str | None = None,
    *,
    out: PathLike | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Trains `algo` on `env`, and writes the run to the folder `out`.

    `algo` is a name, such as "ppo", or the path of a run's `config.toml`. `settings` override the
    file, or the preset of the env's family. `quiet` hides all output but warnings.
    """
    launched, source = time.monotonic(), _source(algo, env)
    path, env = None if out is None else Path(out), env or source.env
    known = known_settings(source.algo.lower())
    launch, given = _split(parse(known | declarations.declared(LaunchSettings), settings))
    team = hosts.join(launch, [vars(source), env, given, path], Console(quiet))
    console = Console(quiet, silent=not team.first)

    with team.watching(), contextlib.ExitStack() as stack:
        if path:
            team.from_first(functools.partial(folder.check_free, path))
        population = _plan(source, env, given, team, console)
        text = population.config.to_toml()
        driver = Driver(population, team, console, launched)
        stack.callback(driver.close)
        driver.start(None)

        def claim() -> str:
            name = f"{population.config.algo}-{population.config.env}"
            return str(stack.enter_context(folder.created(path, name, text)))

        path = Path(team.from_first(claim))
        console.say(f"writing to {path}")
        return driver.run(path, launch.profile)


def resume(
    path: PathLike,
    *,
    steps: int | float | str | None = None,
    devices: int | str | None = None,
    quiet: bool = False,
    **launch_settings: Any,
) -> Run:
    """Carries on from a run's latest checkpoint.

    `steps` is a new total budget, and `devices` a new number of them. The other keywords are
    `profile`, `coordinator`, `processes` and `process_id`, as for `train`.
    """
    launched, path = time.monotonic(), Path(path)
    launch, _ = _split(parse(declarations.declared(LaunchSettings), launch_settings))
    changed = {name: x for name, x in (("steps", steps), ("devices", devices)) if x is not None}
    given = parse(declarations.declared(RunSettings), changed)
    team = hosts.join(launch, [path, given], Console(quiet))
    console = Console(quiet, silent=not team.first)

    with team.watching(), contextlib.ExitStack() as stack:

        def claim() -> tuple[str, str | None]:
            if not (path / folder.CONFIG).is_file():
                raise UsageError(f"{path} is not a run: it has no {folder.CONFIG}.")
            stack.enter_context(folder.locked(path))
            return config.read_text(path / folder.CONFIG), _latest_checkpoint(path, console)

        text, checkpoint = team.from_first(claim)
        source = config.parse(text, path / folder.CONFIG)
        population = _plan(source, source.env, given, team, console)
        driver = Driver(population, team, console, launched)
        stack.callback(driver.close)
        driver.start(Path(checkpoint) if checkpoint else None)
        if population.run.steps != source.settings.get("steps"):
            console.say("the budget has changed: linear and cosine schedules now end with it")
        if team.first and any(x != source.settings.get(name) for name, x in given.items()):
            files.write_whole(path / folder.CONFIG, population.config.to_toml().encode())
        return driver.run(path, launch.profile)


def _source(algo: PathLike, env: str | None) -> Config:
    name = os.fspath(algo)
    if Path(name).suffix or os.sep in name:
        return config.read(Path(name))
    if env is None:
        raise UsageError(f"{name!r} is not a .toml file, so name an env too: ppo CartPole-v1.")
    return Config(name, env, {})


def _split(values: Values) -> tuple[LaunchSettings, Values]:
    """The settings of this start, and those of the run."""
    own = declarations.declared(LaunchSettings)
    rest = {name: value for name, value in values.items() if name not in own}
    return declarations.build(LaunchSettings, values), rest


def _latest_checkpoint(path: Path, console: Console) -> str | None:
    if saved := checkpoints.saved(path / folder.CHECKPOINTS):
        return str(saved[-1])
    if (path / folder.SUMMARY).exists():
        raise UsageError(
            f"{path} has results but no checkpoint, and starting again would overwrite "
            f"them. Train anew with `jaxrl train {path / folder.CONFIG}`."
        )
    console.say("there is no checkpoint yet, so the run starts again")
    return None


def _plan(source: Config, env: str, given: Values, team: Hosts, console: Console) -> Population:
    planner = Planner(source.algo.lower(), env, same_env=env == source.env)
    stored = parse(planner.known, source.settings)
    chosen = override(planner.known, stored, given)
    devices = chosen.get("devices", 1)
    hosts.show_own_gpus(team, devices)
    cpu_devices = min(team.exchange(xla.cores() if devices == "all" else devices))
    hardware.prepare(chosen.get("deterministic", True), console.warn, cpu_devices)
    with team.together():
        population = make_population(planner, stored, given)

    members, seeds = population.members, len(population.seeds)
    plan, who = members[0].plan, f"seed {members[0].seed}"
    if len(members) > 1:
        who = f"{len(members):,} members (settings: {len(members) // seeds:,}, seeds: {seeds:,})"
    console.say(f"{plan.config.algo} on {plan.env_id}, {who}")
    each = " each" if len(members) > 1 else ""
    if len({member.plan.batch for member in members}) > 1:
        console.say(f"{plan.run.steps:,} steps each, rounded up to whole iterations")
    else:
        rounded = "" if plan.steps == plan.run.steps else f" (rounded up from {plan.run.steps:,})"
        console.say(
            f"{plan.steps:,} steps{each}{rounded}, in {plan.iterations:,} iterations of "
            f"{plan.batch:,}"
        )
    return population
