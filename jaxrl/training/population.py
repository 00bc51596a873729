"""From seeds and sweeps to members, and to the cohorts of them that can share a program."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl.config import fields, literals, parsers, tables
from jaxrl.config.fields import Setting, override
from jaxrl.config.tables import Values
from jaxrl.core.env import DeviceEnv
from jaxrl.errors import ErrorCollector, UsageError, suggest
from jaxrl.storage.config_file import Config
from jaxrl.training import limits
from jaxrl.training.resolve import ConfigResolver, Experiment, idle_in_all
from jaxrl.training.run_settings import RunSettings

_SPLIT = "Split it into several runs."


@dataclass(frozen=True)
class Member:
    """One agent of a run. Members are numbered by their settings, and within those by seed."""

    seed: int
    settings: Values  # those that are swept
    experiment: Experiment


@dataclass(frozen=True)
class Population:
    """All the members of a run. A lone run is a population of one."""

    config: Config
    members: list[Member]
    seeds: Sequence[int]

    @property
    def run(self) -> RunSettings:
        return self.members[0].experiment.run

    def groups(self) -> list[list[int]]:
        """The members' numbers, grouped so that only seeds and floats differ within a group."""
        groups: dict[Any, list[int]] = {}
        for first in range(0, len(self.members), len(self.seeds)):
            experiment = self.members[first].experiment
            program = (
                id(experiment.env),
                jax.tree.structure(experiment.algorithm),
                experiment.iterations,
            )
            groups.setdefault(program, []).extend(range(first, first + len(self.seeds)))
        return list(groups.values())


def make_population(
    resolver: ConfigResolver, stored: Values, given: Values, processes: int = 1
) -> Population:
    """Plans every point of the grid. `stored` is a file's, and `given` overrides it."""
    sweep = _sweep_in_force(resolver, stored, given)
    # A file's setting may have served values of the file's sweep that flags have now taken out.
    narrowed = stored.get("sweep", {}).keys() & {*given, *given.get("sweep", {})}
    spared = stored.keys() - given.keys() - sweep.keys() if narrowed else set()
    stored, given = ({n: x for n, x in v.items() if n != "sweep"} for v in (stored, given))
    chosen = override(resolver.known, stored, given)
    seeds = chosen.get("seeds") or [chosen.get("seed", resolver.known["seed"].default)]
    size = len(seeds) * math.prod(map(len, sweep.values()))
    limits.check(size, limits.MAX_MEMBERS, "seeds and sweep make {} members", _SPLIT)
    points, resolver.env_resources.members, experiments = grid(sweep), size, []
    for point in points:
        experiments.append(_plan_point(resolver, stored, given, point))
        _check_host_envs(experiments[-1], size / processes)
    common = set.intersection(*(set(experiment.mistakes) for experiment in experiments))
    wrong = [
        line if line in common else f"with {label(point)}: {line}"
        for point, experiment in zip(points, experiments, strict=True)
        for line in experiment.mistakes
    ]
    ErrorCollector(wrong + idle_in_all(experiments, spared)).raise_if_any()
    members = [
        Member(seed, point, experiment)
        for point, experiment in zip(points, experiments, strict=True)
        for seed in seeds
    ]
    shared = _shared_settings(experiments, sweep) | ({"sweep": sweep} if sweep else {})
    return Population(
        Config(experiments[0].config.algo, experiments[0].config.env, shared), members, seeds
    )


def grid(sweep: Mapping[str, Sequence[Any]]) -> list[Values]:
    """Every choice of the swept settings, in the order of their members."""
    return [dict(zip(sweep, x, strict=True)) for x in itertools.product(*sweep.values())]


def label(swept: Values) -> str:
    """Settings as `--sweep` writes them."""

    def text(value: Any) -> str:
        if isinstance(value, tuple | list):
            return "x".join(map(str, value)) or "[]"
        return str(value).lower() if value is None or isinstance(value, bool) else str(value)

    return " ".join(f"{name}={text(value)}" for name, value in swept.items())


