"""Writes each member's episodes in the Monitor format of Stable-Baselines."""

import json
from collections import defaultdict

import numpy as np

from jaxrl.loggers.append_only import AppendOnlyFiles
from jaxrl.loggers.base import Columns, Logger, RunInfo, Table
from jaxrl.loggers.csv import format_cell, format_header

MONITOR = "monitor.csv"


def file_names(members: int) -> list[str]:
    """Returns the name of each member's file."""
    return [MONITOR] if members == 1 else [f"{number}.{MONITOR}" for number in range(members)]


class MonitorLogger(Logger):
    """Writes the table "episodes" to a file for each member. Its state is the files' sizes."""

    def start(self, run: RunInfo) -> None:
        self._files = AppendOnlyFiles(run.path, run.state)
        self._info_columns = run.info_columns
        if "episodes" not in run.tables:
            return
        self._names = file_names(len(run.members))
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
