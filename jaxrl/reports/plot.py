"""Draws learning curves into an image file, without a display."""

import functools
import io
import itertools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxrl.config import fields
from jaxrl.config.fields import setting
from jaxrl.loggers.console import Console
from jaxrl.reports import curves, names
from jaxrl.reports.curves import Curve
from jaxrl.spaces import ceil_div
from jaxrl.storage import files

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_CURVES = 30  # There are ten colours in three styles.
_STYLES = ("-", "--", ":")
_MAX_MARKED_POINTS = 25
_UNDATED: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class PlotSettings:
    """The settings of `jaxrl plot`."""

    title = "Plot"
    out: str | None = setting(
        None,
        "the .png, .svg or .pdf file to write. Default: curves.png, or curves-N.png if that exists",
        metavar="FILE",
        is_path=True,
    )
    metric: str = setting(
        "episode_return",
        "what to draw: a column of metrics.csv, or eval_ and a column of evaluations.csv, such as "
        "eval_mean",
        parser=str,
        metavar="NAME",
    )
    x: Literal["steps", "time"] = setting(
        "steps", "what the x axis shows: each member's steps, or the time spent training"
    )
    smooth: int = setting(1, "the number of log rows in each member's moving average", ge=1)


def plot(runs: Sequence[Path], options: Mapping[str, Any], console: Console) -> None:
    """Runs `jaxrl plot` on runs or folders of runs, with `options` for `PlotSettings`."""
    values = fields.parse(fields.declared(PlotSettings), options)
    settings: PlotSettings = fields.build(PlotSettings, values)
    out = Path(settings.out) if settings.out else files.unused(Path("curves.png"))
    files.check_target("out", out, (".png", ".svg", ".pdf"))
    save_figure(draw_runs(runs, settings, console.warn), out)
    console.say(f"wrote {out}")


def draw_runs(
    runs: Sequence[Path], settings: PlotSettings, warn: Callable[[str], None]
) -> "Figure":
    """Reads the curves of some runs, and draws them with a panel for each env."""
    found = curves.read(runs, settings.metric, settings.x, settings.smooth, warn)
    if len({curve.group.env for curve in found}) > 1:
        labels = list(names.of([curve.group for curve in found]).values())
    else:
        labels = _labels(found)
    shown = list(dict.fromkeys(labels))
    if len(shown) > MAX_CURVES:
        warn(f"of {len(shown):,} curves, the {MAX_CURVES} that end highest are drawn.")
        shown = _highest(found, labels)[:MAX_CURVES]
    return draw(found, labels, shown, settings)


def _highest(found: Sequence[Curve], labels: Sequence[str]) -> list[str]:
    """Returns the labels of the curves that end highest on their envs."""
    ends = [sum(s.y[-1] for s in curve.seeds.values()) / len(curve.seeds) for curve in found]
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    places = {i: next(counters[found[i].group.env]) for i in np.argsort(ends)[::-1]}
    return list(dict.fromkeys(labels[i] for i in sorted(places, key=places.__getitem__)))


