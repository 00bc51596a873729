"""How a numeric setting changes as training goes on.

A setting `x` has its schedule in `x_schedule`. As text, a schedule is "constant", or segments
joined by "/". A segment is `SHAPE[:END][@WHEN]`. It starts where the one before it ended, and by
default it ends at 0 when the budget does. An END such as `0.2x` is a multiple of the setting. A
schedule may also be a function from the env steps taken so far to the value, as optax's are.

The trainer applies the schedules before each update, so an algorithm sees plain numbers.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxrl.config import user_code
from jaxrl.config.fields import Condition, Setting, is_pytree, setting
from jaxrl.config.parsers import count, number
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError

T = TypeVar("T")
Scalar = float | Array
Schedule = str | ObjectRef

SUFFIX = "_schedule"
FORMS = (
    "constant, linear, cosine, segments such as linear:3e-4@5%/cosine:1e-5, or FILE.py:NAME for "
    "a function of the env steps"
)
_SEGMENT = re.compile(r"(linear|cosine|exponential|step)(?::([^@]+))?(?:@(.+))?")
_MAX_SEGMENTS = 64


class Segment(NamedTuple):
    """One part of a schedule. It ends at a `share` of the budget, or else at a `step`."""

    shape: str
    end: float
    share: float | None
    step: int | None
    is_relative: bool

    def last(self, first: Any) -> Any:
        """Returns the value at which it ends, for a setting whose first value is `first`."""
        return self.end * first if self.is_relative else self.end


def declare(name: str, declaration: Mapping[str, Any]) -> Any:
    """Declares the schedule of the setting `name`, given the arguments of its `setting`."""
    condition = declaration["condition"]
    default = declaration["schedule"]

    def can_change(s: Mapping[str, Any]) -> bool:
        schedule = s[name + SUFFIX]
        if s[name] is None or (condition and not condition.test(s)):
            return False
        ends = [s[name], *(segment.last(s[name]) for segment in segments(schedule))]
        return isinstance(schedule, ObjectRef) or any(ends)

    description = f"{name} above 0" + (f" and {condition.description}" if condition else "")
    return setting(
        default if isinstance(default, str) else "constant",
        f"how {name} changes, written as for lr_schedule",
        parser=read,
        metavar="SCHEDULE",
        # Even at 0, a setting that changes by default needs its schedule, to be held constant.
        condition=condition if isinstance(default, str) else Condition(description, can_change),
    )


def read(raw: Any, others: tuple[str, ...] = ()) -> Schedule:
    """Reads and checks a schedule. `others` are further names, which the caller gives a meaning."""
    text = "".join(str(raw).lower().split())
    if isinstance(raw, str) and (text in ("constant", *others) or segments(text)):
        return text
    return user_code.read_callable(raw, f"one of {', '.join([*others, FORMS])}")


@functools.lru_cache(maxsize=1024)
def segments(schedule: Schedule) -> tuple[Segment, ...]:
    """Returns the segments of a schedule. A function has none, and nor has "constant"."""
    if isinstance(schedule, ObjectRef):
        return ()
    matches = [_SEGMENT.fullmatch(part) for part in schedule.split("/")]
    parts = [match.groups() for match in matches if match]
    if len(parts) < len(matches):
        return ()
    if len(parts) > _MAX_SEGMENTS:
        raise ValueError(f"at most {_MAX_SEGMENTS} segments")
    made = tuple(_segment(*part) for part in parts)
    has_time = [when is not None for _, _, when in parts]
    timed = list(itertools.compress(made, has_time))
    times = [0, *(segment.share or segment.step or 0 for segment in timed)]
    if (
        not all(has_time[:-1])
        or len({segment.step is None for segment in timed}) > 1
        or any(a >= b for a, b in itertools.pairwise(times))
        or any(segment.share and segment.share > 1 for segment in made)
    ):
        raise ValueError("segments that end in rising order, all in steps or all at up to 100%")
    jumps_at_the_end = made[-1].shape == "step" and made[-1].share == 1
    if jumps_at_the_end or any(segment.share == 1 for segment in made[:-1]):
        raise ValueError("without a step or a segment that starts at 100%, where the run is over")
    return made


def _segment(shape: str, end: str | None, when: str | None) -> Segment:
    if shape == "step" and not when:
        raise ValueError("given the time of each step, such as step:1e-4@50%")
    try:
        is_relative = bool(end and end.endswith("x"))
        last = number(end.removesuffix("x") if end else 0)
        if when and not when.endswith("%"):
            return Segment(shape, last, None, count(when), is_relative)
        return Segment(shape, last, number(when[:-1]) / 100 if when else 1.0, None, is_relative)
    except ValueError:
        raise ValueError("segments of the form SHAPE:END@WHEN, such as linear:1e-5@2M") from None


def follows_budget(schedule: Schedule) -> bool:
    """Returns whether a schedule depends on where the budget ends."""
    return any(segment.share for segment in segments(schedule))


def outlasts(schedule: Schedule, steps: int) -> bool:
    """Returns whether a run of so many steps ends before the schedule's last segment does."""
    parts = segments(schedule)
    for segment in parts:
        # Only a last segment that changes the value all along may end together with the run.
        may_end_with_run = segment is parts[-1] and segment.shape != "step"
        if segment.step and segment.step > (steps if may_end_with_run else steps - 1):
            return True
    return False


