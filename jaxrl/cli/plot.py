"""The command `jaxrl plot`."""

from collections.abc import Sequence
from pathlib import Path

from jaxrl.cli.flags import Parser
from jaxrl.loggers.console import Console
from jaxrl.reports.plot import PlotSettings, plot


def run(words: Sequence[str]) -> None:
    parser = Parser(
        "jaxrl plot RUN... [flags]", "Plots the learning curves of finished or live runs."
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_settings(PlotSettings)
    given = parser.read(words)
    plot(given.pop("runs"), given, Console(quiet=False))
