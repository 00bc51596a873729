"""Ranks a population's settings by the interquartile mean of their seeds' returns.

The interquartile mean and the percentile bootstrap follow Agarwal et al. 2021, arXiv:2108.13264.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl.training.population import label

_RESAMPLES = 2000
_MAX_AT_ONCE = 2**20  # resampled scores
_MAX_LINES = 20


def interquartile_mean(scores: np.ndarray) -> Any:
    """The mean over the last axis without the lowest and the highest quarter, rounded down."""
    size = scores.shape[-1]
    return np.sort(scores)[..., size // 4 : size - size // 4].mean(-1)


def interval(scores: np.ndarray) -> list[float]:
    """A 95% interval of the interquartile mean. The same scores always give the same one."""
    generator = np.random.default_rng(0)
    parts = -(-_RESAMPLES * len(scores) // _MAX_AT_ONCE)
    shape = (-(-_RESAMPLES // parts), len(scores))
    means = [interquartile_mean(generator.choice(scores, shape)) for _ in range(parts)]
    return np.percentile(means, [2.5, 97.5]).tolist()


def rank(
    members: Sequence[Mapping[str, Any]], seeds: int, goal: float | None = None
) -> list[dict[str, Any]]:
    """An entry for each choice of settings, best first, from the members of a summary.

    A member that diverged counts with the lowest return of the whole population, so that settings
    gain nothing by failing. One that has not finished a game yet is left out.

    Members that stop at a `goal` have had unequal budgets. Then their best evaluation counts, up to
    the goal, and of equals the one with fewer `steps` wins.
    """
    own_scores = [_score(member, goal) for member in members]
    lowest = min((x for x in own_scores if x is not None), default=None)
    returns = [lowest if "diverged" in m else x for m, x in zip(members, own_scores, strict=True)]
    steps = [0 if goal is None else member["steps"] for member in members]
    entries = []
    for first in range(0, len(members), seeds):
        own = range(first, first + seeds)
        sound = [number for number in own if "diverged" not in members[number]]
        scored = {number: x for number in own if (x := returns[number]) is not None}
        scores = np.array(list(scored.values()), float)
        entries.append(
            {
                "settings": members[first]["settings"],
                "iqm": float(interquartile_mean(scores)) if scored else None,
                "interval": interval(scores) if len(scored) > 1 else None,
                "seeds": len(scored),
                "diverged": seeds - len(sound),
                "best_member": max(
                    sound or own, key=lambda n: (scored.get(n, -math.inf), -steps[n])
                ),
            }
            | ({} if goal is None else {"mean_steps": sum(steps[n] for n in own) / seeds})
        )

    def place(entry: dict[str, Any]) -> tuple[bool, float, int, float]:
        worse = math.inf if entry["iqm"] is None else -entry["iqm"]
        return entry["diverged"] == seeds, worse, entry["diverged"], entry.get("mean_steps", 0)

    return sorted(entries, key=place)


def _score(member: Mapping[str, Any], goal: float | None) -> float | None:
    if goal is None:
        return member["mean_return"]
    return min(member["best"]["mean"], goal) if "best" in member else None


def table(ranking: Sequence[Mapping[str, Any]]) -> str:
    rows = [["rank", "IQM", "95% interval", "seeds", "best member", "settings"]]
    for place, entry in enumerate(ranking[:_MAX_LINES], 1):
        diverged = f" ({entry['diverged']} diverged)" if entry["diverged"] else ""
        steps = f" ({entry['mean_steps']:,.0f} steps)" if "mean_steps" in entry else ""
        rows.append(
            [
                str(place),
                "-" if entry["iqm"] is None else f"{entry['iqm']:.7g}",
                "{:.7g} to {:.7g}".format(*entry["interval"]) if entry["interval"] else "-",
                str(entry["seeds"]),
                str(entry["best_member"]),
                (label(entry["settings"]) or "-") + steps + diverged,
            ]
        )
    widths = [max(len(row[column]) for row in rows) for column in range(5)]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows]
    if len(ranking) > _MAX_LINES:
        lines.append(f"and {len(ranking) - _MAX_LINES:,} more in summary.json")
    return "\n".join(lines)
