"""Starting a new run, and resuming one."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any

from jaxrl.errors import UsageError
from jaxrl.runs import checkpoints, config, files, folder
from jaxrl.runs.config import Config
from jaxrl.runs.folder import Run
from jaxrl.settings import Values
from jaxrl.training import hardware
from jaxrl.training.console import Console
from jaxrl.training.driver import Driver
from jaxrl.training.plan import Plan, known_settings, make_plan, parse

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
    launched, console, source = time.monotonic(), Console(quiet), _source(algo, env)
    path = None if out is None else Path(out)
    if path:
        folder.check_free(path)
    plan = _plan(source, env or source.env, settings, console)
    text = plan.config.to_toml()
    with contextlib.closing(Driver(plan, console, launched)) as driver:
        driver.start(None)
        path = folder.create(path, f"{plan.config.algo}-{plan.config.env}", text)
        console.say(f"writing to {path}")
        with folder.locked(path):
            return driver.run(path)


def resume(path: PathLike, *, steps: int | float | str | None = None, quiet: bool = False) -> Run:
    """Carries on from a run's latest checkpoint. `steps` is a new total budget."""
    launched, console, path = time.monotonic(), Console(quiet), Path(path)
    if not (path / folder.CONFIG).is_file():
        raise UsageError(f"{path} is not a run: it has no {folder.CONFIG}.")
    source = config.read(path / folder.CONFIG)
    plan = _plan(source, source.env, {} if steps is None else {"steps": steps}, console)
    with folder.locked(path), contextlib.closing(Driver(plan, console, launched)) as driver:
        saved = checkpoints.saved(path / folder.CHECKPOINTS)
        if not saved:
            if (path / folder.SUMMARY).exists():
                raise UsageError(
                    f"{path} has results but no checkpoint, and starting again would overwrite "
                    f"them. Train anew with `jaxrl train {path / folder.CONFIG}`."
                )
            console.say("there is no checkpoint yet, so the run starts again")
        driver.start(saved[-1] if saved else None)
        if plan.run.steps != source.settings.get("steps"):
            console.say("the budget has changed: linear and cosine schedules now end with it")
            files.write_whole(path / folder.CONFIG, plan.config.to_toml().encode())
        return driver.run(path)


def _source(algo: PathLike, env: str | None) -> Config:
    name = os.fspath(algo)
    if Path(name).suffix or os.sep in name:
        return config.read(Path(name))
    if env is None:
        raise UsageError(f"{name!r} is not a .toml file, so name an env too: ppo CartPole-v1.")
    return Config(name, env, {})


def _plan(source: Config, env: str, overrides: Values, console: Console) -> Plan:
    algo = source.algo.lower()
    known = known_settings(algo)
    stored, given = parse(known, source.settings), parse(known, overrides)
    for warning in hardware.prepare((stored | given).get("deterministic", True)):
        console.warn(warning)
    plan = make_plan(algo, env, stored, given, same_env=env == source.env)
    steps = plan.iterations * plan.batch
    rounded = "" if steps == plan.run.steps else f" (rounded up from {plan.run.steps:,})"
    console.say(f"{algo} on {plan.env_id}, seed {plan.run.seed}, device: {hardware.device()}")
    console.say(f"{steps:,} steps{rounded}, in {plan.iterations:,} iterations of {plan.batch:,}")
    return plan
