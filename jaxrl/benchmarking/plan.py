"""Checks each algorithm on each env, before anything trains."""

import contextlib
import functools
import math
import os
import tomllib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxrl import spaces
from jaxrl.benchmarking.child import Child, ChildError
from jaxrl.benchmarking.settings import NOT_TAKEN
from jaxrl.config.tables import Values
from jaxrl.core import combinations
from jaxrl.core.env import HostEnv
from jaxrl.engine import memory
from jaxrl.engine.placement import DeviceResources
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.loggers.console import Console
from jaxrl.planning import request
from jaxrl.planning.experiment import Experiment, rollout_bytes
from jaxrl.planning.resolve import COMMON_SETTINGS, LAUNCH_SETTINGS
from jaxrl.runtime import xla
from jaxrl.runtime.mesh import size_in_bytes
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.spaces import ceil_div
from jaxrl.storage.config_file import Config
from jaxrl.training.api import prepare

NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_EVALUATIONS = 20
# On a CPU a run has few threads, so seeds share one only to save its seconds of starting.
_CPU_STEPS_PER_RUN = 4_000_000
_COPIES = 2  # A save copies the state, and an update the rollout.


@dataclass(frozen=True)
class Pair:
    """An algorithm on an env, which has passed its checks.

    Attributes:
        algo: The name to report for the algorithm.
        env: The same for the env.
        keywords: Its runs' arguments for `train`, apart from the seeds and the folder.
        seeds: Its seeds.
        seeds_per_run: How many of those share a run, unless the user says otherwise.
        member_bytes: An estimate of the host's memory that each seed takes.
        config: What the `config.toml` of a run will hold.
        defaults: The same for a run with the default of every setting.
    """

    algo: str
    env: str
    keywords: Values
    seeds: list[int]
    seeds_per_run: int
    member_bytes: float
    config: Values
    defaults: Values


class Plan(NamedTuple):
    """The pairs, and the hardware that JAX has found."""

    pairs: list[Pair]
    platform: str
    gpus: list[str]  # Each is a value for CUDA_VISIBLE_DEVICES.


def make(algos: Mapping[str, Any], envs: Mapping[str, Any], settings: Values) -> Plan:
    """Returns the plan, or raises a `UsageError` with a line for each error in any pair.

    A child makes it, which leaves the GPUs to the runs, and shows that they can find the code.
    """
    with Child(functools.partial(_check, algos, envs, settings), None, NO_PREALLOCATION) as child:
        try:
            plan: Plan = child.result()
        except ChildError as error:
            raise UsageError(str(error)) from None
    for pair in plan.pairs:  # The user's objects do not come back from the child.
        given = {"algo": algos[pair.algo], "env": envs[pair.env]} | _shared(settings)
        pair.keywords.update(given | pair.keywords)
    return plan


def _shared(settings: Values) -> Values:
    """Returns the settings that every run takes as the user gave them."""
    return {n: x for n, x in settings.items() if n not in ("seed", "seeds", "exact_resume")}


def _check(algos: Mapping[str, Any], envs: Mapping[str, Any], settings: Values) -> Plan:
    pairs = []
    places = defaultdict(list)  # The pairs that have each error.
    for env in envs:
        for algo in algos:
            try:
                pairs.append(_check_pair(algo, env, algos[algo], envs[env], settings))
            except UsageError as error:
                for line in str(error).splitlines():
                    places[line].append(f"{algo} on {env}")
    ErrorCollector(
        f"{first}{f' and {len(others)} more' if others else ''}: {line}"
        for line, (first, *others) in places.items()
    ).raise_if_any()
    count = len(xla.local_devices()) if xla.platform() == "gpu" else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return Plan(pairs, xla.platform(), visible.split(",")[:count])


def _check_pair(algo_name: str, env_name: str, algo: Any, env: Any, settings: Values) -> Pair:
    algo, file = request.split_source(algo, None)
    asked = request.make(algo, env, settings, file)
    user_settings = asked.user_settings
    known = COMMON_SETTINGS | LAUNCH_SETTINGS
    errors = ErrorCollector(
        f"a benchmark does not take {name}. {reason}."
        for name, reason in NOT_TAKEN.items()
        if name in settings or user_settings.get(name) not in (None, known[name].default)
    )
    if user_settings.get("steps") == math.inf:
        errors.lines.append("a benchmark needs a budget, so steps cannot be inf.")
    errors.raise_if_any()
    seeds = list(user_settings.get("seeds") or [user_settings.get("seed", 0)])

    # The default interval depends on the preset's budget, so 1 stands in for it at first.
    keywords = {"eval_every": user_settings.get("eval_every") or 1}
    keywords["eval_at_start"] = user_settings.get("eval_at_start", True)
    parsed = request.make(algo, env, _shared(settings) | keywords | {"seeds": seeds[:1]}, file)
    parsed.errors.extend(asked.errors)
    with contextlib.ExitStack() as stack:
        prepared = prepare(parsed, ProcessGroup(), Console(quiet=True, silent=True), stack)
        (experiment,) = prepared.population.experiments
        memory.check_data_and_buffers(DeviceResources.find(1, ProcessGroup()), experiment)
        member_bytes = _member_bytes(experiment)

    if not user_settings.get("eval_every"):
        keywords["eval_every"] = ceil_div(experiment.run.steps, _EVALUATIONS)
    used = experiment.config.settings
    if isinstance(experiment.env, HostEnv):
        is_possible = used.get("save_replay", True) and experiment.eval_env is not experiment.env
        keywords["exact_resume"] = user_settings.get("exact_resume", is_possible)
    defaults = {name: x.default for name, x in experiment.declarations.items()}
    return Pair(
        algo_name,
        env_name,
        keywords,
        seeds,
        seeds_per_run=_seeds_per_run(experiment, len(seeds)),
        member_bytes=member_bytes,
        config=tomllib.loads(
            Config(experiment.config.algo, experiment.config.env, used | keywords).to_toml()
        ),
        defaults=tomllib.loads(Config("", "", defaults).to_toml()),
    )


def _seeds_per_run(experiment: Experiment, seeds: int) -> int:
    """Returns the size of a population. It decides the rounding, so it must ignore the cores."""
    on_host = isinstance(experiment.env, HostEnv)
    if xla.platform() == "cpu":
        return 1 if on_host else max(1, _CPU_STEPS_PER_RUN // experiment.run.steps)
    return 1 if on_host and spaces.images(experiment.env.spec.observation) else seeds


def _member_bytes(experiment: Experiment) -> float:
    """Estimates what a member's envs, state and rollout take of the host's memory."""
    algorithm, env = experiment.algorithm, experiment.env
    num_envs = algorithm.context.num_envs
    total = 0.0
    if isinstance(env, HostEnv):
        total += (num_envs + (experiment.run.evaluation.eval_envs or 0)) * env.memory_per_env(0)
    if xla.platform() == "cpu":
        state = jax.eval_shape(lambda: combinations.as_learner(algorithm).init(jax.random.key(0)))
        rollout = rollout_bytes(env.spec, num_envs, algorithm.rollout_length)
        total += _COPIES * (size_in_bytes(state) + rollout)
    return total