def draw(
    found: Sequence[Curve], labels: Sequence[str], shown: Sequence[str], settings: PlotSettings
) -> "Figure":
    """Draws a panel for each env, with an interval for each curve of several seeds.

    Args:
        found: The curves.
        labels: The label of each. Curves with one label have one colour in all panels.
        shown: The labels to draw, in the order of their colours.
        settings: What the curves show.
    """
    from matplotlib.ticker import EngFormatter  # Matplotlib is slow to import.

    envs = sorted({curve.group.env for curve in found})
    columns = len(envs) if len(envs) < 4 else math.ceil(math.sqrt(len(envs)))
    rows = ceil_div(len(envs), columns)
    width, height = (7.5, 4) if len(envs) == 1 else (3.6 * columns, 2.8 * rows + 0.2)
    figure = new_figure(width, height)
    # These margins are in inches. A layout engine would take seconds over Atari's 57 panels.
    figure.subplots_adjust(0.85 / width, 0.6 / height, 1, 1 - 0.6 / height, 0.25, 0.35)
    panels = {env: figure.add_subplot(rows, columns, n) for n, env in enumerate(envs, 1)}
    lines, counts = {}, defaultdict(set)
    for curve, label in zip(found, labels, strict=True):
        if label not in shown:
            continue
        axes, band, look = panels[curve.group.env], curve.band(), style(shown.index(label))
        marker = "." if len(band.x) <= _MAX_MARKED_POINTS else ""
        (lines[label],) = axes.plot(band.x, band.middle, marker=marker, **look)
        if len(curve.seeds) > 1:
            axes.fill_between(band.x, band.low, band.high, color=look["color"], alpha=0.2, lw=0)
        counts[label].add(len(curve.seeds))

    for env, axes in panels.items():
        axes.set_title(env, y=1, parse_math=False)
        if settings.x == "steps":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    for axes in list(panels.values())[::columns]:
        axes.set_ylabel(settings.metric, parse_math=False)
    for axes in list(panels.values())[-columns:]:
        axes.set_xlabel("steps" if settings.x == "steps" else "seconds of training")
    if any(max(seeds) > 1 for seeds in counts.values()):
        x, y = (1 + figure.subplotpars.left) / 2, 1 - 0.1 / height
        figure.suptitle("Interquartile mean and 95% interval", x=x, y=y, size="medium")
    entries = {f"{x}{_seed_count(counts[x])}": lines[x] for x in shown if x in lines}
    add_legend(panels[envs[columns - 1]], entries)
    return figure


def style(index: int) -> dict[str, Any]:
    """Returns the colour and the dashes of a line."""
    return {"color": f"C{index % 10}", "linestyle": _STYLES[index // 10]}


def add_legend(axes: "Axes", lines: Mapping[str, Any]) -> None:
    """Names some lines, to the right of a panel."""
    legend = axes.legend(
        lines.values(), lines.keys(), frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A folder's name may hold a $.


def _seed_count(counts: set[int]) -> str:
    ends = " to ".join(f"{x:,}" for x in sorted({min(counts), max(counts)}))
    return f" ({ends} seeds)" if max(counts) > 1 else ""


def _labels(found: Sequence[Curve]) -> list[str]:
    paths = {path: path.resolve() for curve in found for path in curve.runs}
    shared = os.path.commonpath([path.parent for path in paths.values()])
    labels = []
    for curve in found:
        folders = [str(paths[path].relative_to(shared)) for path in curve.runs]
        runs = (
            ", ".join(folders) if len(folders) < 3 else f"{folders[0]} and {len(folders) - 1} more"
        )
        shown = runs if len(paths) > 1 or not curve.group.swept else ""
        labels.append(" ".join(filter(None, [shown, curve.group.swept])))
    return labels


def new_figure(width: float, height: float) -> "Figure":
    """Returns an empty figure of a size in inches, which needs no display and no pyplot."""
    from matplotlib.figure import Figure  # It is slow to import.

    figure = Figure(figsize=(width, height))
    figure._repr_png_ = functools.partial(_as_png, figure)  # type: ignore[attr-defined]
    return figure


def save_figure(figure: "Figure", path: Path) -> None:
    """Writes a figure in the format that the path's suffix names, always with the same bytes."""
    import matplotlib  # It is slow to import.

    form = path.suffix[1:].lower()
    with files.watching_room(path), matplotlib.rc_context({"svg.hashsalt": "jaxrl"}):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as partial:
            # "tight" lays the figure out by drawing it, which only a layout engine needs.
            box: Any = "tight" if figure.get_layout_engine() else figure.get_tightbbox().padded(0.1)
            figure.savefig(
                partial, format=form, dpi=130, bbox_inches=box, metadata=_UNDATED.get(form)
            )


def _as_png(figure: "Figure") -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", bbox_inches="tight")
    return image.getvalue()
