"""`jaxrl report` and `jaxrl.report`."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from matplotlib.figure import Figure

from jaxrl.config import fields
from jaxrl.config.fields import setting
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.loggers.console import Console
from jaxrl.reports import curves, documents, figures, names, plot, runs, scales, scores
from jaxrl.reports.comparison import Comparison
from jaxrl.reports.names import Names
from jaxrl.reports.plot import PlotSettings
from jaxrl.reports.scores import RunResults
from jaxrl.storage import files
from jaxrl.training import ranking

_MARKDOWN = "report.md"
_LATEX = "table.tex"
_TABLES = ("scores", "aggregates", "improvement", "references")
_FIGURES = ("curves-steps", "curves-time", "aggregates", "profiles", "improvement")
_MAX_WARNINGS = 20
_SCORE = {
    "eval_mean": "A seed's score is the mean of its last evaluation.",
    "episode_return": "A seed's score is the mean of its last 100 or more training episodes.",
}


@dataclass(frozen=True)
class ReportSettings:
    """The settings of `jaxrl report`."""

    title = "Report"
    out: str = setting(
        "report",
        "the folder to write. An earlier report in it is replaced",
        metavar="DIR",
        is_path=True,
    )
    metric: Literal["eval_mean", "episode_return"] | None = setting(
        None,
        "score a seed by its last evaluation, or by its last 100 training episodes. Default: "
        "eval_mean if every run makes evaluations",
    )
    baselines: str | None = setting(
        None,
        "a CSV file of outside scores, with the columns algo, env, score, and perhaps seed",
        metavar="FILE",
        is_path=True,
    )
    references: str | None = setting(
        None,
        "a CSV file of the scores that count as 0 and 1, with the columns env, random, reference",
        metavar="FILE",
        is_path=True,
    )
    format: Literal["png", "pdf", "svg"] = setting("png", "the format of the figures")
    trust: bool = setting(False, "build the runs' own envs, to measure a random policy in them")
    quiet: bool = setting(False, "show only warnings and errors")


@dataclass(frozen=True, eq=False)
class Report:
    """The tables of a report, each of which its folder also holds as `NAME.csv`.

    Attributes:
        path: The report's folder.
        scores: A row for each `algo`, `env` and `seed`, with its `score` and `normalized` score.
        aggregates: A row for each `algo`, with its `iqm`, `median`, `mean` and `optimality_gap`.
        improvement: The `probability` that a seed of `algo` beats one of `over`, for each pair.
        references: The `random` and the `reference` score of each `env`, and their sources.
        notes: A sentence on each run that is missing, diverged or unequal, and on all that is
            left out.
    """

    path: Path
    scores: pd.DataFrame
    aggregates: pd.DataFrame
    improvement: pd.DataFrame
    references: pd.DataFrame
    notes: list[str]


def report(*folders: str | os.PathLike[str], **options: Any) -> Report:
    """Compares the algorithms in some folders of runs, and writes the tables and figures.

    Args:
        *folders: Runs, or folders that hold runs at any depth. The runs may still be going.
        **options: The flags of `jaxrl report`: `out`, `metric`, `baselines`, `references`,
            `format`, `trust` and `quiet`.

    Returns:
        The `Report`.

    Raises:
        UsageError: If no run has a score, or a file of yours is wrong or would be replaced.
            Nothing is written then.
    """
    values = fields.parse(fields.declared(ReportSettings), options)
    settings: ReportSettings = fields.build(ReportSettings, values)
    console = Console(settings.quiet)
    if not folders:
        raise UsageError("report needs a run, or a folder of runs.")
    _check_out(settings)

    damaged = ErrorCollector()
    groups = runs.read_groups([Path(x).expanduser() for x in folders], damaged)
    named = names.of(groups)
    notes: list[str] = []
    metric = settings.metric or _choose_metric(named, notes)
    results = {}
    for run in runs.folders_of(groups):
        with damaged.noted():
            results[run] = RunResults(run, metric)
    rows = sorted(scores.of_runs(named, results), key=lambda x: (x["algo"], x["env"], x["seed"]))
    if not any("score" in row for row in rows):
        raise UsageError(
            "\n".join(
                [*damaged.lines, f"there is nothing to report: no run has a value of {metric} yet."]
            )
        )
    notes += [f"Unreadable: {line}" for line in dict.fromkeys(damaged.lines)]
    if settings.baselines:
        rows += scores.of_baselines(Path(settings.baselines), named, notes)
    table = scores.as_table(rows)
    table, references = scales.normalize(
        table, groups, settings.references, settings.trust, console, notes
    )
    notes[:0] = scores.describe_flaws(table, named)
    comparison = Comparison(table, set(named.values()), notes)
    found = Report(
        Path(settings.out),
        table[scores.COLUMNS],
        comparison.aggregates(),
        comparison.improvement(),
        references,
        notes,
    )
    drawn = dict(_draw(found, comparison, named, results, metric))
    _write(found, _SCORE[metric], drawn, settings.format)

    for note in notes[:_MAX_WARNINGS]:
        console.warn(note)
    if len(notes) > _MAX_WARNINGS:
        console.warn(f"and {len(notes) - _MAX_WARNINGS:,} more notes in {found.path / _MARKDOWN}")
    for line in ranking.aligned(documents.aggregate_cells(found.aggregates)):
        console.say(line)
    console.say(f"wrote {found.path / _MARKDOWN}, and its tables and figures beside it")
    return found


def _check_out(settings: ReportSettings) -> None:
    """Refuses a folder in which a file would be replaced that no report wrote, or that is read."""
    out = Path(settings.out)
    try:
        files.check_target("out", out / _MARKDOWN, (".md",))
    except UsageError:
        raise UsageError(
            f"out = '{out}' is not a folder that can be written. Choose another."
        ) from None
    written = [
        _MARKDOWN,
        _LATEX,
        *(f"{x}.csv" for x in _TABLES),
        *(f"{x}.{settings.format}" for x in _FIGURES),
    ]
    existing = [out / name for name in written if (out / name).exists()]
    is_report = out / _MARKDOWN in existing and (out / _MARKDOWN).read_bytes().startswith(
        documents.FIRST_LINE.encode()
    )
    inputs = {Path(x).resolve() for x in (settings.baselines, settings.references) if x}
    for file in existing:
        if not is_report or file.is_dir():
            raise UsageError(
                f"the report would replace {file}, which no report wrote. Choose another out."
            )
        if file.resolve() in inputs:
            raise UsageError(
                f"the report would replace {file}, which it reads. Choose another out."
            )


def _choose_metric(named: Names, notes: list[str]) -> str:
    run = {group: name for group, name in named.items() if group.members}
    without = [x for x in run if x.config.get("eval_every") is x.config.get("stop_return") is None]
    if 0 < len(without) < len(run):
        notes.append(
            f"All scores are training returns, since {run[without[0]]} on {without[0].env} makes "
            "no evaluations. --metric eval_mean scores only the runs that do."
        )
    return "episode_return" if without else "eval_mean"


def _draw(
    found: Report,
    comparison: Comparison,
    named: Names,
    results: Mapping[Path, RunResults],
    metric: str,
) -> Iterator[tuple[str, Figure]]:
    """Yields each figure that has something to show, after its name."""
    shown = comparison.algos
    if len(shown) > plot.MAX_CURVES:
        found.notes.append(
            f"The figures show the {plot.MAX_CURVES} algorithms with the highest IQM."
        )
        shown = list(
            found.aggregates.sort_values("iqm", ascending=False, kind="stable").algo[
                : plot.MAX_CURVES
            ]
        )
    groups = sorted(named, key=named.__getitem__)
    axes: tuple[Literal["steps", "time"], ...] = ("steps", "time")
    for x in axes:
        if lines := curves.join(groups, {run: y.series[x] for run, y in results.items()}):
            labels = [named[curve.group] for curve in lines]
            yield f"curves-{x}", plot.draw(lines, labels, shown, PlotSettings(metric=metric, x=x))
    if comparison.samples:
        yield "aggregates", figures.aggregates(found.aggregates, shown)
        yield "profiles", figures.profiles(comparison, found.scores.normalized, shown)
    if len(found.improvement):
        yield "improvement", figures.improvement(found.improvement, shown)


def _write(found: Report, score: str, drawn: dict[str, Figure], suffix: str) -> None:
    tables = {name: getattr(found, name) for name in _TABLES}
    # The Markdown is first, since it marks the folder as a report's.
    texts = {
        _MARKDOWN: documents.markdown(tables, score, found.notes, [f"{x}.{suffix}" for x in drawn]),
        _LATEX: documents.latex(tables, score, found.notes),
        **{f"{name}.csv": documents.as_csv(table) for name, table in tables.items()},
    }
    with files.watching_room(found.path):
        found.path.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            files.write_whole(found.path / name, text.encode(errors="backslashreplace"))
    for name in _FIGURES:
        file = found.path / f"{name}.{suffix}"
        if name in drawn:
            plot.save_figure(drawn[name], file)
        else:
            file.unlink(missing_ok=True)  # It would be of an earlier report.
