"""`metrics.csv`, the Monitor files and TensorBoard's event files."""

import csv
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from jaxrl.collect.host import Game

METRICS = "metrics.csv"
MONITOR = "monitor.csv"
_MOST_CURVES = 32  # TensorBoard is slow to write and to read with more


class Logs:
    """Appends to a run's logs, after cutting them back to what `sizes` says a checkpoint saw.

    `labels` names each member's swept settings, and `steps` says where each starts.
    """

    def __init__(
        self, folder: Path, labels: list[str], sizes: Mapping[str, int], steps: Mapping[int, int]
    ) -> None:
        from jaxrl.runs.events import EventFile  # slow to import: see `folder.import_writers`

        self._folder, self._members, self._sizes = folder, len(labels), dict(sizes)
        self._cut_back(METRICS)
        with (folder / METRICS).open(encoding="utf-8") as file:
            self._columns = next(csv.reader([file.readline()]))

        shown = list(dict.fromkeys(labels))[:_MOST_CURVES]
        curve_of = {label: index for index, label in enumerate(shown)}
        self._curves = np.array([curve_of.get(label, -1) for label in labels])
        self._events = []
        for index, label in enumerate(shown):
            name = f"{index}_{re.sub(r'[^A-Za-z0-9_=.+-]+', ',', label)[:100]}" if label else ""
            place, step = folder / "tensorboard" / name, steps[labels.index(label)]
            self._events.append(EventFile(place, step))

    def start_monitors(self, env: str, started: float) -> None:
        """Opens Stable-Baselines' Monitor format. `started` is when `t` was 0."""
        self._started = started
        for name in map(self._monitor, range(self._members)):
            if not self._cut_back(name):
                self._append(name, f"#{json.dumps({'t_start': started, 'env_id': env})}\nr,l,t\n")

    def games(self, games: Iterable[Game]) -> None:
        lines = defaultdict(list)
        for game in sorted(games, key=lambda game: (game.row, game.time)):
            seconds = game.time - self._started
            lines[game.member].append(f"{round(game.score, 6)},{game.length},{seconds:.3f}\n")
        for member, own in lines.items():
            self._append(self._monitor(member), "".join(own))

    def metrics(self, step: int, members: np.ndarray, values: Mapping[str, np.ndarray]) -> None:
        """A row for each of `members`, and the mean of each curve. NaN leaves a cell empty."""
        lines = []
        if not self._columns:
            self._columns = ["step", "member", *values]
            lines.append(",".join(self._columns) + "\n")
        names, absent = self._columns[2:], np.full(len(members), math.nan)
        table = np.stack([values.get(name, absent) for name in names], 1)
        form = f"{step},%d{',%.8g' * len(names)}\n"
        for member, row in zip(members.tolist(), table.tolist(), strict=True):
            lines.append((form % (member, *row)).replace("nan", ""))
        self._append(METRICS, "".join(lines))

        curves = self._curves[members]
        for curve in np.unique(curves[curves >= 0]):
            own = table[curves == curve]
            totals, counts = np.nansum(own, 0), (~np.isnan(own)).sum(0)
            columns = zip(names, totals.tolist(), counts.tolist(), strict=True)
            self._events[curve].write(step, {name: x / n for name, x, n in columns if n})

    def sizes(self) -> dict[str, int]:
        """The size of each file, all of which is written."""
        return dict(self._sizes)

    def close(self) -> None:
        for writer in self._events:
            writer.close()

    def _monitor(self, member: int) -> str:
        return MONITOR if self._members == 1 else f"{member}.{MONITOR}"

    def _cut_back(self, name: str) -> int:
        with (self._folder / name).open("ab") as file:
            self._sizes[name] = file.truncate(min(file.tell(), self._sizes.get(name, 0)))
        return self._sizes[name]

    def _append(self, name: str, text: str) -> None:
        """Keeps no file open: a population can have more than a process may."""
        with (self._folder / name).open("ab") as file:
            file.write(text.encode())
            self._sizes[name] = file.tell()
