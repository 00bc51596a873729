"""Turns the settings that vary an env's parameters into a checked `EnvParamPlan`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.config import parsers, schedules
from jaxrl.config.fields import setting
from jaxrl.config.tables import Values, by_path
from jaxrl.core import contract
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.context import at_iteration
from jaxrl.core.curriculum import Curriculum, EnvParamPlan
from jaxrl.core.env import DeviceEnv, EnvParams, HostEnv
from jaxrl.envs import params
from jaxrl.errors import UsageError
from jaxrl.planning.experiment import is_traced

_MAX_SPARE_ENTRIES = 16  # A parameter takes memory for every step and env, even before it is set.
_ENDS = ("low", "high")
_read_table = parsers.BY_TYPE[dict[str, Any]]


def parse_ranges(table: Any) -> dict[str, list[Any]]:
    """Reads `name=low:high` words, or a mapping to such text or to pairs."""
    form = "name=LOW:HIGH pairs, such as g=8:12, or in Python a dict such as {'g': (8, 12)}"
    try:
        ranges = {}
        for name, entry in _read_table(table).items():
            ends = map(parsers.literal, entry.split(":")) if isinstance(entry, str) else entry
            low, high = ends
            ranges[name] = list(params.parse_values({"low": low, "high": high}).values())
    except (TypeError, ValueError):
        raise ValueError(form) from None
    return ranges


def _parse_schedules(table: Any) -> dict[str, str]:
    entries = by_path(_read_table(table))
    texts = {name: "".join(str(x).lower().split()) for name, x in entries.items()}
    if not all(text == "constant" or schedules.segments(text) for text in texts.values()):
        raise ValueError(
            "name=SCHEDULE pairs, such as g=linear:12@50% or g.high=cosine:15. For a function of "
            "your own, write a Curriculum"
        )
    return texts


@dataclass(frozen=True)
class RandomizationSettings:
    """Says how the env's parameters vary from one training episode to the next."""

    title = "Env parameters in training"
    randomize: dict[str, Any] = setting(
        {},
        "draw an env parameter uniformly at each reset, from LOW up to but not including HIGH",
        parser=parse_ranges,
        metavar="NAME=LOW:HIGH",
        env_specific=True,
        sweepable=False,
        stored_if_set=True,
    )
    env_param_schedules: dict[str, Any] = setting(
        {},
        "how an env parameter changes, written as for lr_schedule. NAME.low and NAME.high are the "
        "ends of a randomised one",
        parser=_parse_schedules,
        metavar="NAME=SCHEDULE",
        env_specific=True,
        sweepable=False,
        stored_if_set=True,
    )


def planned(algorithm: Algorithm, env: DeviceEnv | HostEnv, values: Values) -> Algorithm:
    """Returns the algorithm with the plan of the settings in `values`, if they call for one."""
    known = params.defaults(env, values["env_params"])
    fixed = params.fixed(env, values["env_params"])
    params.check_names(env, known, values["randomize"], "randomize")
    ranges = {
        name: checked_range(ends, known[name], f"randomize: {name}")
        for name, ends in values["randomize"].items()
    }
    texts = {key: x for key, x in values["env_param_schedules"].items() if x != "constant"}
    scheduled = [key.removesuffix(".low").removesuffix(".high") for key in texts]
    params.check_names(env, known, scheduled, "env_param_schedules")

    owners = dict.fromkeys(scheduled, "env_param_schedules") | dict.fromkeys(ranges, "randomize")
    from_curriculum = []
    for curriculum in algorithm.context.curriculum:
        owner = type(curriculum).__name__
        for name in _names_set_by(curriculum, env, known):
            if name in owners:
                raise UsageError(f"both {owners[name]} and {owner} set {name}. Leave out one.")
            owners[name] = owner
            from_curriculum.append(name)
    names = sorted({*fixed, *owners})
    if not names:
        return algorithm

    ends = {name: (x, x) for name, x in (known | fixed).items()} | ranges
    by_end = {
        (name, end): text
        for name, (key, text) in zip(scheduled, texts.items(), strict=True)
        for end in _scheduled_ends(name, key, is_randomized=name in ranges)
    }
    plan = EnvParamPlan(
        low={name: ends[name][0] for name in names},
        high={name: ends[name][1] for name in names},
        in_use=tuple(names),
        from_curriculum=tuple(from_curriculum),
        schedules=tuple((*key, text) for key, text in sorted(by_end.items())),
    )
    _check_schedules(plan, is_endless=values["steps"] == math.inf)
    return _with_plan(algorithm, plan)


def adjustable(algorithm: Algorithm, env: DeviceEnv | HostEnv) -> Algorithm:
    """Adds every other small parameter that can vary to the plan, for `adjust` to set."""
    plan = algorithm.context.env_params or EnvParamPlan(low={}, high={})
    others = {
        name: x
        for name, x in params.defaults(env).items()
        if name not in plan.low and x.size <= _MAX_SPARE_ENTRIES
    }
    unusable = env.unusable_params(others)
    spare = {name: x for name, x in others.items() if name not in unusable}
    if not spare:
        return algorithm
    plan = dataclasses.replace(plan, low=plan.low | spare, high=plan.high | spare)
    return _with_plan(algorithm, plan)


