import itertools
import statistics

import numpy as np
import pytest
import scipy.stats

from jaxrl.reports.statistics import Bootstrap, estimate

AGGREGATES = ("iqm", "median", "mean", "optimality_gap")


def bootstrap(*envs, stream=0):
    return Bootstrap([np.array(x, float) for x in envs], stream)


def plain(envs, trimmed_share=1 / 4):
    """The aggregates of envs with equal numbers of seeds."""
    scores = sorted(x for env in envs for x in env)
    means = [statistics.fmean(env) for env in envs]
    trimmed = int(trimmed_share * len(scores))
    return [
        statistics.fmean(scores[trimmed : len(scores) - trimmed]),
        statistics.median(means),
        statistics.fmean(means),
        statistics.fmean(max(0, 1 - x) for x in scores),
    ]


def plain_improvement(xs, ys):
    return statistics.fmean(
        statistics.fmean((a > b) + (a == b) / 2 for a in x for b in y)
        for x, y in zip(xs, ys, strict=True)
    )


def test_each_statistic_has_the_value_worked_out_on_paper():
    sample = bootstrap([0.2, 0, 0.4], [2, 0.5, 0.5], [9, 1, -1])
    # In order: -1 0 | 0.2 0.4 0.5 0.5 1 | 2 9. The envs' means are 0.2, 1 and 3.
    assert sample.iqm()[0] == pytest.approx(2.6 / 5)
    assert sample.median()[0] == pytest.approx(1)
    assert sample.mean()[0] == pytest.approx(1.4)
    assert sample.optimality_gap()[0] == pytest.approx((2 + 1 + 0.8 + 0.6 + 0.5 + 0.5) / 9)
    assert sample.profile(np.array([-2, 0, 0.5, 9]))[0] == pytest.approx([1, 7 / 9, 3 / 9, 0])
    # Of the six pairs on each env, it wins 2 and ties 1; wins all; and wins 2.
    other = bootstrap([0.2, 0.3], [0, 0], [5, 6], stream=1)
    assert sample.improvement(other)[0] == pytest.approx((2.5 + 6 + 2) / 18)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (2, 2), (5, 3), (4, 10), (57, 7)])
def test_the_statistics_are_those_of_plain_loops(shape):
    x, y = np.random.default_rng(1).lognormal(size=(2, *shape)).round(1)
    sample = Bootstrap(x)
    assert [getattr(sample, name)()[0] for name in AGGREGATES] == pytest.approx(plain(x))
    assert sample.iqm()[0] == pytest.approx(scipy.stats.trim_mean(x, 0.25, axis=None))
    assert sample.improvement(Bootstrap(y, 1))[0] == pytest.approx(plain_improvement(x, y))


def test_an_env_with_more_seeds_counts_no_more():
    few, many = [0.1, 0.7], [0.3, 0.5, 0.9, 2, 3, 4]
    sample = bootstrap(few, many)
    assert [getattr(sample, x)()[0] for x in AGGREGATES] == pytest.approx(plain([few * 3, many]))
    assert sample.profile(np.array([0.8]))[0] == pytest.approx([(0 + 4 / 6) / 2])


def test_the_resamples_are_those_that_a_loop_over_all_draws_gives():
    envs, rivals = [[0.1, 0.5, 1.7], [0.8, 0.3, 3.1]], [[0.2, 0.6], [0.3, 0.9]]

    def draws(envs):
        """Each draw is listed three times over, so that a sixth of it is a whole number."""
        by_env = (itertools.product(x, repeat=len(x) - 1) for x in envs)
        return ([3 * x for x in draw] for draw in itertools.product(*by_env))

    sample = bootstrap(*envs)
    found = [getattr(sample, name)() for name in AGGREGATES]
    found.append(sample.improvement(bootstrap(*rivals, stream=1)))
    exact = [*np.transpose([plain(x, 1 / 6) for x in draws(envs)])]
    exact.append([plain_improvement(x, y) for x in draws(envs) for y in draws(rivals)])
    for ours, all_draws in zip(found, exact, strict=True):
        assert scipy.stats.ks_2samp(ours[1:].round(9), np.round(all_draws, 9)).statistic < 0.035


def test_an_interval_has_the_middle_95_per_cent_and_needs_a_second_seed():
    assert estimate(np.array([7, *range(1001)]), True) == (7, 25, 975)
    single = bootstrap([1], [2])
    assert np.isnan(estimate(single.mean(), single.has_spread)[1:]).all()


def coverage(envs, seeds, trials):
    """Returns the share of simulated benchmarks in which each interval holds the true value."""
    generator = np.random.default_rng(2)
    levels = np.linspace(-1, 0.5, envs)[:, None]

    def measure(x, y):
        values = [getattr(x, name)() for name in AGGREGATES]
        return np.column_stack([*values, x.profile(np.array([0.8])), x.improvement(y)])

    def scores(size, shift=0.0):
        return generator.lognormal(levels + shift, 0.4, (envs, size))

    many = scores(100_000)
    means = np.exp(levels + 0.4**2 / 2)
    truth = [scipy.stats.trim_mean(many, 0.25, axis=None), np.median(means), means.mean()]
    truth += [np.maximum(0, 1 - many).mean(), (many > 0.8).mean()]
    truth.append(scipy.stats.norm.cdf(0.1 / (0.4 * 2**0.5)))
    hits = []
    for _ in range(trials):
        found = estimate(measure(Bootstrap(scores(seeds)), Bootstrap(scores(seeds, -0.1), 1)), True)
        hits.append((found.low <= truth) & (truth <= found.high))
    return np.mean(hits, 0)


def test_the_intervals_cover_the_truth_about_as_often_as_they_claim():
    shares = coverage(envs=5, seeds=10, trials=250)
    # The standard error of each share is 0.02.
    assert (shares > [0.88, 0.88, 0.88, 0.88, 0.88, 0.9]).all()
    assert 0.91 < shares.mean() < 0.97
