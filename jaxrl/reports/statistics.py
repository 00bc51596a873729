"""Statistics over envs and seeds, with stratified bootstrap intervals.

They follow Agarwal et al. 2021, arXiv:2108.13264. Every env counts the same, however many seeds it
has. Each statistic has a leading axis of 1 + R: its value on the scores as they are, and then on R
resamples, in which each env's seeds are drawn anew with replacement. A resample has one seed fewer
than the env, since it would otherwise understate the variance (Rao and Wu 1988).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 2000


class Estimate(NamedTuple):
    """A statistic, and the ends of its 95% interval. Without a second seed, those are NaN."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Bootstrap:
    """The scores of one algorithm, and their resamples.

    Args:
        scores: The scores of each env's seeds.
        stream: Bootstraps with different numbers are independent.
    """

    def __init__(self, scores: Sequence[np.ndarray], stream: int = 0) -> None:
        generator = np.random.default_rng(stream)
        self._by_env = [np.sort(x) for x in scores]
        self._shares = []  # For each env, the share that each seed has in each resample.
        for size in map(len, scores):
            equal = np.full(size, 1 / size)
            draws = max(1, size - 1)
            counts = generator.multinomial(draws, equal, RESAMPLES)
            self._shares.append(np.vstack([equal, counts / draws]))
        self._scores = np.concatenate(self._by_env)
        self._weights = np.hstack(self._shares) / len(scores)
        self.has_spread = len(self._scores) > len(scores)

    def env_means(self) -> np.ndarray:
        """Returns the mean over each env's seeds, `[1 + R, envs]`."""
        return np.column_stack([w @ x for w, x in zip(self._shares, self._by_env, strict=True)])

    def iqm(self) -> np.ndarray:
        """Returns the mean of all n scores, without the weight of n // 4 of them at each end."""
        return self.iqm_weights() @ np.sort(self._scores)

    def iqm_weights(self) -> np.ndarray:
        """Returns the weight in `iqm` of each score from the lowest up, `[1 + R, n]`."""
        order = np.argsort(self._scores, kind="stable")
        cut = len(order) // 4 / len(order)
        kept = self._weights[:, order].cumsum(1).clip(cut, 1 - cut)
        return np.diff(kept, prepend=cut) / (1 - 2 * cut)

    def median(self) -> np.ndarray:
        """Returns the median of the envs' means."""
        return np.median(self.env_means(), 1)

    def mean(self) -> np.ndarray:
        """Returns the mean of the envs' means."""
        return self._weights @ self._scores

    def optimality_gap(self) -> np.ndarray:
        """Returns the mean of max(0, 1 - score)."""
        return self._weights @ np.maximum(0, 1 - self._scores)

    def profile(self, thresholds: np.ndarray) -> np.ndarray:
        """Returns the share of the scores that lie above each threshold, `[1 + R, thresholds]`."""
        return self._weights @ (self._scores[:, None] > thresholds)

    def atari5(self, weights: np.ndarray) -> np.ndarray:
        """Estimates the median of Atari-57 from the human-normalised scores of five games.

        In per cent, it is 10^(Σ w log10(1 + max(0, score))) - 1 (Aitchison et al. 2023).
        """
        return np.expm1(np.log1p(100 * np.maximum(0, self.env_means())) @ weights) / 100

    def improvement(self, other: "Bootstrap") -> np.ndarray:
        """Returns the chance that a seed beats one of `other` on a random env. Ties count half."""
        chances = []
        for x, x_shares, y, y_shares in zip(
            self._by_env, self._shares, other._by_env, other._shares, strict=True
        ):
            lowest = np.pad(y_shares.cumsum(1), [(0, 0), (1, 0)])  # The share of y's k lowest.
            beaten = lowest[:, y.searchsorted(x, "left")] + lowest[:, y.searchsorted(x, "right")]
            chances.append((x_shares * beaten).sum(1) / 2)
        return np.mean(chances, 0)


def estimate(values: np.ndarray, has_spread: bool) -> Estimate:
    """Returns the first of a statistic's `[1 + R, ...]` values, and percentiles of the others."""
    low, high = np.percentile(values[1:], [2.5, 97.5], axis=0) * (1 if has_spread else np.nan)
    return Estimate(values[0], low, high)
