"""Writes a report's tables as CSV, Markdown and LaTeX, in which a user's text stays text."""

import math
import re
from collections.abc import Sequence

import pandas as pd

from jaxrl.loggers.csv import as_plain_text
from jaxrl.reports.comparison import AGGREGATES, ATARI5

FIRST_LINE = "<!-- Written by `jaxrl report`, which replaces this file when it runs again. -->"
_LATEX = {x: f"\\{x}" for x in "&%$#_{}"} | {x: f"{{{x}}}" for x in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_SCORES = "Each env's mean score over seeds, ± their standard deviation."
_AGGREGATES = (
    "Normalised scores, on which a random policy has 0 and the reference 1, with 95% stratified "
    "bootstrap intervals. A lower optimality gap is better."
)

Cells = list[list[str]]  # The first row is the header.


def as_csv(table: pd.DataFrame) -> str:
    """Returns a table as CSV."""
    texts = table.select_dtypes(exclude="number").map(as_plain_text)
    return table.assign(**texts).to_csv(index=False, lineterminator="\n")


def score_cells(scores: pd.DataFrame) -> Cells:
    """Returns a row for each env and a column for each algorithm. A * marks flawed seeds."""
    algos = list(scores.algo.unique())
    rows = {env: [env] + ["-"] * len(algos) for env in sorted(scores.env.unique())}
    is_flawed = ~scores.status.isin(["done", "baseline"])
    cells = scores.assign(is_flawed=is_flawed).groupby(["env", "algo"])
    table = cells.score.agg(["mean", "std"]).join(cells.is_flawed.any()).dropna(subset="mean")
    for (env, algo), mean, spread, has_flaw in table.itertuples():
        text = _number(mean) + ("" if math.isnan(spread) else f" ± {_number(spread, mean)}")
        rows[env][1 + algos.index(algo)] = text + "*" * has_flaw
    return [["Env", *algos], *rows.values()]


def aggregate_cells(aggregates: pd.DataFrame) -> Cells:
    """Returns a row for each algorithm and a column for each aggregate."""
    titles = {name: x for name, x in (AGGREGATES | ATARI5).items() if name in aggregates}
    rows = [
        [row["algo"], *(_interval(row, name) for name in titles), str(row["envs"])]
        for row in aggregates.to_dict("records")
    ]
    return [["Algorithm", *titles.values(), "Envs"], *rows]


def markdown(
    tables: dict[str, pd.DataFrame], score: str, notes: Sequence[str], figures: Sequence[str]
) -> str:
    """Returns `report.md`, given the tables by their names and a sentence on what a score is."""
    pairs = [
        [x["algo"], x["over"], _interval(x, "probability"), str(x["envs"])]
        for x in tables["improvement"].to_dict("records")
    ]
    ends = [
        [x.env, _number(x.random), x.random_from, _number(x.reference), x.reference_from]
        for x in tables["references"].itertuples()
    ]
    sections = {
        "Notes": ["\n".join(f"- {_escaped(note)}" for note in notes)] if notes else [],
        "Aggregates": [_AGGREGATES, _markdown_table(aggregate_cells(tables["aggregates"]))],
        "Scores": [
            _escaped(_caption(tables["scores"], score)),
            _markdown_table(score_cells(tables["scores"])),
        ],
        "Probability of improvement": [
            _markdown_table([["Algorithm", "Over", "Probability", "Envs"], *pairs])
        ]
        if pairs
        else [],
        "Normalisation": [_markdown_table([["Env", "Random", "From", "Reference", "From"], *ends])],
        "Figures": [f"{'' if x.endswith('.pdf') else '!'}[{x}]({x})" for x in figures],
    }
    blocks = [x for title, parts in sections.items() if parts for x in (f"## {title}", *parts)]
    return "\n\n".join([FIRST_LINE, "# Report", *blocks]) + "\n"


def latex(tables: dict[str, pd.DataFrame], score: str, notes: Sequence[str]) -> str:
    """Returns `table.tex`, which needs the package booktabs. The notes are its comments."""
    lines = [f"% {_one_line(note)}" for note in notes]
    for caption, cells in (
        (_AGGREGATES, aggregate_cells(tables["aggregates"])),
        (_caption(tables["scores"], score), score_cells(tables["scores"])),
    ):
        header, *rows = (" & ".join(map(_as_latex, row)) + r" \\" for row in cells)
        lines += [r"\begin{table}", r"\centering\small", rf"\caption{{{_as_latex(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}", r"\toprule", header]
        lines += [r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines)


def _caption(scores: pd.DataFrame, score: str) -> str:
    is_whole = scores.status.isin(["done", "baseline"]).all()
    return f"{_SCORES} {score}" + (
        "" if is_whole else " A * marks missing, diverged or unfinished seeds."
    )


def _number(x: float, like: float = 0) -> str:
    """Returns three digits of the larger of two numbers, or all before the point."""
    if math.isnan(x):
        return "-"
    size = max(abs(x), abs(like))
    return f"{x:z.{max(0, 2 - math.floor(math.log10(size or 100)))}f}"


def _interval(row: dict[str, float], name: str) -> str:
    value, low, high = (row[name + end] for end in ("", "_low", "_high"))
    if math.isnan(value):
        return "-"
    return f"{value:z.2f}" + ("" if math.isnan(low) else f" [{low:z.2f}, {high:z.2f}]")


def _markdown_table(cells: Cells) -> str:
    header, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in cells)
    return "\n".join([header, "|---" * len(cells[0]) + "|", *rows])


def _escaped(text: str) -> str:
    """Escapes Markdown. A bracket is a link only before another or a parenthesis."""
    return re.sub(
        r"[\\`*<>|$&~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]", r"\\\g<0>", _one_line(text)
    )


def _as_latex(text: str) -> str:
    escaped = _one_line(text).translate(str.maketrans(_LATEX))
    return re.sub(r"(?<![\w=])-(?=\d)", "$-$", escaped)


def _one_line(text: str) -> str:
    return " ".join(text.split())
