"""Reads the learning curves of runs, and joins those that differ only in their seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl.config import fields
from jaxrl.errors import ErrorCollector, UsageError, suggest
from jaxrl.loggers.csv import EVALUATIONS, METRICS, read_table
from jaxrl.storage import run_dir
from jaxrl.training import population, ranking, request
from jaxrl.training.resolve import known_settings
from jaxrl.training.run_settings import RunSettings

_MAX_POINTS = 200
# Of the run's own settings, only these make its seeds learn differently from another run's.
_OF_RUN_THAT_COUNT = ("steps", "init_from", "init_member", "eval_env_kwargs", "eval_stochastic")
_IGNORED = {*fields.declared(RunSettings), "env_threads", "env_groups", "env_loop", "log_info"}
_IGNORED |= {"workers", "worker_restarts", "step_timeout"}
_IGNORED -= set(_OF_RUN_THAT_COUNT)


class Series(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    """The interquartile mean over seeds, and its 95% interval."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Curve:
    """One choice of settings."""

    env: str
    swept: str
    runs: list[Path] = field(default_factory=list)
    seeds: dict[int, Series] = field(default_factory=dict)

    def band(self) -> Band:
        """Between two of its rows a seed counts with a straight line, and outside them not."""
        x = np.unique(np.concatenate([series.x for series in self.seeds.values()]))
        if len(self.seeds) > 1 and len(x) > _MAX_POINTS:
            x = x[np.linspace(0, len(x) - 1, _MAX_POINTS).round().astype(int)]
        table = np.stack([np.interp(x, *series, np.nan, np.nan) for series in self.seeds.values()])
        points = []
        for column in table.T:
            scores = column[~np.isnan(column)]
            middle = ranking.interquartile_mean(scores)
            points.append(
                [middle, *(ranking.interval(scores) if len(scores) > 1 else [middle] * 2)]
            )
        return Band(x, *np.array(points).T)


def read(
    runs: Sequence[Path], metric: str, against: str, smooth: int, warn: Callable[[str], None]
) -> list[Curve]:
    """`metric` is a column of `metrics.csv`, or `eval_` and one of `evaluations.csv`."""
    curves: dict[str, list[Curve]] = {}
    for path in {path.resolve(): path for path in runs}.values():
        run_dir.check_is_run(path)
        asked = request.make(None, None, {}, path / run_dir.CONFIG)
        ErrorCollector(asked.mistakes).raise_if_any()
        stored, members = asked.stored, _members(path, metric, against, smooth)
        if not members:
            warn(f"{path} has no {metric} yet.")
        seeds = stored.get("seeds") or [stored.get("seed", 0)]
        usual = {n: s.default for n, s in known_settings(asked.algo).items()}
        shared = {name: x for name, x in stored.items() if name not in _IGNORED}
        for index, point in enumerate(population.grid(stored.get("sweep", {}))):
            numbered = enumerate(seeds, index * len(seeds))
            if not (own := {seed: members[n] for n, seed in numbered if n in members}):
                continue
            # A config from before a setting existed lacks it, and trained with its default.
            chosen = {n: x for n, x in (shared | point).items() if n not in usual or x != usual[n]}
            key = repr([asked.algo, asked.env, sorted(chosen.items())])
            alike = curves.setdefault(key, [])
            # A seed that is there already is a repeat, not more evidence.
            if not (curve := next((c for c in alike if c.seeds.keys().isdisjoint(own)), None)):
                alike.append(curve := Curve(str(asked.env), population.label(point)))
            curve.runs.append(path)
            curve.seeds |= own
    if not curves:
        raise UsageError(f"there is nothing to draw: no run has a value of {metric} yet.")
    return [curve for alike in curves.values() for curve in alike]


def _members(path: Path, metric: str, against: str, smooth: int) -> dict[int, Series]:
    metrics = read_table(path / METRICS)
    evaluations = read_table(path / EVALUATIONS)
    tables = {name: (metrics, name) for name in list(metrics)[2:]}
    tables |= {f"eval_{name}": (evaluations, name) for name in list(evaluations)[2:]}
    if not (evaluations if metric.startswith("eval_") else metrics) or (
        against == "time" and not metrics
    ):
        return {}
    if metric not in tables:
        raise UsageError(
            f"metric = {metric!r} is not in {path}.{suggest(metric, tables)} "
            f"It has: {', '.join(tables)}."
        )
    table, column = tables[metric]
    found, timed = {}, _rows_by_member(metrics) if metrics else {}
    for member, rows in _rows_by_member(table).items():
        rows = rows[np.isfinite(table[column][rows])]
        x, y = table["step"][rows], table[column][rows]
        if against == "time":  # an evaluation has only its step
            known = timed.get(member, rows[:0])
            steps, seconds = ([0, *metrics[name][known]] for name in ("step", "seconds"))
            later = x * seconds[-1] / max(steps[-1], 1)  # than the last row, at the rate so far
            x = np.where(x > steps[-1], later, np.interp(x, steps, seconds))
        if len(rows):
            sums = np.convolve(y, np.ones(min(smooth, len(y))))[: len(y)]
            found[member] = Series(x, sums / np.minimum(np.arange(1, len(y) + 1), smooth))
    return found


def _rows_by_member(table: dict[str, np.ndarray]) -> dict[int, np.ndarray]:
    order = np.argsort(table["member"], kind="stable")
    members, firsts = np.unique(table["member"][order], return_index=True)
    return dict(zip(members.astype(int).tolist(), np.split(order, firsts)[1:], strict=True))
