"""The files that grow as a run goes on: its tables, Monitor files and TensorBoard's events."""

import csv
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jaxrl.errors import UsageError
from jaxrl.rollout.host import FinishedEpisode
from jaxrl.storage import files

METRICS = "metrics.csv"
EVALUATIONS = "evaluations.csv"
MONITOR = "monitor.csv"
ENV_NEWS = "envs.log"
_MAX_CURVES = 32  # TensorBoard is slow to write and to read with more
Columns = Mapping[str, np.ndarray]  # each with a value for every member of a row; NaN is empty


class Logs:
    """Appends to a run's logs, after cutting them back to what `sizes` says a checkpoint saw.

    `labels` names each member's swept settings, and `steps` says where each starts.
    """

    def __init__(
        self, folder: Path, labels: list[str], sizes: Mapping[str, int], steps: Mapping[int, int]
    ) -> None:
        from jaxrl.loggers.events import EventFile  # slow to import: see `folder.import_writers`

        self._folder, self._members, self._sizes = folder, len(labels), dict(sizes)
        self._columns: dict[str, list[str]] = {}
        self._unsynced: set[str] = set()
        self._unflushed: set[int] = set()
        self.start_table(METRICS)

        shown = list(dict.fromkeys(labels))[:_MAX_CURVES]
        curve_of = {label: index for index, label in enumerate(shown)}
        self._curves = np.array([curve_of.get(label, -1) for label in labels])
        self._events = []
        for index, label in enumerate(shown):
            name = f"{index}_{re.sub(r'[^A-Za-z0-9_=.+-]+', ',', label)[:100]}" if label else ""
            place, step = folder / "tensorboard" / name, steps[labels.index(label)]
            self._events.append(EventFile(place, step))

    def start(self, name: str, text: bool = True) -> int:
        """Creates a file or cuts it back, and returns its size."""
        path, wanted = self._folder / name, self._sizes.get(name, 0)
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            if text and file.tell() < wanted:  # someone has shortened it: keep its whole rows
                wanted = path.read_bytes().rfind(b"\n") + 1
            self._sizes[name] = file.truncate(min(file.tell(), wanted))
        return self._sizes[name]

    def start_table(self, name: str) -> None:
        self.start(name)
        with (self._folder / name).open(encoding="utf-8-sig") as file:
            self._columns[name] = next(csv.reader([file.readline()]))

    def start_monitors(self, env: str, started: float, info_keys: Sequence[str]) -> None:
        """Opens Stable-Baselines' Monitor format. `started` is when `t` was 0."""
        self._started = started
        head = f"#{json.dumps({'t_start': started, 'env_id': env})}\n"
        for name in map(self._monitor, range(self._members)):
            if not self.start(name):
                self.append(name, (head + _header(["r", "l", "t", *info_keys])).encode())

    def games(self, games: Iterable[FinishedEpisode]) -> None:
        lines = defaultdict(list)
        for game in sorted(games, key=lambda game: (game.row, game.env)):
            own = [repr(game.episode_return), str(game.length), f"{game.time - self._started:.6f}"]
            lines[game.member].append(",".join([*own, *map(_cell, game.info)]) + "\n")
        for member, rows in lines.items():
            self.append(self._monitor(member), "".join(rows).encode())

    def rows(self, table: str, step: int, members: np.ndarray, values: Columns) -> None:
        """A row for each of `members`, and for TensorBoard the mean of each curve."""
        lines = []
        if not self._columns[table]:
            self._columns[table] = ["step", "member", *values]
            lines.append(_header(self._columns[table]))
        names, absent = self._columns[table][2:], np.full(len(members), math.nan)
        cells = np.stack([values.get(name, absent) for name in names], 1)
        for member, row in zip(members.tolist(), cells.tolist(), strict=True):
            lines.append(f"{step},{member},{','.join(map(_cell, row))}\n")
        self.append(table, "".join(lines).encode())

        curves, prefix = self._curves[members], "eval_" if table == EVALUATIONS else ""
        for curve in np.unique(curves[curves >= 0]):
            self._unflushed.add(curve)
            own = cells[curves == curve]
            totals, counts = np.nansum(own, 0), (~np.isnan(own)).sum(0)
            columns = zip(names, totals.tolist(), counts.tolist(), strict=True)
            self._events[curve].write(step, {prefix + name: x / n for name, x, n in columns if n})

    def env_news(self, step: int, texts: Iterable[str]) -> None:
        """A resume does not cut this file back: what has happened may explain why it was needed."""
        lines = "".join(f"by step {step:,}: {text}\n" for text in texts)
        self.append(ENV_NEWS, lines.encode(errors="backslashreplace"))

    def append(self, name: str, content: bytes) -> None:
        """Keeps no file open: a population can have more than a process may."""
        with (self._folder / name).open("ab") as file:
            file.write(content)
            self._sizes[name] = file.tell()
        self._unsynced.add(name)

    def sizes(self) -> dict[str, int]:
        return dict(self._sizes)

    def sync(self) -> None:
        """Waits until all that has been written is safely on the disk."""
        self.flush_events()
        while self._unsynced:
            files.sync(self._folder / self._unsynced.pop())

    def flush_events(self) -> None:
        while self._unflushed:
            self._events[self._unflushed.pop()].flush()

    def close(self) -> None:
        for writer in self._events:
            writer.close()

    def _monitor(self, member: int) -> str:
        return MONITOR if self._members == 1 else f"{member}.{MONITOR}"


def _cell(x: float) -> str:
    """The shortest text that gives the number back, as a float32 if it is one. NaN is empty."""
    if math.isnan(x):
        return ""
    single = not x.is_integer() and abs(x) < 2**24 and float(np.float32(x)) == x
    return str(np.float32(x) if single else x).removesuffix(".0")


def _header(names: Sequence[str]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(names)
    return text.getvalue()


def read_table(path: Path) -> dict[str, np.ndarray]:
    """The columns of a table that a run may still be writing. An empty cell is NaN."""
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        names, *rows = list(
            filter(None, csv.reader(io.StringIO(text[: text.rfind("\n") + 1])))
        ) or [[]]
        cells = np.array([[float(cell or "nan") for cell in row] for row in rows], float)
        return dict(zip(names, cells.reshape(len(rows), len(names)).T, strict=True))
    except (OSError, ValueError, csv.Error) as error:
        raise UsageError(f"{path} is not a table of numbers as jaxrl writes it: {error}.") from None
