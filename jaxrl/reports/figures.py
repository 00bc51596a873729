"""Draws the figures that compare algorithms over all envs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxrl.reports.comparison import AGGREGATES, ATARI5, Comparison
from jaxrl.reports.plot import add_legend, new_figure, style
from jaxrl.reports.statistics import estimate

_MAX_PAIRS = 45


def aggregates(table: pd.DataFrame, shown: Sequence[str]) -> Figure:
    """Draws a panel for each aggregate, with each algorithm's interval."""
    table = table[table.algo.isin(shown) & table.iqm.notna()]
    titles = {name: title for name, title in (AGGREGATES | ATARI5).items() if name in table}
    figure = new_figure(2.8 * len(titles), 0.6 + 0.35 * len(table))
    for axes, name in zip(figure.subplots(1, len(titles), sharey=True), titles, strict=True):
        _draw_intervals(axes, table, name, list(table.algo), shown)
        axes.set_title(titles[name])
        axes.set_xlabel("normalised score")
    return figure


def improvement(table: pd.DataFrame, shown: Sequence[str]) -> Figure:
    """Draws each pair once, with the likelier winner first."""
    table = table[table.algo.isin(shown) & table.over.isin(shown)]
    table = table[
        (table.probability > 0.5) | (table.probability == 0.5) & (table.algo < table.over)
    ]
    title = "Probability of improvement"
    if len(table) > _MAX_PAIRS:
        title += f" ({_MAX_PAIRS} of {len(table):,} pairs)"
    table = table[:_MAX_PAIRS]
    figure = new_figure(5, 0.6 + 0.35 * len(table))
    axes = figure.subplots()
    _draw_intervals(axes, table, "probability", list(table.algo + " > " + table.over), shown)
    axes.axvline(0.5, color="grey", linestyle=":")
    axes.set(title=title, xlim=(-0.02, 1.02), xlabel="chance that a seed wins, on a random env")
    return figure


def profiles(comparison: Comparison, normalized: pd.Series, shown: Sequence[str]) -> Figure:
    """Draws the share of each algorithm's runs that score above a threshold."""
    # A few Atari scores are a hundred times the others, which they would squeeze out of sight.
    low, high = np.nanpercentile(normalized, [5, 90])
    low, high = min(0, low), max(1, high)
    thresholds = np.linspace(low - 0.05 * (high - low), high + 0.2 * (high - low), 400)
    figure = new_figure(6, 4)
    axes = figure.subplots()
    lines = {}
    for index, algo in enumerate(shown):
        if sample := comparison.samples.get(algo):
            share, look = estimate(sample.profile(thresholds), sample.has_spread), style(index)
            (lines[algo],) = axes.plot(thresholds, share.value, **look)
            axes.fill_between(thresholds, *share[1:], color=look["color"], alpha=0.2, linewidth=0)
    axes.set(title="Performance profiles", xlabel="normalised score τ", xlim=thresholds[[0, -1]])
    axes.set(ylabel="share of runs above τ", ylim=(-0.02, 1.02))
    axes.grid(alpha=0.3)
    add_legend(axes, lines)
    return figure


def _draw_intervals(
    axes: Axes, table: pd.DataFrame, name: str, labels: list[str], shown: Sequence[str]
) -> None:
    places = range(len(table))
    colours = [style(shown.index(algo))["color"] for algo in table.algo]
    low, high = table[f"{name}_low"], table[f"{name}_high"]
    axes.hlines(places, low, high, colours, linewidth=12, alpha=0.5)
    axes.scatter(table[name], places, 200, colours, marker="|", linewidths=2.5)
    axes.set_yticks(places, labels, parse_math=False)
    axes.set_ylim(len(table) - 0.4, -0.6)
    axes.locator_params("x", nbins=5)
    axes.grid(axis="x", alpha=0.3)
