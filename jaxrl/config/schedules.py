"""How a numeric setting changes as training goes on.

A setting `x` has its schedule in `x_schedule`, as text: "constant", or legs joined by "/". A leg is
`SHAPE[:END][@WHEN]`. It starts where the one before it ended, and by default ends at 0 with the
budget. The driver applies the schedules, so an agent sees plain numbers.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxrl.config.fields import Condition, Setting, is_pytree, setting
from jaxrl.config.parsers import count, number
from jaxrl.errors import UsageError

T = TypeVar("T")
Scalar = float | Array

SUFFIX = "_schedule"
FORMS = "constant, linear, cosine, or legs such as linear:3e-4@5%/cosine:1e-5"
ADAPTIVE_RANGE = (0.01, 10.0)
_SEGMENT = re.compile(r"(linear|cosine|exponential|step)(?::([^@]+))?(?:@(.+))?")
_MAX_LEGS = 64


class Segment(NamedTuple):
    shape: str
    end: float
    share: float | None  # of the budget, at which it ends
    step: int | None  # or else the step at which it does


def of(name: str, needs: Condition | None = None, default: str = "constant") -> Any:
    """Declares the schedule of the setting `name`, which itself has these `needs`."""

    def moves(s: Mapping[str, Any]) -> bool:
        ends = [s[name], *(segment.end for segment in segments(s[name + SUFFIX]))]
        return s[name] is not None and any(ends) and (needs is None or needs.test(s))

    description = f"{name} above 0" + (f" and {needs.description}" if needs else "")
    rules = {"parser": read, "metavar": "SCHEDULE", "needs": Condition(description, moves)}
    return setting(default, f"how {name} changes, written as for lr_schedule", **rules)


def read(given: Any, others: tuple[str, ...] = ()) -> str:
    """The text of a schedule, checked. `others` are names that the caller gives a meaning."""
    text = "".join(str(given).lower().split())
    if text not in ("constant", *others) and not segments(text):
        raise ValueError(f"one of {', '.join([*others, FORMS])}")
    return text


@functools.lru_cache(maxsize=1024)
def segments(text: str) -> tuple[Segment, ...]:
    """A name such as "constant" has no legs."""
    found = [_SEGMENT.fullmatch(part) for part in text.split("/")]
    parts = [match.groups() for match in found if match]
    if len(parts) < len(found):
        return ()
    if len(parts) > _MAX_LEGS:
        raise ValueError(f"at most {_MAX_LEGS} legs")
    made = tuple(_segment(*part) for part in parts)
    timed = [segment for segment, (*_, when) in zip(made, parts, strict=True) if when]
    times = [0, *(segment.share or segment.step or 0 for segment in timed)]
    if (
        not all(when for *_, when in parts[:-1])
        or len({segment.step is None for segment in timed}) > 1
        or any(a >= b for a, b in itertools.pairwise(times))
        or any(segment.share and segment.share > 1 for segment in made)
    ):
        raise ValueError("legs that end in rising order, all in steps or all at up to 100%")
    if any(segment.share == 1 for segment in made[:-1]) or (made[-1].shape, made[-1].share) == (
        "step",
        1,
    ):
        raise ValueError("without a step or a leg that starts at 100%, where the run is over")
    return made


def _segment(shape: str, end: str | None, when: str | None) -> Segment:
    if shape == "step" and not when:
        raise ValueError("given the time of each step, such as step:1e-4@50%")
    try:
        last = number(end or 0)
        if when and not when.endswith("%"):
            return Segment(shape, last, None, count(when))
        return Segment(shape, last, number(when[:-1]) / 100 if when else 1.0, None)
    except ValueError:
        raise ValueError("legs of the form SHAPE:END@WHEN, such as linear:1e-5@2M") from None


def follows_budget(text: str) -> bool:
    return any(segment.share for segment in segments(text))


def outlasts(text: str, steps: int) -> bool:
    """Whether a run of so many steps ends before the schedule's last leg does."""
    own = segments(text)
    # Only a last leg that moves all along may end with the run.
    return any(
        segment.step and segment.step + (segment.shape == "step" or segment is not own[-1]) > steps
        for segment in own
    )


def check(declared: Setting, start: Any, text: str) -> None:
    """Refuses a schedule that takes its setting out of range."""
    for segment in segments(text):
        where = f"{declared.name}{SUFFIX} = {text!r}"
        if segment.shape == "exponential" and (
            segment.end <= 0 or (isinstance(start, float) and not start)
        ):
            raise UsageError(f"{where}: an exponential leg must start and end above 0.")
        start = segment.end
        if segment.end or segment.share != 1:  # the last iteration stops short of the budget's end
            try:
                declared.parse(segment.end)
            except UsageError as error:
                raise UsageError(f"{where} leads to {error}") from None


def value(start: Scalar, text: str, iteration: Array, iterations: Scalar, batch: int) -> Scalar:
    """The setting in one of `iterations` iterations, each of `batch` steps."""
    now, result = iteration.astype(jnp.float32), start
    begin: Scalar = 0.0
    for shape, end, share, step in segments(text):
        until = share * iterations if share else (step or 0) / batch
        done = jnp.where(now < until, (now - begin) / (until - begin), 1.0)
        if shape == "exponential":
            reached = start * (end / start) ** done
        else:
            reached = end + (start - end) * _share_left(shape, done)
        result = jnp.where(now >= begin, reached, result)
        start, begin = end, until
    return result


def _share_left(shape: str, done: Array) -> Array:
    if shape == "cosine":
        return 0.5 * (1 + jnp.cos(jnp.pi * done))
    return 1 - (jnp.floor(done) if shape == "step" else done)


def applied(settings: T, iteration: Array, iterations: Scalar, batch: int) -> T:
    """A dataclass of settings, and those nested in it, with the values of this iteration."""
    changed: dict[str, Any] = {}
    for name, x in vars(settings).items():
        if is_pytree(x):
            changed[name] = applied(x, iteration, iterations, batch)
        elif x is not None and (text := getattr(settings, name + SUFFIX, None)):
            changed[name] = value(x, text, iteration, iterations, batch)
    return dataclasses.replace(settings, **changed)  # type: ignore[type-var]


def adapt_to_kl(scale: Array, kl: Array, target: Scalar) -> Array:
    """Divides `scale` by 1.5 above twice the target KL, and multiplies it below half of it."""
    change = jnp.where(kl > 2 * target, 1 / 1.5, jnp.where(kl < target / 2, 1.5, 1.0))
    return jnp.clip(scale * change, *ADAPTIVE_RANGE)