def for_evaluation(algorithm: Algorithm, env: DeviceEnv | HostEnv, values: Values) -> EnvParams:
    """Returns the parameters that every episode of an evaluation in `env` gets."""
    stated = values["env_params"] | values["eval_env_params"]
    known = params.defaults(env, stated)
    plan = algorithm.context.env_params
    if plan and isinstance(env, HostEnv):  # It may be the env that training has just changed.
        stated = {name: known[name] for name in plan.in_use if name in known} | stated
    return params.checked(env, known, stated, "eval_env_params")


def checked_range(ends: Any, default: Any, what: str) -> tuple[Any, Any]:
    """Returns both ends of a parameter's range in the form of its default."""
    if default.dtype == bool:
        raise UsageError(f"{what} is true or false, so it has no range. Draw it in a Curriculum.")
    low, high = (params.converted(end, default, what) for end in ends)
    is_known = isinstance(low, np.ndarray) and isinstance(high, np.ndarray)
    if is_known and not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise UsageError(
            f"{what} = {ends[0]}:{ends[1]}: both ends must be finite, and LOW not above HIGH."
        )
    return low, high


def notices(algorithm: Algorithm, env: DeviceEnv | HostEnv, values: Values) -> list[str]:
    """Returns a line with the value in evaluations of each parameter that training varies."""
    plan = algorithm.context.env_params
    if plan is None:
        return []
    varied = {*values["randomize"], *plan.from_curriculum, *(name for name, _, _ in plan.schedules)}
    stated = values["env_params"] | values["eval_env_params"]
    defaults = {name: params.to_python(x) for name, x in params.defaults(env).items()}
    listed = ", ".join(f"{name} = {(defaults | stated)[name]!s:.60}" for name in sorted(varied))
    return (
        [f"training varies the env's parameters, and evaluation keeps {listed}"] if varied else []
    )


def untraced(values: Values) -> Values:
    """Returns the tables of parameters without the entries that a caller traces, to store them."""
    return {
        table: {
            name: x
            for name, x in values[table].items()
            if not any(map(is_traced, jax.tree.leaves(x)))
        }
        for table in ("env_params", "randomize")
    }


def _with_plan(algorithm: Algorithm, plan: EnvParamPlan) -> Algorithm:
    context = dataclasses.replace(algorithm.context, env_params=plan)
    return dataclasses.replace(algorithm, context=context)


def _names_set_by(curriculum: Curriculum, env: DeviceEnv | HostEnv, known: EnvParams) -> list[str]:
    """Traces one sample of a curriculum, checks it, and returns the parameters that it names."""
    where = f"{type(curriculum).__name__}.sample"

    def sample(key: jax.Array) -> Any:
        state = contract.arrays(curriculum, "init", curriculum.init(key))
        zero = jnp.zeros((), jnp.int32)
        values = at_iteration(curriculum, zero, 1).sample(state, key, zero)
        if not isinstance(values, Mapping) or not values:
            raise UsageError(f"{where} must return a dict of the env's parameters by name.")
        return dict(values)

    with contract.explaining_tracers():
        names = list(jax.eval_shape(sample, jax.random.key(0)))
    params.check_names(env, known, names, where)
    return names


def _scheduled_ends(name: str, key: str, is_randomized: bool) -> tuple[str, ...]:
    """Returns the ends of the range of the parameter `name` that the schedule under `key` moves."""
    if is_randomized and key == name:
        raise UsageError(
            f"env_param_schedules: {name} is randomised, so name an end of its range: {name}.low "
            f"or {name}.high."
        )
    if not is_randomized and key != name:
        raise UsageError(f"env_param_schedules: {key} needs a range for {name} in randomize.")
    return (key.rpartition(".")[2],) if is_randomized else _ENDS


def _check_schedules(plan: EnvParamPlan, is_endless: bool) -> None:
    """Refuses a schedule that cannot be followed, or that turns a range upside down."""
    final = {"low": dict(plan.low), "high": dict(plan.high)}
    for name, end, text in plan.schedules:
        where = f"env_param_schedules: {name} = {text!r}"
        first = value = final[end][name]
        if value.dtype == bool:
            raise UsageError(f"{where}: {name} is true or false, so it takes no schedule.")
        if is_endless and schedules.follows_budget(text):
            raise UsageError(
                f"{where} follows the budget, but steps = inf. End its segments at a step, as in "
                "linear:12@2M."
            )
        for segment in schedules.segments(text):
            starts_too_low = isinstance(value, np.ndarray | float) and np.any(value <= 0)
            if segment.shape == "exponential" and (starts_too_low or segment.end <= 0):
                raise UsageError(f"{where}: an exponential segment must start and end above 0.")
            value = segment.last(first)
        final[end][name] = value
    for name, _, _ in plan.schedules:
        low, high = final["low"][name], final["high"][name]
        if not isinstance(low > high, jax.Array) and np.any(low > high):
            raise UsageError(
                f"env_param_schedules: {name}.low would end at {low}, above {name}.high at {high}."
            )
