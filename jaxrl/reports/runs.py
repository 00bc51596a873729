"""Finds runs in folders, and groups their members by the settings that they trained with."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from jaxrl.config import fields, tables
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import ErrorCollector, UsageError, masked
from jaxrl.loggers.csv import METRICS
from jaxrl.planning import population, request
from jaxrl.planning.run_settings import RunSettings
from jaxrl.storage import benchmark_file, run_dir

# These settings make another task of an env, on which returns may have another range.
OF_TASK = {"env_kwargs", "env_params", "reset_options", "wrapper", "time_limit"}
OF_TASK |= {"eval_env_kwargs", "eval_env_params", "eval_reset_options"}
# Runs that differ only in the ignored settings learn alike, so their seeds share a group.
_CHANGE_CURVES = {"steps", "init_from", "init_member", "eval_stochastic", *OF_TASK}
_IGNORED = set(fields.declared(RunSettings)) - _CHANGE_CURVES
_IGNORED |= {"env_threads", "env_groups", "env_loop", "log_info"}
_IGNORED |= {"workers", "worker_restarts", "step_timeout"}


class Member(NamedTuple):
    """A run's folder, and the number of one of its members."""

    run: Path
    number: int


@dataclass(eq=False)
class Group:
    """The seeds that trained on one env with one algorithm and one choice of settings.

    Attributes:
        algo: The algorithm's name, or the name that a benchmark gave it.
        env: The env's name.
        origin: The folder of runs in which it was found, or "" for a run that was named itself.
        swept: A label with the values of the swept settings, or "".
        settings: The settings that could change its curve and differ from `defaults`, by paths.
        defaults: The defaults of the settings.
        config: All the settings of its first run, with the env and the swept values.
        members: The member of each seed.
        missing: The seeds that a benchmark has planned, and that have no run.
    """

    algo: str
    env: str
    origin: str
    swept: str = ""
    settings: Values = field(default_factory=dict)
    defaults: Values = field(default_factory=dict)
    config: Values = field(default_factory=dict)
    members: dict[int, Member] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)

    @property
    def task(self) -> Values:
        """The settings that change the env."""
        return {name: x for name, x in self.settings.items() if name.partition(".")[0] in OF_TASK}


class _Planned(NamedTuple):
    """A run that a benchmark lists. Its folder is only compared with others, and never opened."""

    algo: str
    env: str
    seeds: list[int]
    folder: Path


def find(path: Path) -> list[Path]:
    """Returns the runs at any depth in a folder, which may be a run itself."""
    found = [folder for folder, names in _walk(path) if _is_run(names)]
    if found:
        return found
    if not any((path / name).is_file() for name in (run_dir.CONFIG, run_dir.STUDY)):
        raise UsageError(f"{path} is not a run, and holds none.")
    run_dir.check_is_run(path)
    return [path]


def read_groups(paths: Sequence[Path], errors: ErrorCollector) -> list[Group]:
    """Groups the members of all runs in some folders. A damaged file adds a line to `errors`."""
    alike: dict[str, list[Group]] = {}
    seen: set[Path] = set()
    planned: dict[Path, tuple[_Planned, str]] = {}
    seeds_in: dict[Path, set[int]] = {}
    for path in paths:
        runs = find(path)
        origin = "" if runs == [path] else masked(str(path))
        plans = _plans_for(path, errors)
        planned |= {x: (plans[x], origin) for x in plans if x.is_relative_to(path.resolve())}
        for run in runs:
            place = run.resolve()
            if place in seen:
                continue
            seen.add(place)
            plan = next((plans[x] for x in (place, *place.parents) if x in plans), None)
            with errors.noted():
                for key, new in _groups_of(run, origin, plan):
                    _join(alike.setdefault(key, []), new)
                    if plan:
                        seeds_in.setdefault(plan.folder, set()).update(new.members)
    groups = [group for same in alike.values() for group in same]
    for plan, origin in planned.values():
        if missing := sorted(set(plan.seeds) - seeds_in.get(plan.folder, set())):
            name = (plan.algo, plan.env, origin)
            if not (same := [x for x in groups if (x.algo, x.env, x.origin) == name]):
                groups += (same := [Group(*name)])
            same[0].missing += missing
    return groups


def folders_of(groups: Sequence[Group]) -> list[Path]:
    """Returns each run that has a member in one of the groups."""
    return list(dict.fromkeys(x.run for group in groups for x in group.members.values()))


def _join(alike: list[Group], new: Group) -> None:
    """A seed that a group has already is a repeat and not more evidence, so it starts anew."""
    group = next((x for x in alike if x.members.keys().isdisjoint(new.members)), None)
    if group:
        group.members |= new.members
    else:
        alike.append(new)


def _groups_of(run: Path, origin: str, plan: _Planned | None) -> Iterator[tuple[str, Group]]:
    """Yields a group for each choice of a run's settings, after a key that its equals share."""
    file, settings, defaults = request.read_config(run / run_dir.CONFIG)
    code = {"algo": str(file.algo), "env": str(file.top.get("env"))}
    algo, env = plan[:2] if plan else (masked(ObjectRef(x).short_name) for x in code.values())
    seeds = settings.get("seeds") or [settings.get("seed", 0)]
    for index, point in enumerate(population.grid(settings.get("sweep", {}))):
        config = code | settings
        for name, x in point.items():
            config = tables.merged(config, tables.nested(name, x))
        # A config from before a setting existed lacks it, and trained with its default.
        changed = {
            name: x
            for name, x in config.items()
            if name not in _IGNORED and (name not in defaults or x != defaults[name])
        }
        changed = dict(sorted(tables.by_path(changed).items()))
        members = {seed: Member(run, n) for n, seed in enumerate(seeds, index * len(seeds))}
        group = Group(
            algo, env, origin, population.label(point), changed, defaults, config, members
        )
        yield repr([algo, env, changed]), group


def _plans_for(path: Path, errors: ErrorCollector) -> dict[Path, _Planned]:
    """Returns the runs of each benchmark that lies in a folder or holds it, by their folders."""
    above = path.resolve().parents[:3]
    inside = (x for x, names in _walk(path) if benchmark_file.FILE_NAME in names)
    plans: dict[Path, _Planned] = {}
    for folder in [*(x for x in above if os.path.isfile(x / benchmark_file.FILE_NAME)), *inside]:
        with errors.noted():
            for x in benchmark_file.read(folder):
                place = Path(os.path.realpath(folder / x.folder))
                env = masked(ObjectRef(x.env).short_name)
                plans[place] = _Planned(masked(x.algo), env, x.seeds, place)
    return plans


def _walk(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder once, with its files' names. It follows links, and enters no run."""
    seen = set()
    for folder, below, names in os.walk(path, followlinks=True):
        place = os.path.realpath(folder)
        below[:] = [] if place in seen or _is_run(names) else sorted(below)
        if place not in seen:
            seen.add(place)
            yield Path(folder), names


def _is_run(names: Sequence[str]) -> bool:
    return run_dir.CONFIG in names and METRICS in names