def _sweep_in_force(
    resolver: ConfigResolver, stored: Values, given: Values
) -> dict[str, list[Any]]:
    fixed = {*given, *tables.by_path(given.get("env_kwargs", {}), "env_kwargs.")}
    sweep = {
        name: values
        for name, values in stored.get("sweep", {}).items()
        if name not in fixed and (resolver.same_env or "." not in name)
    } | given.get("sweep", {})
    choices = math.prod(map(len, sweep.values()))
    limits.check(choices, limits.MAX_CHOICES, "sweep makes {} choices of settings", _SPLIT)
    both, checked = sorted(fixed & sweep.keys()), {}
    mistakes = ErrorCollector(
        f"{n} is both given and swept. Leave out one of the two." for n in both
    )
    for name, values in sweep.items():
        with mistakes.noted():
            checked[name] = _values(resolver.known, name, values)
    mistakes.raise_if_any()
    programs = math.prod(
        len(values)
        for name, values in checked.items()
        if "." in name or not any(isinstance(x, float) for x in values)
    )
    what = "the sweep's sizes, switches and env options need {} compiled programs"
    limits.check(programs, limits.MAX_PROGRAMS, what, _SPLIT)
    return checked


def _check_host_envs(experiment: Experiment, members: float) -> None:
    """The envs and workers of all of a process's `members` exist at once."""
    if isinstance(experiment.env, DeviceEnv):
        return
    for name, most in (("num_envs", limits.MAX_HOST_ENVS), ("workers", limits.MAX_WORKERS)):
        number = math.ceil(members * experiment.config.settings.get(name, 0))
        fix = f"Lower {name}, or train fewer members in one run."
        limits.check(number, most, f"{name} of all members comes to {{}} in one process", fix)


def _values(known: Mapping[str, Setting], name: str, values: list[Any]) -> list[Any]:
    if name.startswith("env_kwargs."):
        parsed = [parsers.literal(x) if isinstance(x, str) else parsers.plain(x) for x in values]
        parsed = literals.restored(parsed)
    elif name not in known:
        raise UsageError(f"sweep: unknown setting {name!r}.{suggest(name, known)}")
    elif name in (*fields.declared(RunSettings), "backend", "env_kwargs", "wrapper", "log_info"):
        fixes = {"seed": "Use seeds.", "env_kwargs": "Name one option: env_kwargs.NAME=a,b."}
        fix = fixes.get(name.replace("seeds", "seed"), "Start a run for each value.")
        raise UsageError(f"sweep: {name} cannot be swept. {fix}")
    else:
        parsed = [known[name].parse(value) for value in values]
    if len(set(map(repr, parsed))) < len(parsed):
        widths = f" Join the widths of one network with x: {name}=64x64,256."
        hint = widths if isinstance(parsed[0], tuple) else ""
        raise UsageError(f"sweep: {name} has the same value twice in {values}.{hint}")
    return parsed


def _plan_point(
    resolver: ConfigResolver, stored: Values, given: Values, point: Values
) -> Experiment:
    options = [tables.nested(name, x)["env_kwargs"] for name, x in point.items() if "." in name]
    swept = {name: x for name, x in point.items() if "." not in name}
    if options:
        swept["env_kwargs"] = functools.reduce(tables.merged, options, given.get("env_kwargs", {}))
    try:
        return resolver.experiment(stored, given | swept)
    except UsageError as error:
        if not point:
            raise
        raise UsageError(f"with {label(point)}: {error}") from None


def _shared_settings(experiments: list[Experiment], sweep: Mapping[str, Any]) -> Values:
    """The settings that have one value wherever they are used, and are not swept."""
    shared: Values = {}
    varying = set(sweep)
    for experiment in experiments:
        used = functools.reduce(tables.without, sweep, experiment.config.settings)
        varying |= {name for name, value in used.items() if shared.setdefault(name, value) != value}
    shared = {name: value for name, value in shared.items() if name not in varying}
    if "expert" in sweep:  # a resume compares these, to notice a changed file
        checksums = (experiment.config.settings["expert_sha256"] for experiment in experiments)
        shared["expert_sha256"] = " ".join(dict.fromkeys(checksums))
    return shared
