"""How a run's budget and its schedules bear on each other. `used` holds a plan's settings."""

import math
from collections.abc import Mapping

import jax.numpy as jnp

from jaxrl.config import schedules
from jaxrl.config.fields import Setting
from jaxrl.config.schedules import SUFFIX
from jaxrl.config.tables import Values
from jaxrl.errors import ErrorCollector


def followers(values: Values) -> list[str]:
    """The names of the schedules that depend on where the budget ends."""
    return [n for n, x in values.items() if n.endswith(SUFFIX) and schedules.follows_budget(x)]


def mistakes(known: Mapping[str, Setting], used: Values) -> list[str]:
    found = ErrorCollector()
    for name, start in used.items():
        if text := used.get(name + SUFFIX):
            with found.noted():
                schedules.check(known[name], start, text)
    if used["steps"] == math.inf:
        found.lines += [
            f"{name} = {used[name]!r} follows the budget, but steps = inf. "
            + (
                "Make it constant, or end its legs at a step, as in linear:1e-5@2M."
                if known[name].default == "constant"
                else f"End its legs at a step, as in {known[name].default.partition('@')[0]}@100k."
            )
            for name in followers(used)
        ]
        called = any(not x.is_unresolved for x in used.get("callbacks", ()))
        if "stop_return" not in used and not called:
            found.lines.append("steps = inf needs stop_return or a callback to end the run.")
    return found.lines


def warnings(known: Mapping[str, Setting], used: Values, steps: int) -> list[str]:
    """What lies beyond the budget is no mistake, since a resume may reach it."""
    caveats = [
        x.caveat(used | {"steps": steps}) for n, x in known.items() if x.caveat and n in used
    ]
    return [text for text in caveats if text] + [
        f"{name} = {text!r} has a leg that the budget of {steps:,} steps cuts short."
        for name, text in used.items()
        if name.endswith(SUFFIX) and schedules.outlasts(text, steps)
    ]


def moves(used: Values, before: float, iteration: int, batch: int) -> list[str]:
    """How each setting jumps in `iteration`, now that the budget is no longer `before`."""

    def at(name: str, steps: float) -> float:
        iterations = steps if steps == math.inf else float(-(-steps // batch))
        now = jnp.asarray(iteration)
        return float(schedules.value(used[name], used[name + SUFFIX], now, iterations, batch))

    names = [name.removesuffix(SUFFIX) for name in followers(used)]
    shown = {n: (f"{at(n, before):.3g}", f"{at(n, used['steps']):.3g}") for n in names}
    return [f"{name} from {old} to {new}" for name, (old, new) in shown.items() if old != new]
