"""Ranks a study's trials, and writes their table and the plot of which settings mattered."""

import csv
import io
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from jaxrl.errors import masked_values
from jaxrl.loggers.csv import as_plain_text
from jaxrl.reports.plot import new_figure, save_figure
from jaxrl.spaces import ceil_div
from jaxrl.storage import files
from jaxrl.training.ranking import aligned
from jaxrl.tuning import store
from jaxrl.tuning.record import Record
from jaxrl.tuning.search import standing
from jaxrl.tuning.space import Choices, SearchSpace

TABLE = "trials.csv"
PLOT = "importance.png"
_SHOWN = 10
_COLUMNS = 3
_STATES = {
    TrialState.COMPLETE: "complete",
    TrialState.PRUNED: "pruned",
    TrialState.FAIL: "failed",
}

Row = dict[str, Any]


def rank(
    study: optuna.Study, record: Record, leaders: Sequence[int], space: SearchSpace
) -> list[Row]:
    """Returns a row for each finished trial: the leaders, then the complete, pruned and failed.

    Leaders go by their mean return on the new seeds. One that has diverged on a seed has none.
    """
    stored = study.user_attrs
    ranked = []
    for trial in (x for x in store.counted_trials(study) if x.state in _STATES):
        runs = stored[store.RETRAINED.format(trial.number)] if trial.number in leaders else []
        curves = [run["scores"] for run in runs]
        again = (-math.inf, -math.inf)
        if curves and all(curves):
            again = (statistics.fmean(x[-1] for x in curves), sum(map(statistics.fmean, curves)))
        has_score = trial.state != TrialState.FAIL
        row = {
            "trial": trial.number,
            "state": _STATES[trial.state],
            "new_seeds_mean": again[0] if math.isfinite(again[0]) else None,
            "new_seeds": " ".join(f"{x[-1]:.7g}" if x else "diverged" for x in curves) or None,
            "score": standing(trial)[0] if has_score else None,
            "steps": trial.last_step and record.from_optuna(trial.last_step),
            **{name: masked_values(trial.params.get(name)) for name in space},
            "failure": trial.user_attrs.get(store.CAUSE),
        }
        own = standing(trial) if has_score else (-math.inf,)
        ranked.append(((again, trial.state == TrialState.COMPLETE, own), row))
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    return [{"rank": place} | row for place, (_, row) in enumerate(ranked, 1)]


def as_text(ranking: Sequence[Row], space: SearchSpace) -> str:
    """Returns the top of the ranking, for a terminal."""

    def cell(value: Any, digits: int = 7) -> str:
        return (
            f"{value:.{digits}g}"
            if isinstance(value, float)
            else "-"
            if value is None
            else str(value)
        )

    lines = [["rank", "trial", "new seeds", "each seed", "trial's score", "settings"]]
    for row in ranking[:_SHOWN]:
        settings = " ".join(f"{name}={cell(row[name], 3)}" for name in space)
        state = "" if row["state"] == "complete" else f" ({row['state']})"
        scores = (cell(row[name]) for name in ("new_seeds_mean", "new_seeds", "score"))
        lines.append([str(row["rank"]), str(row["trial"]), *scores, settings + state])
    return "\n".join(aligned(lines))


def write_table(folder: Path, ranking: Sequence[Row], space: SearchSpace) -> None:
    """Writes the ranking as CSV."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(ranking[0]), lineterminator="\n")
    writer.writeheader()
    for row in ranking:
        writer.writerow(row | {name: as_plain_text(row[name]) for name in (*space, "failure")})
    files.write_whole(folder / TABLE, text.getvalue().encode())


def importances(study: optuna.Study) -> dict[str, float]:
    """Returns how much each setting decides the score, as shares that add up to 1.

    Optuna would leave out the pruned and the failed trials, which are the best evidence of what is
    bad. Here a pruned one counts with its last score, and a failed one with the lowest of all.
    """
    trials = [x for x in store.counted_trials(study) if x.state in _STATES]
    scores = {x.number: standing(x) for x in trials if x.state != TrialState.FAIL}
    if len(set(scores.values())) < 2:
        return {}
    lowest = min(scores.values())
    places = {score: place for place, score in enumerate(sorted(set(scores.values())))}
    whole = optuna.create_study(direction="maximize")
    whole.add_trials(_completed(x, places[scores.get(x.number, lowest)]) for x in trials)
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
    return optuna.importance.get_param_importances(whole, evaluator=evaluator)


def write_plot(
    folder: Path, ranking: Sequence[Row], space: SearchSpace, shares: dict[str, float]
) -> None:
    """Draws each setting's importance, and the trials' scores against its values."""
    names = sorted(space, key=lambda name: -shares.get(name, 0))
    columns = min(_COLUMNS, len(names) + 1)
    rows = ceil_div(len(names) + 1, columns)
    figure = new_figure(4 * columns, 3 * rows)
    figure.set_layout_engine("constrained")
    bars = figure.add_subplot(rows, columns, 1)
    bars.barh(range(len(names)), [shares.get(name, 0) for name in names])
    bars.set_yticks(range(len(names)), names, parse_math=False)
    bars.set_xlabel("importance (PED-ANOVA)" if shares else "importance: no two scores differ")
    bars.invert_yaxis()
    lowest = min((row["score"] for row in ranking if row["score"] is not None), default=0)
    for place, name in enumerate(names, 2):
        axes = figure.add_subplot(rows, columns, place)
        own = space[name]
        choices = list(own.by_text) if isinstance(own, Choices) else []
        for state, marker in zip(_STATES.values(), "o.x", strict=True):
            shown = [row for row in ranking if row["state"] == state]
            x = [choices.index(row[name]) if choices else row[name] for row in shown]
            y = [lowest if row["score"] is None else row["score"] for row in shown]
            axes.scatter(x, y, marker=marker, alpha=0.7, label=state)
        if isinstance(own, Choices):
            axes.set_xticks(range(len(choices)), choices, parse_math=False)
        elif own.log:
            axes.set_xscale("log")
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel("return")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3)
    save_figure(figure, folder / PLOT)


def _completed(trial: FrozenTrial, value: float) -> FrozenTrial:
    return optuna.trial.create_trial(
        params=trial.params, distributions=trial.distributions, value=value
    )
