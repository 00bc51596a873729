"""Reads the final score of each seed, and names the seeds that are missing, failed or unequal."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxrl.config import parsers
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.planning import population
from jaxrl.reports import curves, outside, scales
from jaxrl.reports.curves import Logs, Series
from jaxrl.reports.names import Names
from jaxrl.reports.runs import Group
from jaxrl.storage import run_dir

COLUMNS = ["algo", "env", "seed", "score", "normalized", "steps", "status", "run", "member"]
_RECENT_EPISODES = 100
_CONSEQUENCES = {
    "missing": "without a score",
    "diverged": "counted with the env's lowest score, or a random policy's if that is lower",
    "unfinished": "counted with the latest score",
}

Row = dict[str, Any]


class RunResults:
    """What the members of one run have logged of `metric`, by their numbers.

    Attributes:
        series: The series of each member, against "steps" and against "time".
    """

    def __init__(self, path: Path, metric: str) -> None:
        logs = Logs.read(path)
        self.series = {x: curves.read_members(logs, metric, x) for x in ("steps", "time")}
        self._summary = _read_summary(path / run_dir.SUMMARY)
        self._training = curves.read_members(logs, "episode_return", "steps")
        self._evaluations = curves.read_members(logs, "eval_mean", "steps")
        self._episodes = (
            None if metric == "eval_mean" else curves.read_members(logs, "episodes", "steps")
        )

    def row(self, number: int, budget: float) -> Row:
        """Returns a member's score, its steps and status, and the `first` return that it logged."""
        entry = self._summary.get(number, {})
        series = self.series["steps"].get(number)
        row: Row = {"status": "missing"}
        if series:
            score, steps = series.y[-1], series.x[-1]
            if self._episodes:
                score, steps = _recent_mean(series, self._episodes[number])
            is_done = steps >= budget or budget == math.inf or "reached_stop_return" in entry
            row = {"score": score, "steps": steps, "status": "done" if is_done else "unfinished"}
        if "diverged" in entry or entry.get("eval_return", 0) is None:
            row["status"] = "diverged"
        evaluated = self._evaluations.get(number)
        earliest = evaluated if evaluated and evaluated.x[0] == 0 else self._training.get(number)
        return row | {"first": earliest.y[0] if earliest else math.nan}


def _recent_mean(returns: Series, episodes: Series) -> tuple[float, float]:
    """Returns the mean of the latest 100 or more training episodes, and the last logged step."""
    counts = episodes.y[np.isin(episodes.x, returns.x)][::-1]
    rows = counts.cumsum().searchsorted(_RECENT_EPISODES) + 1
    return np.average(returns.y[::-1][:rows], weights=counts[:rows]), episodes.x[-1]


def _read_summary(file: Path) -> dict[int, Row]:
    try:
        members = json.loads(file.read_bytes())["members"] if file.exists() else []
        return dict(enumerate(map(dict, members)))
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(f"{file} is not a summary as jaxrl writes it.") from None


def of_runs(names: Names, results: Mapping[Path, RunResults]) -> Iterator[Row]:
    """Yields a row for each seed of each group. A run without `results` is missing."""
    for group, name in names.items():
        head = {"algo": name, "env": group.env, "status": "missing"}
        yield from (head | {"seed": seed} for seed in group.missing)
        for seed, (run, number) in group.members.items():
            row = results[run].row(number, _budget(group)) if run in results else {}
            yield head | {"seed": seed, "run": str(run), "member": number} | row


def _budget(group: Group) -> float:
    return (group.defaults | group.config)["steps"]


def of_baselines(path: Path, names: Names, notes: list[str]) -> list[Row]:
    """Returns a row for each score in a file of baselines."""
    rows = outside.read_rows(path, ["algo", "env"], ["score"], optional=["seed"])
    env_of = scales.match_envs({x["env"] for x in rows}, {x.env for x in names}, path, notes)
    trained = set(names.values())
    errors = ErrorCollector()
    found: dict[tuple[str, str, int | None], Row] = {}
    for row in (row for row in rows if row["env"] in env_of):
        with errors.noted(f"{path}, line {row['line']}: "):
            try:
                seed = parsers.count(row["seed"]) if row["seed"] else None
            except ValueError:
                raise UsageError(
                    f"seed = {row['seed']!r:.50}: it must be a whole number."
                ) from None
            algo = f"{row['algo']} ({path.stem})" if row["algo"] in trained else row["algo"]
            env = env_of[row["env"]]
            if (algo, env, seed) in found:
                raise UsageError(f"{algo} has a score on {env} already. Give each its own seed.")
            status = "missing" if row["score"] is None else "baseline"
            found[algo, env, seed] = row | {
                "algo": algo,
                "env": env,
                "seed": seed,
                "status": status,
            }
    errors.raise_if_any()
    return list(found.values())


def as_table(rows: list[Row]) -> pd.DataFrame:
    """Returns the rows with all `COLUMNS`, and with the `first` return of each seed."""
    kinds = dict.fromkeys(["seed", "steps", "member"], "Int64") | {"score": float, "first": float}
    return pd.DataFrame(rows, columns=[*COLUMNS, "first"]).astype(kinds)


def describe_flaws(scores: pd.DataFrame, names: Names) -> Iterator[str]:
    """Yields a sentence for each way in which the runs fall short of a fair comparison."""
    for status, consequence in _CONSEQUENCES.items():
        flawed = scores[scores.status == status]
        for (algo, env), rows in flawed.groupby(["algo", "env"], sort=False):
            seeds = [str(x) for x in rows.seed.dropna()]
            which = f" (seed{'s' * (len(seeds) > 1)} {', '.join(seeds)})" if seeds else ""
            yield f"{status.capitalize()}: {algo} on {env}{which}, {consequence}."
    for algo, rows in scores.groupby("algo", sort=False):
        if lacking := sorted(set(scores.env) - set(rows.env)):
            yield f"Missing: {algo} has nothing on {', '.join(lacking)}."

    run = {group: name for group, name in names.items() if group.members}
    counts = scores[scores.algo.isin(names.values())].groupby(["algo", "env"]).score.count()
    if len(counts := counts[counts > 0]) and len(odd := counts[counts != counts.mode().max()]):
        others = "; ".join(f"{algo} on {env} has {n:,}" for (algo, env), n in odd.items())
        yield f"Unequal seeds: most have {counts.mode().max():,}, but {others}."
    for env in sorted({group.env for group in run}):
        rivals = {name: group for group, name in run.items() if group.env == env}
        budgets = {name: f"{_budget(x):,} steps" for name, x in rivals.items()}
        tasks = {name: population.label(x.task) or "the defaults" for name, x in rivals.items()}
        for what, values in (("budgets", budgets), ("env options", tasks)):
            if len(set(values.values())) > 1:
                each = "; ".join(f"{name} has {x}" for name, x in sorted(values.items()))
                yield f"Unequal {what} on {env}: {each}."
    for algo in sorted({group.algo for group in run}):
        if variants := sorted({name for x, name in run.items() if x.algo == algo} - {algo}):
            yield (
                f"Runs of {algo} that differ in their settings, or repeat a seed, are kept "
                f"apart: {'; '.join(variants)}."
            )
