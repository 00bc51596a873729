"""The interface through which a run reports its metrics. See docs/extending-loggers.md."""

import abc
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

Table = Literal["train", "eval", "episodes"]
Columns = Mapping[str, np.ndarray]
# A dashboard shows these tables side by side, with a prefix before the names of their columns.
PREFIXES = {"train": "", "eval": "eval_"}


@dataclass(frozen=True)
class MemberInfo:
    """One member of a run, which is one seed with one choice of the swept settings.

    Attributes:
        seed: The member's seed.
        settings: The values of the swept settings, as JSON values. It is empty without a sweep.
        label: The same as text, such as "lr=0.001 hidden=64x64", or "" without a sweep.
        start_step: The env steps that the member had taken when the run was started or resumed.
    """

    seed: int
    settings: dict[str, Any]
    label: str
    start_step: int


@dataclass(frozen=True)
class RunInfo:
    """What a logger is told about a run when it starts or resumes.

    Attributes:
        path: The run's folder, which exists.
        config: The contents of `config.toml` as JSON values: "algo", "env" and every setting.
        members: The members, in the order of their numbers. A plain run has one.
        tables: The tables that this run writes.
        info_columns: The names of the columns that come from the env, which every table has.
        start_time: The time, by `time.time`, at which the column "seconds" was 0. For a resumed
            run it is as if there had been no pause.
        resumed_at: The step of the checkpoint that the run resumes from, or None if it starts from
            the beginning. Rows after that step may already have been written, and will come again.
        state: What this logger's `state` returned for that checkpoint, or None.
    """

    path: Path
    config: dict[str, Any]
    members: tuple[MemberInfo, ...]
    tables: tuple[Table, ...]
    info_columns: tuple[str, ...]
    start_time: float
    resumed_at: int | None = None
    state: Any = None


@dataclass(frozen=True)
class Progress:
    """How far a run has come.

    Attributes:
        step: The env steps that each member has taken.
        total_steps: Each member's budget, or None if it is endless.
        steps_per_second: The rate of all members together, or None before the first iteration.
        episode_return: The mean return of a member's latest 100 or more episodes, as the median
            over members. It is None until an episode has ended.
        eval_return: The median over members of the latest evaluation, or None before the first.
    """

    step: int
    total_steps: int | None
    steps_per_second: float | None
    episode_return: float | None
    eval_return: float | None


class Logger(abc.ABC):
    """Receives the metrics of a run. Subclass it, and define `write` and any other methods.

    Give it to a run as `loggers=[Mine()]` or `--loggers file.py:Mine`. In a run with several
    processes, only the first calls it. Training waits for each call.
    """

    def start(self, run: RunInfo) -> None:  # noqa: B027
        """Prepares to write. It is called once, before any other method."""

    @abc.abstractmethod
    def write(self, table: Table, step: int, members: np.ndarray, columns: Columns) -> None:
        """Writes R rows of one table.

        Args:
            table: "train" has a row for each member every `log_every` steps, with the columns of
                `metrics.csv`. "eval" has one after each evaluation, with the columns of
                `evaluations.csv`. "episodes" has one for each episode that ends in an env on the
                host, with "episode_return", "episode_length", "seconds" and the info columns.
            step: The env steps that each of these members has taken.
            members: The number of each row's member, `[R]`. It may leave members out, and in
                "episodes" it may repeat them.
            columns: A float array `[R]` for each column. NaN is a missing value.
        """

    def progress(self, progress: Progress) -> None:  # noqa: B027
        """Shows how far the run has come. It is called at most about four times a second."""

    def state(self) -> Any:
        """Returns JSON values for a checkpoint to keep. A resume gives them back to `start`."""
        return None

    def flush(self) -> None:  # noqa: B027
        """Stores all rows so far safely. It is called just before each checkpoint is written."""

    def finish(self, summary: dict[str, Any]) -> None:  # noqa: B027
        """Receives the contents of `summary.json`, once the run has ended or stopped and saved."""

    def close(self) -> None:  # noqa: B027
        """Frees whatever `start` opened. It is called last, however the run ends."""
