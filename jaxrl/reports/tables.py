"""Reads runs into pandas tables, and draws their curves."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from jaxrl.config import fields, tables
from jaxrl.errors import UsageError
from jaxrl.loggers.csv import EVALUATIONS, METRICS, monitor_files, read_table
from jaxrl.planning import population, request
from jaxrl.reports import plot, runs
from jaxrl.reports.plot import PlotSettings
from jaxrl.storage import config_file, run_dir

_KEYS = ["run", "member"]
_OF_MONITOR = {"r": "episode_return", "l": "episode_length", "t": "seconds"}


def read_runs(*paths: str | os.PathLike[str]) -> "RunTables":
    """Opens the logs of finished or live runs. It imports no code that they name.

    Args:
        *paths: Runs, their folders, or folders that hold runs at any depth.

    Returns:
        The `RunTables`.

    Raises:
        UsageError: If a path holds no run.
    """
    found: dict[Path, None] = {}
    for path in map(Path, paths):
        found |= dict.fromkeys(run.resolve() for run in runs.find(path.expanduser()))
    if not found:
        raise UsageError("read_runs needs a run, or a folder of runs.")
    return RunTables(list(found))


class RunTables:
    """The logs of some runs, as pandas tables. Each use of a table reads the files again.

    Every table starts with the columns `run`, which is the run's folder below the one that all
    share, and `member`. Join tables on those two.

    Attributes:
        runs: The runs' folders, by their names in the column `run`.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        shared = os.path.commonpath([folder.parent for folder in folders])
        self.runs = {folder.relative_to(shared).as_posix(): folder for folder in folders}

    @property
    def metrics(self) -> pd.DataFrame:
        """The rows of each `metrics.csv`."""
        return self._joined(lambda folder: [_logged(folder / METRICS)])

    @property
    def evaluations(self) -> pd.DataFrame:
        """The rows of each `evaluations.csv`."""
        return self._joined(lambda folder: [_logged(folder / EVALUATIONS)])

    @property
    def episodes(self) -> pd.DataFrame:
        """Each training episode's `episode_return`, `episode_length` and `seconds`, and its info.

        Envs that are written in JAX log no single episodes, so their runs have no rows here.
        """
        return self._joined(_episodes, list(_OF_MONITOR.values()))

    @property
    def settings(self) -> pd.DataFrame:
        """A row for each member, with its `algo`, `env`, `seed` and all other settings."""
        return self._joined(lambda folder: [pd.DataFrame(_members(folder))])

    def plot(self, metric: str = "episode_return", *, x: str = "steps", smooth: int = 1) -> Figure:
        """Draws what `jaxrl plot` does, whose flags these are, and returns Matplotlib's figure."""
        options = {"metric": metric, "x": x, "smooth": smooth}
        settings = fields.build(PlotSettings, fields.parse(fields.declared(PlotSettings), options))
        return plot.draw_runs(list(self.runs.values()), settings, _warn)

    def __repr__(self) -> str:
        return f"RunTables({', '.join(self.runs)})"

    def _joined(
        self, read: Callable[[Path], list[pd.DataFrame]], columns: Sequence[str] = ()
    ) -> pd.DataFrame:
        parts = [x.assign(run=name) for name, path in self.runs.items() for x in read(path)]
        parts = [part for part in parts if len(part)]
        if not parts:
            return pd.DataFrame(columns=[*_KEYS, *columns])
        table = pd.concat(parts, ignore_index=True)
        return table[[*_KEYS, *(name for name in table if name not in _KEYS)]]


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=5)


def _logged(file: Path) -> pd.DataFrame:
    table = pd.DataFrame(read_table(file))
    return table.astype({"step": int, "member": int}) if len(table) else table


def _members(folder: Path) -> list[dict[str, Any]]:
    file, settings, _ = request.read_config(folder / run_dir.CONFIG)
    seeds = settings.pop("seeds", None) or [settings.get("seed", 0)]
    points = population.grid(settings.pop("sweep", {}))
    members = [(point, seed) for point in points for seed in seeds]
    head = {"algo": str(file.algo), "env": file.top.get("env")}
    return [
        {"member": number, **head, "seed": seed} | _cells(settings | point | {"seed": seed})
        for number, (point, seed) in enumerate(members)
    ]


def _cells(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a column for each env option, and tuples for lists, so that pandas can group."""
    plain = tables.by_path(config_file.to_json(settings))
    return {name: tuple(x) if isinstance(x, list) else x for name, x in plain.items()}


def _episodes(folder: Path) -> list[pd.DataFrame]:
    parts = []
    for member, name in enumerate(monitor_files(len(_members(folder)))):
        table = pd.DataFrame(read_table(folder / name, skip=1))
        names = {key: _OF_MONITOR.get(key, f"info_{key}") for key in table}
        names |= {key: key for key in table if key.startswith("return_")}
        parts.append(table.rename(columns=names).assign(member=member))
    return parts
