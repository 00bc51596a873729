"""Reads the learning curves of runs, and joins those that differ only in their seeds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrl.errors import ErrorCollector, UsageError, suggest
from jaxrl.loggers.csv import EVALUATIONS, METRICS, read_table
from jaxrl.reports import runs
from jaxrl.reports.runs import Group
from jaxrl.reports.statistics import Bootstrap, estimate

_MAX_POINTS = 200


class Series(NamedTuple):
    """The values `y` of one member's metric, at the steps or seconds `x`."""

    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    """The interquartile mean over seeds at each `x`, and the ends of its 95% interval."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Curve:
    """The series of each seed of a group that has one."""

    group: Group
    seeds: dict[int, Series]

    @property
    def runs(self) -> list[Path]:
        """The folders that the seeds came from."""
        return list(dict.fromkeys(self.group.members[seed].run for seed in self.seeds))

    def band(self) -> Band:
        """Aggregates the seeds. Each is interpolated between its points, and absent beyond them."""
        x = np.unique(np.concatenate([series.x for series in self.seeds.values()]))
        if len(self.seeds) > 1 and len(x) > _MAX_POINTS:
            x = x[np.linspace(0, len(x) - 1, _MAX_POINTS).round().astype(int)]
        table = np.stack([np.interp(x, s.x, s.y, np.nan, np.nan) for s in self.seeds.values()])
        table.sort(0)  # This puts the absent seeds last.
        counts = (~np.isnan(table)).sum(0)
        points = np.empty((3, len(x)))
        for count in np.unique(counts):
            values = table[:count, counts == count]
            # Counting from the lowest keeps a flat curve free of rounding noise.
            resampled = values[0] + _iqm_weights(count) @ (values - values[0])
            points[:, counts == count] = estimate(resampled, has_spread=True)
        return Band(x, *points)


@functools.lru_cache(16)
def _iqm_weights(seeds: int) -> np.ndarray:
    """They depend only on the number of seeds, so all points of all curves share them."""
    return Bootstrap([np.arange(seeds)]).iqm_weights()


class Logs(NamedTuple):
    """A run's folder, and the columns of its two tables."""

    path: Path
    metrics: dict[str, np.ndarray]
    evaluations: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Logs":
        return cls(path, read_table(path / METRICS), read_table(path / EVALUATIONS))


def read(
    paths: Sequence[Path], metric: str, against: str, smooth: int, warn: Callable[[str], None]
) -> list[Curve]:
    """Reads a curve for each choice of settings among some runs.

    Args:
        paths: Runs, or folders of runs.
        metric: A column of `metrics.csv`, or `eval_` and a column of `evaluations.csv`.
        against: What the x axis counts: "steps" or "time".
        smooth: The number of a member's latest log rows to average.
        warn: It is called with a message for each run that has no values yet.

    Raises:
        UsageError: If a folder holds no run, the metric is unknown, or no run has any values.
    """
    errors = ErrorCollector()
    groups = runs.read_groups(paths, errors)
    errors.raise_if_any()
    series = {}
    for path in runs.folders_of(groups):
        series[path] = read_members(Logs.read(path), metric, against, smooth)
        if not series[path]:
            warn(f"{path} has no {metric} yet.")
    curves = join(groups, series)
    if not curves:
        raise UsageError(f"there is nothing to draw: no run has a value of {metric} yet.")
    return curves


def join(groups: Sequence[Group], series: Mapping[Path, dict[int, Series]]) -> list[Curve]:
    """Returns the curve of each group that has one, given the series of each run's members."""
    curves = []
    for group in groups:
        members = sorted(group.members.items())
        if seeds := {
            seed: series[run][n] for seed, (run, n) in members if n in series.get(run, ())
        }:
            curves.append(Curve(group, seeds))
    return curves


def read_members(logs: Logs, metric: str, against: str, smooth: int = 1) -> dict[int, Series]:
    """Returns the series of each of a run's members that has a value. `read` explains the rest."""
    path, metrics, evaluations = logs
    needed = evaluations if metric.startswith("eval_") else metrics
    if not needed or (against == "time" and not metrics):
        return {}
    # The first two columns of both tables are the step and the member.
    tables = {name: (metrics, name) for name in list(metrics)[2:]}
    tables |= {f"eval_{name}": (evaluations, name) for name in list(evaluations)[2:]}
    if metric not in tables:
        raise UsageError(
            f"metric = {metric!r} is not in {path}.{suggest(metric, tables)} "
            f"It has: {', '.join(tables)}."
        )
    table, column = tables[metric]
    timed_rows = _rows_by_member(metrics) if metrics else {}
    members = {}
    for member, rows in _rows_by_member(table).items():
        rows = rows[np.isfinite(table[column][rows])]
        if not len(rows):
            continue
        x = table["step"][rows]
        if against == "time":
            timed = timed_rows.get(member, rows[:0])
            x = _seconds_at(x, [0, *metrics["step"][timed]], [0, *metrics["seconds"][timed]])
        members[member] = Series(x, _moving_average(table[column][rows], smooth))
    return members


def _seconds_at(steps: np.ndarray, logged_steps: list[int], logged: list[float]) -> np.ndarray:
    """Interpolates the logged times, and goes on beyond the last one at the mean rate so far."""
    extrapolated = steps * logged[-1] / max(logged_steps[-1], 1)
    return np.where(steps > logged_steps[-1], extrapolated, np.interp(steps, logged_steps, logged))


def _moving_average(y: np.ndarray, window: int) -> np.ndarray:
    sums = np.convolve(y, np.ones(min(window, len(y))))[: len(y)]
    return sums / np.minimum(np.arange(1, len(y) + 1), window)


def _rows_by_member(table: dict[str, np.ndarray]) -> dict[int, np.ndarray]:
    order = np.argsort(table["member"], kind="stable")
    members, firsts = np.unique(table["member"][order], return_index=True)
    return dict(zip(members.astype(int).tolist(), np.split(order, firsts)[1:], strict=True))
