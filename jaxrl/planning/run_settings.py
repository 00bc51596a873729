"""The settings of a run as a whole, and how seeds and sweeps are written."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.config.fields import Condition, setting
from jaxrl.config.parsers import count
from jaxrl.config.tables import by_path
from jaxrl.config.user_code import ObjectRef, parse_objects
from jaxrl.envs import params
from jaxrl.envs.env_settings import HOST
from jaxrl.errors import UsageError
from jaxrl.loggers.trackers.logger import TRACKERS
from jaxrl.loggers.user_loggers import is_logger

# A run that is larger than these limits is refused before it costs time or memory.
MAX_MEMBERS = 2**17
MAX_CHOICES = 2**14  # Combinations of the values in a sweep.
MAX_PROGRAMS = 2**10
MAX_HOST_ENVS = 2**16  # In one process.
MAX_WORKERS = 2**12  # In one process.

MAX_EVAL_ENVS = 32
EPISODE_CAP = 100_000
_SEEDS = 2**32
_MAX_DEVICES = 1024
_EVALUATES = Condition(
    "eval_every or stop_return", lambda s: (s["eval_every"], s["stop_return"]) != (None, None)
)
_run_setting = functools.partial(setting, sweepable=False)  # All members share a run's settings.


def _budget(raw: Any) -> int | float:
    endless = str(raw).strip().lower() in ("inf", "+inf", ".inf", "infinity")
    return math.inf if endless else count(raw)


def _seeds(raw: Any) -> Sequence[int]:
    """Reads "0:32", "1,5,10:20", a range or a list."""
    form = "a range such as 0:8, which leaves out its end, or a list such as 1,5,9"
    if isinstance(raw, range) and raw.step == 1:
        raw = f"{raw.start}:{raw.stop}"
    listed = isinstance(raw, list | tuple | range) or np.ndim(raw) == 1
    parts = list(raw[: MAX_MEMBERS + 1]) if listed else [raw]
    words = [word for part in parts for word in str(part).replace(",", " ").split()]
    try:
        bounds = [[count(end) for end in word.split(":", 1)] for word in words]
    except ValueError:
        raise ValueError(form) from None
    if [len(ends) for ends in bounds] == [1] and (not listed or isinstance(parts[0], str)):
        raise UsageError(
            f"seeds = {words[0]} could be a count or a seed. Write seeds = 0:{words[0]} or "
            f"seed = {words[0]}."
        )
    ranges = [range(*ends) if len(ends) == 2 else range(ends[0], ends[0] + 1) for ends in bounds]
    if not ranges or not all(ranges):
        raise ValueError(form)
    if any(part.start < 0 or part.stop > _SEEDS for part in ranges):
        raise ValueError(f"seeds from 0 to {_SEEDS - 1}")
    if sum(map(len, ranges)) > MAX_MEMBERS:
        raise ValueError(f"at most {MAX_MEMBERS:,} seeds")
    seeds = tuple(seed for part in ranges for seed in part)
    seed, times = Counter(seeds).most_common(1)[0]
    if times > 1:
        raise ValueError(f"a list without repeats, but it holds {seed} more than once")
    return ranges[0] if len(ranges) == 1 else seeds


def named_entries(raw: Any) -> Iterator[tuple[str, Any]]:
    """Yields the settings' names and the entries of a mapping, or of a flag's `name=text` words."""
    pairs: list[tuple[Any, Any]]
    if isinstance(raw, Mapping):
        pairs = list(by_path(raw).items())
    else:
        words = raw if isinstance(raw, list | tuple) else [raw]
        pairs = [str(word).partition("=")[::2] for word in words]
    for written, entry in pairs:
        head, dot, option = str(written).strip().partition(".")
        yield head.lstrip("-").replace("-", "_") + dot + option, entry


def listed_values(raw: Any) -> list[Any]:
    """Returns the values of a list or of text with commas, unchecked, or none for anything else."""
    if isinstance(raw, str):  # Commas inside brackets belong to one value.
        raw = [x.strip() for x in re.findall(r"(?:\[[^]]*\]|[^,])+", raw) if x.strip()]
    elif hasattr(raw, "tolist"):
        raw = raw.tolist()
    if not isinstance(raw, list | tuple | range):
        return []
    if len(raw[: MAX_CHOICES + 1]) > MAX_CHOICES:
        raise ValueError(f"at most {MAX_CHOICES:,} values for a setting")
    return list(raw)


def _sweep(raw: Any) -> dict[str, list[Any]]:
    """Reads a mapping, or the `name=a,b` words of a flag. The values are not checked yet."""
    sweep: dict[str, list[Any]] = {}
    for name, entry in named_entries(raw):
        values = listed_values(entry)
        if not name or not values:
            raise ValueError("name=value,value pairs, such as lr=1e-3,3e-3")
        if name in sweep:
            raise UsageError(f"sweep names {name} twice. Give all its values at once: {name}=a,b.")
        sweep[name] = values
    return sweep


def _devices(raw: Any) -> int | str:
    if str(raw).strip().lower() == "all":
        return "all"
    try:
        number = count(raw)
        if 1 <= number <= _MAX_DEVICES:
            return number
    except ValueError:
        pass
    raise ValueError(f"a number of devices from 1 to {_MAX_DEVICES}, or all")


def _callbacks(raw: Any) -> tuple[ObjectRef, ...]:
    return parse_objects(raw, callable, "functions")


def _loggers(raw: Any) -> tuple[ObjectRef, ...]:
    kind = f"{', '.join(TRACKERS)}, or subclasses of jaxrl.Logger or their instances"
    return parse_objects(raw, is_logger, kind, TRACKERS)


def _address(raw: Any) -> str:
    found = re.fullmatch(r"\S+:(\d{1,5})", str(raw).strip())
    if not found or not 0 < int(found[1]) < 2**16:
        raise ValueError("a host and a port, such as node0:7777")
    return found[0]


@dataclass(frozen=True)
class PeriodicEvalSettings:
    """When and how a run evaluates its policies."""

    title = "Evaluation during training"
    eval_every: int | None = _run_setting(
        None,
        "env steps between evaluations. Default: none, or with stop_return a twentieth of the "
        "budget",
        ge=1,
    )
    stop_return: float | None = _run_setting(
        None,
        "stop a member once the mean return of one of its evaluations reaches this",
        stored_if_set=True,
    )
    eval_at_start: bool = _run_setting(
        False,
        "also evaluate the untrained policy, at step 0. It counts neither as the best nor for "
        "stop_return",
        condition=_EVALUATES,
        stored_if_set=True,
    )
    eval_episodes: int | None = _run_setting(
        None,
        "whole episodes in each evaluation. Default: 10, or eval_envs if that is more",
        ge=1,
        le=2**20,
        condition=_EVALUATES,
    )
    eval_envs: int | None = _run_setting(
        None,
        "envs that share an evaluation's episodes. Default: one for each episode, up to "
        f"{MAX_EVAL_ENVS}. If your own env trains with num_envs = 1, evaluation takes turns on it",
        ge=1,
        le=2**16,
        condition=_EVALUATES,
    )
    eval_seed: int | None = _run_setting(
        None,
        "run the episodes of `jaxrl eval --seed N` in every evaluation. Default: new episodes each "
        "time, from the run's seed",
        ge=0,
        le=_SEEDS - 1,
        condition=_EVALUATES,
    )
    eval_env_kwargs: dict[str, Any] = _run_setting(
        {},
        "options for the evaluation's envs, which override env_kwargs",
        condition=_EVALUATES,
        env_specific=True,
    )
    eval_env_params: dict[str, Any] = _run_setting(
        {},
        "values for the parameters of the evaluation's envs, which override env_params",
        parser=params.parse_values,
        condition=_EVALUATES,
        env_specific=True,
        stored_if_set=True,
    )
    eval_reset_options: dict[str, Any] = _run_setting(
        {},
        "options for the resets of the evaluation's envs, which override reset_options",
        condition=_EVALUATES,
        env_specific=True,
        stored_if_set=True,
    )
    eval_stochastic: bool = _run_setting(
        False,
        "sample actions in evaluations, in place of taking the most likely. The presets do so on "
        "Navix",
        condition=_EVALUATES,
    )
    eval_max_steps: int = _run_setting(
        EPISODE_CAP,
        "cut an evaluation's episode short after this many steps, with a warning",
        ge=1,
        le=2**24,
        condition=_EVALUATES,
    )


@dataclass(frozen=True)
class RunSettings:
    """The budget, the members, the devices, and how often to log and save."""

    title = "Run"
    evaluation: PeriodicEvalSettings
    steps: int = _run_setting(
        1_000_000,
        "env steps that each member takes, rounded up to whole iterations; or inf, to go on until "
        "stop_return or a callback ends the run",
        ge=1,
        parser=_budget,
    )
    seed: int = _run_setting(
        0,
        "the seed from which every random number of the run is derived",
        ge=0,
        le=_SEEDS - 1,
        replaces="seeds",
        condition=Condition("no seeds", lambda s: s["seeds"] is None),
    )
    seeds: tuple[int, ...] | None = _run_setting(
        None,
        "train a member for each seed: 0:32 (which ends at 31) or 1,5,9",
        replaces="seed",
        parser=_seeds,
        metavar="FROM:TO",
        stored_if_set=True,
    )
    sweep: dict[str, Any] = _run_setting(
        {},
        "train members for each value of a setting: lr=1e-3,3e-3 or hidden=64x64,256. Several "
        "settings make a grid",
        parser=_sweep,
        metavar="NAME=A,B",
        stored_if_set=True,
    )
    devices: int = _run_setting(
        1,
        "how many devices each process spreads its members or envs over; or all",
        parser=_devices,
        metavar="N|all",
    )
    log_every: int | None = _run_setting(
        None,
        "env steps between rows of metrics. Default: a hundredth of the budget, and fewer early on",
        ge=1,
    )
    checkpoint_every: int | None = _run_setting(
        None, "env steps between checkpoints. Default: a checkpoint every five minutes", ge=1
    )
    keep_checkpoints: int = _run_setting(3, "how many of the latest checkpoints are kept", ge=1)
    exact_resume: bool = _run_setting(
        False,
        "log every action, so that a resume can replay them to restore the envs and give the same "
        "result as an uninterrupted run",
        condition=Condition(f"{HOST.description} (device envs always resume exactly)", HOST.test),
    )
    init_from: str | None = _run_setting(
        None,
        "start from the policy of this run or .safetensors file",
        metavar="PATH",
        is_path=True,
        only_at_start=True,
        stored_if_set=True,
    )
    init_member: int | None = _run_setting(
        None,
        "which member of init_from to start from. Default: the best",
        ge=0,
        condition=Condition("init_from", lambda s: s["init_from"] is not None),
    )
    callbacks: tuple[Any, ...] = _run_setting(
        (),
        "functions to call with the step, the metrics and the policy at each row of metrics",
        parser=_callbacks,
        metavar="FILE.py:NAME",
        stored_if_set=True,
    )
    loggers: tuple[Any, ...] = _run_setting(
        (),
        "what receives the run's metrics beside its folder: wandb, mlflow, or subclasses of "
        "jaxrl.Logger as FILE.py:NAME",
        parser=_loggers,
        metavar="NAME",
        stored_if_set=True,
    )
    deterministic: bool = _run_setting(True, "on a GPU, use only operations that repeat exactly")


@dataclass(frozen=True)
class LaunchSettings:
    """The settings of one start or resume of a run, which are not stored with the run."""

    title = "Launch (not stored in the config)"
    debug: bool = setting(
        False,
        "run each update without jit, so that print and breakpoint work in a loss, and stop at the "
        "line that makes a NaN",
    )
    profile: bool = setting(False, "write a JAX trace of three iterations to the folder profile/")
    coordinator: str | None = setting(
        None,
        "the address on which process 0 listens, to span hosts without mpirun or srun",
        parser=_address,
        metavar="HOST:PORT",
    )
    processes: int | None = setting(
        None, "how many processes share the run; 1 makes this process train alone", ge=1
    )
    process_id: int | None = setting(
        None, "the number of this process among those of the run, from 0", ge=0
    )


@dataclass(frozen=True)
class OutputSettings:
    """Where a new run writes, and how much it prints."""

    title = "Output (not stored in the config)"
    out: str | None = setting(
        None,
        "the run's folder, new or empty. Default: runs/ALGO-ENV-N",
        metavar="DIR",
        is_path=True,
    )
    quiet: bool = setting(False, "show only warnings and errors")
