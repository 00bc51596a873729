"""Compares algorithms over the envs that they share."""

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxrl.reports import scales
from jaxrl.reports.statistics import Bootstrap, Estimate, estimate

AGGREGATES = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}
ATARI5 = {"atari5": "Atari-5"}


class Comparison:
    """The statistics of a table of scores.

    Args:
        scores: The rows of `scores.csv`.
        trained: The algorithms that have runs. A baseline has no say in which envs count.
        notes: Receives a sentence on each env and algorithm that is left out.

    Attributes:
        algos: All algorithms.
        samples: The normalised scores of each that has aggregates.
    """

    def __init__(self, scores: pd.DataFrame, trained: Collection[str], notes: list[str]) -> None:
        self.algos: list[str] = list(scores.algo.unique())
        self._raw = self._by_algo_and_env(scores, "score")
        self._normalized = normalized = self._by_algo_and_env(scores, "normalized")
        covered = [set(x) for algo, x in normalized.items() if algo in trained and x]
        shared = set.intersection(*covered) if covered else set()
        if not shared and covered:
            notes.append(
                "The algorithms share no env, so each one's aggregates cover its own envs, and "
                "cannot be compared."
            )
        elif others := sorted(set().union(*covered) - shared):
            notes.append(
                f"The aggregates leave out the envs on which not every algorithm has a score: "
                f"{', '.join(others)}."
            )
        self._scores = {
            algo: [of_algo[env] for env in sorted(shared or of_algo)]
            for algo, of_algo in normalized.items()
            if of_algo and shared <= of_algo.keys()
        }
        if lacking := [algo for algo in self.algos if algo not in self._scores]:
            notes.append(f"For lack of scores, there are no aggregates of {', '.join(lacking)}.")
        self.samples = {algo: Bootstrap(x) for algo, x in self._scores.items()}

    def aggregates(self) -> pd.DataFrame:
        """Returns the rows of `aggregates.csv`."""
        rows = []
        for algo in self.algos:
            of_envs = self._scores.get(algo, [])
            row = {"algo": algo, "envs": len(of_envs), "runs": sum(map(len, of_envs))}
            if sample := self.samples.get(algo):
                for name in AGGREGATES:
                    row |= _cells(name, estimate(getattr(sample, name)(), sample.has_spread))
            rows.append(row | self._atari5(algo))
        names = [*AGGREGATES, *(name for name in ATARI5 if any(name in row for row in rows))]
        return pd.DataFrame(rows, columns=["algo", *_columns(names), "envs", "runs"])

    def improvement(self) -> pd.DataFrame:
        """Returns the rows of `improvement.csv`, each over all envs on which both have scores."""

        @functools.cache
        def resampled(algo: str, stream: int, *envs: str) -> Bootstrap:
            return Bootstrap([self._raw[algo][env] for env in envs], stream)

        rows = []
        for algo, other in itertools.combinations(self.algos, 2):
            if envs := sorted(self._raw[algo].keys() & self._raw[other].keys()):
                x, y = resampled(algo, 0, *envs), resampled(other, 1, *envs)
                p = estimate(x.improvement(y), x.has_spread or y.has_spread)
                mirrored = Estimate(1 - p.value, 1 - p.high, 1 - p.low)
                for pair, found in (((algo, other), p), ((other, algo), mirrored)):
                    rows.append([*pair, *map(_rounded, found), len(envs)])
        table = pd.DataFrame(rows, columns=["algo", "over", *_columns(["probability"]), "envs"])
        return table.sort_values(
            "algo", key=lambda x: x.map(self.algos.index), kind="stable", ignore_index=True
        )

    def _atari5(self, algo: str) -> dict[str, float]:
        weights, games = (scales.published()[name] for name in ("atari5_weights", "atari"))
        raw = {scales.game_of(env): x for env, x in self._raw[algo].items()}
        if not weights.keys() <= raw.keys():
            return {}
        ends = [(raw[name], games[name]["random"], games[name]["human"]) for name in weights]
        sample = Bootstrap([(x - random) / (human - random) for x, random, human in ends])
        values = sample.atari5(np.array(list(weights.values())))
        return _cells("atari5", estimate(values, sample.has_spread))

    def _by_algo_and_env(self, scores: pd.DataFrame, column: str) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {algo: {} for algo in self.algos}
        for (algo, env), values in scores.dropna(subset=column).groupby(["algo", "env"])[column]:
            found[algo][env] = values.to_numpy(float)
        return found


def _columns(names: Iterable[str]) -> list[str]:
    return [name + end for name in names for end in ("", "_low", "_high")]


def _cells(name: str, found: Estimate) -> dict[str, float]:
    return dict(zip(_columns([name]), map(_rounded, found), strict=True))


def _rounded(x: np.ndarray) -> float:
    """Drops the noise of summing, in which one processor differs from another."""
    return round(float(x), 10) + 0.0
