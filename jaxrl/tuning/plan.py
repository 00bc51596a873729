"""Turns a request into a checked search, from which each trial gets its experiment."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl.algorithms import ALGORITHMS
from jaxrl.config import fields
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.engine import memory
from jaxrl.envs.env_settings import EnvId
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.planning import request, warm_start
from jaxrl.planning.experiment import Experiment
from jaxrl.planning.population import check_host_envs, label, names_set_in, resolve_point
from jaxrl.planning.request import RunRequest
from jaxrl.planning.resolve import ConfigResolver
from jaxrl.planning.run_settings import LaunchSettings
from jaxrl.runtime import xla
from jaxrl.spaces import ceil_div
from jaxrl.storage import config_file
from jaxrl.storage.config_file import Config
from jaxrl.tuning import space
from jaxrl.tuning.settings import MAX_PARALLEL, TuneSettings

_EVALUATIONS = 5
_ROUNDS = 4
_CPU_PARALLEL = 16
_MAX_PROBES = 16  # So many of a setting's choices are checked before any training.
_COMBINATIONS = 8  # A value is refused once it has failed beside so many choices of the others.
# A trial has one seed and writes no folder. A run file may have these for its runs, though.
_OF_RUNS = {"seeds", "callbacks", "loggers", "log_every", "stop_return", "exact_resume"}
_OF_RUNS |= {"checkpoint_every", "keep_checkpoints"}
_OF_THE_MACHINE = ("devices", "env_threads", "env_loop", "workers", "seed")
_FOLDERS = re.compile(r'(?<=")/[^"]*/')


def read_request(
    algo: Any, env: Any, given: Mapping[str, Any], path: Path | None
) -> tuple[RunRequest, TuneSettings]:
    """Parses the settings of the trials and those of the study, which flags or a file give."""
    own = fields.declared(TuneSettings)
    file = request.read_file(path)
    others = {name: x for name, x in given.items() if name not in own}
    sections = {name: _without(section, own) for name, section in file.sections.items()}
    stripped = file._replace(top=_without(file.top, own), sections=sections)
    asked = request.make_from(stripped, algo, env, others)

    errors = ErrorCollector(asked.errors)
    written = file.top | file.sections.get(asked.choice.algorithm.name, {})
    of_file = fields.parse_valid(own, _only(written, own), errors, f"{path}: ")
    of_flags = fields.parse_valid(own, _only(given, own), errors)
    fixed = names_set_in(asked.overrides)
    search = of_flags.get("search") or _without(of_file.get("search", {}), fixed)
    for name in sorted(fixed & search.keys()):
        errors.lines.append(f"{name} is both given and searched. Leave out one of the two.")
    for name in sorted(others.keys() & {*_OF_RUNS, *fields.declared(LaunchSettings)}):
        errors.lines.append(f"{name} would have no effect: it is for a run, and not for trials.")
    if asked.user_settings.get("sweep"):
        errors.lines.append("a study takes no sweep. Give its choices to search, as name=a,b.")
    if asked.user_settings.get("steps") == math.inf:
        errors.lines.append("steps = inf, but each trial needs a budget.")
    errors.raise_if_any()
    return asked, fields.build(TuneSettings, of_file | of_flags | {"search": search})


class Plan:
    """The fixed settings and the search space of a study. Making one raises all their errors.

    Attributes:
        start: The policy of `init_from`, if any.
        base: The experiment of one point in the space.
        space: The range of each searched setting.
        eval_every: The steps between a trial's evaluations.
        parallel: How many trials train together.
    """

    def __init__(
        self, asked: RunRequest, tuning: TuneSettings, env_resources: EnvResources
    ) -> None:
        chosen = asked.user_settings
        most = _CPU_PARALLEL if xla.platform() == "cpu" else MAX_PARALLEL
        usual = min(ceil_div(tuning.trials, _ROUNDS), most)
        self.parallel = env_resources.members = tuning.parallel or usual
        self._at_once = min(tuning.parallel or 1, tuning.trials)
        self.start = warm_start.load(asked.choice, chosen) if chosen.get("init_from") else None
        self._asked = asked
        self._resolver = ConfigResolver(
            asked.choice, asked.env, asked.same_env, self.start, env_resources
        )
        self._stored = _without(asked.file_settings, _OF_RUNS)
        self.space = space.parse(
            self._resolver.declarations, tuning.search or self._default_search()
        )
        first = {name: own.probes[0] for name, own in self.space.items()}
        steps = self._resolve(self._stored, asked.overrides, first).run.steps
        self.eval_every: int = chosen.get("eval_every") or ceil_div(steps, _EVALUATIONS)
        self._given = asked.overrides | {"steps": steps, "eval_every": self.eval_every}
        probed = self._check()
        self.base = probed[0]
        for experiment in probed:
            memory.check_training_envs([experiment], self._at_once)
        while (
            self.parallel > 1
            and not tuning.parallel
            and not all(fits(x, self.parallel) for x in probed)
        ):
            self.parallel //= 2

    def experiment(self, point: Values) -> Experiment:
        """Returns the experiment of a trial, or raises a `UsageError` if its settings clash."""
        experiment = self._resolve(self._stored, self._given, point)
        ErrorCollector(experiment.errors).raise_if_any()
        check_host_envs(experiment, self._at_once, "lower parallel")
        return experiment

    def config(self, point: Values) -> Config:
        """Returns the config of a whole run with a trial's settings. It leaves the seed open."""
        asked = self._asked
        config = self._resolve(asked.file_settings, asked.overrides, point).config
        return dataclasses.replace(config, settings=_without(config.settings, ("seed", "seeds")))

    def identity(self) -> Values:
        """Returns what all who add trials to a study must agree on. Paths lose their folders."""
        config = self.base.config
        chosen = self._stored | self._asked.overrides | {"steps": self.base.run.steps}
        of_user = _without(chosen, (*_OF_THE_MACHINE, *self.space))
        described = {"algo": config.algo, "env": config.env, **config_file.to_json(of_user)}
        described["search"] = {name: str(own) for name, own in sorted(self.space.items())}
        return json.loads(_FOLDERS.sub("", json.dumps(described)))

    def named(self) -> Values:
        """Returns the settings that may name a file or code, or hold an object."""
        asked = self._asked
        known = self._resolver.declarations

        def is_word(name: str, value: Any) -> bool:
            is_open = name not in known or known[name].is_path
            return isinstance(value, str) and not is_open

        found = {
            n: x for n, x in _without(asked.user_settings, _OF_RUNS).items() if not is_word(n, x)
        }
        for name, own in self.space.items():
            found[name] = [x for x in own.probes if not is_word(name, x)]
        if asked.choice.algorithm.name not in ALGORITHMS:
            found["algo"] = asked.choice.algorithm
        return found | {"env": asked.env} | _registration(self.base.env_id)

    @property
    def name(self) -> str:
        """The usual name of the study and of its folder."""
        return f"{self._asked.choice.name}-{ObjectRef(self.base.config.env).short_name}"

    def _resolve(self, stored: Values, given: Values, point: Values) -> Experiment:
        known = self._resolver.declarations
        # A range of integers may be that of a float setting.
        floats = {n: known[n].parse(x) for n, x in point.items() if n in known and type(x) is int}
        return resolve_point(self._resolver, stored, given, point | floats)

    def _default_search(self) -> Values:
        """Returns the algorithm's own space, less what the user has set or the run does not use."""
        asked = self._asked
        used = self._resolve(self._stored, asked.overrides, {}).config.settings
        ranges = space.default_search(asked.choice.name, asked.choice.algorithm_class.preset)
        search = {n: x for n, x in ranges.items() if n in used and n not in asked.user_settings}
        if not search:
            raise UsageError(
                f"there is nothing to search, since each of {', '.join(ranges)} is given or "
                "unused. Name a setting, as in --search lr=log:1e-5:1e-2."
            )
        return search

    def _check(self) -> list[Experiment]:
        """Tries each choice and each end of a range, and returns an experiment for each."""
        probes = {name: own.probes[:_MAX_PROBES] for name, own in self.space.items()}
        passed: list[Experiment] = []
        errors = ErrorCollector()
        for name, values in probes.items():
            for value in values:
                with errors.noted(f"search {label({name: value})}: "):
                    passed.append(self._first_that_passes(probes | {name: [value]}))
        if not passed:  # The cause is then the same for all, and may be a fixed setting.
            self._first_that_passes(probes)
        for name, message in passed[0].unused.items():
            if all(name in x.unused for x in passed):
                errors.lines.append(message)
        errors.raise_if_any()
        return passed

    def _first_that_passes(self, probes: Mapping[str, list[Any]]) -> Experiment:
        failures = []
        for values in itertools.islice(itertools.product(*probes.values()), _COMBINATIONS):
            try:
                return self.experiment(dict(zip(probes, values, strict=True)))
            except UsageError as error:
                failures.append(error)
        raise failures[0]


def fits(experiment: Experiment, members: int) -> bool:
    """Returns whether the envs of so many members are within the limits, and fit in memory."""
    errors = ErrorCollector()
    with errors.noted():
        check_host_envs(experiment, members)
        memory.check_training_envs([experiment], members)
    return not errors.lines


def _registration(env: EnvId) -> Values:
    """Returns what an id stands for, if the user has registered it with Gymnasium."""
    spec: Any = env.source and env.source.value
    if env.family != "custom" or not hasattr(spec, "entry_point"):
        return {}
    paths = {
        name: x for name, x in spec.kwargs.items() if isinstance(x, str | Path) and "/" in str(x)
    }
    others = ObjectRef(env.id, [_without(spec.kwargs, paths), spec.max_episode_steps])
    return {
        "env": ObjectRef.of(spec.entry_point),
        "env.kwargs": paths,
        "env's registration": others,
    }


def _without(values: Mapping[str, Any], names: Any) -> Values:
    return {name: x for name, x in values.items() if name not in names}


def _only(values: Mapping[str, Any], names: Any) -> Values:
    return {name: x for name, x in values.items() if name in names}