def check(declared: Setting, start: Any, schedule: Schedule) -> None:
    """Refuses a schedule that takes its setting out of range."""
    where = f"{declared.name}{SUFFIX} = {schedule!r}"
    first = start
    for segment in segments(schedule):
        if segment.is_relative and not isinstance(first, float):
            continue  # A traced value is not known yet.
        starts_at_zero = isinstance(start, float) and not start
        start = end = segment.last(first)
        if segment.shape == "exponential" and (end <= 0 or starts_at_zero):
            raise UsageError(f"{where}: an exponential segment must start and end above 0.")
        if end or segment.share != 1:  # The last iteration stops short of the budget's end.
            try:
                declared.parse(end)
            except UsageError as error:
                raise UsageError(f"{where} leads to {error}") from None


def value(
    start: Scalar, schedule: Schedule, iteration: Array, iterations: Scalar, batch: int
) -> Scalar:
    """Returns a setting's value in one of `iterations` iterations, each of `batch` env steps."""
    now = iteration.astype(jnp.float32)
    if isinstance(schedule, ObjectRef):
        return _call(schedule, now * batch)
    first = result = start
    begin: Scalar = 0.0
    for segment in segments(schedule):
        shape, end = segment.shape, segment.last(first)
        until = segment.share * iterations if segment.share else (segment.step or 0) / batch
        done = jnp.where(now < until, (now - begin) / (until - begin), 1.0)
        if shape == "exponential":
            reached = start * (end / start) ** done
        else:
            reached = end + (start - end) * _share_left(shape, done)
        result = jnp.where(now >= begin, reached, result)
        start = end
        begin = until
    return result


def _call(schedule: ObjectRef, steps: Array) -> Array:
    result = schedule.load()(steps)
    if callable(result) or jnp.shape(result):
        raise UsageError(
            f"the schedule {schedule.short_name} must take the env steps and return one number, "
            f"but it returns {result!r:.100}."
        )
    return jnp.asarray(result, jnp.float32)


def _share_left(shape: str, done: Array) -> Array:
    if shape == "cosine":
        return 0.5 * (1 + jnp.cos(jnp.pi * done))
    return 1 - (jnp.floor(done) if shape == "step" else done)


def applied(settings: T, iteration: Array, iterations: Scalar, batch: int) -> T:
    """Returns a group of settings, and those nested in it, with the values of this iteration."""
    changed: dict[str, Any] = {}
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        x = getattr(settings, field.name)
        schedule = getattr(settings, field.name + SUFFIX, None)
        if is_pytree(x):
            changed[field.name] = applied(x, iteration, iterations, batch)
        elif isinstance(x, tuple) and all(map(is_pytree, x)):
            changed[field.name] = tuple(applied(y, iteration, iterations, batch) for y in x)
        elif x is not None and schedule:
            changed[field.name] = value(x, schedule, iteration, iterations, batch)
    return dataclasses.replace(settings, **changed)  # type: ignore[type-var]
