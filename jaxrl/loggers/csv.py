"""Writes and reads `metrics.csv`, `evaluations.csv` and Stable-Baselines' Monitor files."""

import csv
import io
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.errors import UsageError
from jaxrl.loggers.base import Columns, Logger, RunInfo, Table
from jaxrl.storage.files import AppendOnlyFiles

METRICS = "metrics.csv"
EVALUATIONS = "evaluations.csv"
MONITOR = "monitor.csv"
FILES: dict[Table, str] = {"train": METRICS, "eval": EVALUATIONS}
_INDEX_COLUMNS = ("step", "member")


class CSVLogger(Logger):
    """Writes the tables "train" and "eval" to a file each. Its state is the files' sizes."""

    def start(self, run: RunInfo) -> None:
        self._files = AppendOnlyFiles(run.path, run.state)
        self._headers: dict[str, list[str]] = {}
        for table, name in FILES.items():
            if table in run.tables:
                self._files.rewind(name)
                with (run.path / name).open(encoding="utf-8-sig") as file:
                    self._headers[table] = next(csv.reader([file.readline()]))

    def write(self, table: Table, step: int, members: np.ndarray, columns: Columns) -> None:
        if table not in self._headers:
            return
        lines = []
        if not self._headers[table]:
            self._headers[table] = [*_INDEX_COLUMNS, *columns]
            lines.append(format_header(self._headers[table]))
        # A resumed run keeps to the header that the file already has.
        names = self._headers[table][len(_INDEX_COLUMNS) :]
        missing = np.full(len(members), math.nan)
        rows = np.stack([columns.get(name, missing) for name in names], axis=1)
        for member, row in zip(members.tolist(), rows.tolist(), strict=True):
            lines.append(f"{step},{member},{','.join(map(format_cell, row))}\n")
        self._files.append(FILES[table], "".join(lines).encode())

    def state(self) -> dict[str, int]:
        return self._files.sizes()

    def flush(self) -> None:
        self._files.sync()


def format_cell(x: float) -> str:
    """Returns the shortest text that gives `x` back, as a float32 if it is one. NaN is empty."""
    if math.isnan(x):
        return ""
    is_float32 = not x.is_integer() and abs(x) < 2**24 and float(np.float32(x)) == x
    return str(np.float32(x) if is_float32 else x).removesuffix(".0")


def format_header(names: Sequence[str]) -> str:
    """Returns a line of column names, with quotes where they need them."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(names)
    return text.getvalue()


def as_plain_text(value: Any) -> Any:
    """Keeps a spreadsheet from taking the user's text for a formula."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not value[1:].replace(".", "").isdigit() else value


def read_table(path: Path, skip: int = 0) -> dict[str, np.ndarray]:
    """Reads a table that a run may still be writing, and whose header follows `skip` lines.

    Returns:
        A float array for each column, with NaN for an empty cell. A file that is missing or empty
        has no columns.
    """
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        whole_lines = text[: text.rfind("\n") + 1]
        lines = [line for line in csv.reader(io.StringIO(whole_lines)) if line][skip:]
        if not lines:
            return {}
        names, *rows = lines
        cells = np.array([[float(cell or "nan") for cell in row] for row in rows], float)
        return dict(zip(names, cells.reshape(len(rows), len(names)).T, strict=True))
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{path} is not a table of numbers as jaxrl writes it: {error}.") from None


def monitor_files(members: int) -> list[str]:
    """Returns the name of each member's Monitor file."""
    return [MONITOR] if members == 1 else [f"{number}.{MONITOR}" for number in range(members)]


class MonitorLogger(Logger):
    """Writes the table "episodes" to a file for each member. Its state is the files' sizes."""

    def start(self, run: RunInfo) -> None:
        self._files = AppendOnlyFiles(run.path, run.state)
        self._info_columns = run.info_columns
        if "episodes" not in run.tables:
            return
        self._names = monitor_files(len(run.members))
        comment = json.dumps({"t_start": run.start_time, "env_id": run.config["env"]})
        info_keys = [name.removeprefix("info_") for name in run.info_columns]
        header = f"#{comment}\n{format_header(['r', 'l', 't', *info_keys])}"
        for name in self._names:
            if self._files.rewind(name) == 0:
                self._files.append(name, header.encode())

    def write(self, table: Table, step: int, members: np.ndarray, columns: Columns) -> None:
        if table != "episodes":
            return
        names = ("episode_return", "episode_length", "seconds", *self._info_columns)
        rows = np.stack([columns[name] for name in names], axis=1)
        lines = defaultdict(list)
        for member, row in zip(members.tolist(), rows.tolist(), strict=True):
            episode_return, length, seconds, *info = row
            cells = [repr(episode_return), f"{length:.0f}", f"{seconds:.6f}"]
            lines[member].append(",".join([*cells, *map(format_cell, info)]) + "\n")
        for member, member_lines in lines.items():
            self._files.append(self._names[member], "".join(member_lines).encode())

    def state(self) -> dict[str, int]:
        return self._files.sizes()

    def flush(self) -> None:
        self._files.sync()
