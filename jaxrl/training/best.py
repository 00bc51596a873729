"""Each member's best policy in the run's folder, which may be ahead of the latest checkpoint."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.errors import UsageError
from jaxrl.loggers import logs
from jaxrl.storage import files, policy_file
from jaxrl.storage.policy_file import Stack
from jaxrl.training.evaluator import BestPolicyState
from jaxrl.training.member_group import MemberGroup

FORMAT_VERSION = 1
_SCORES = "best.json"
Scores = dict[int, dict[str, Any]]  # the step and the mean of each member's best evaluation
Standings = Sequence[tuple[MemberGroup, BestPolicyState]]


def scores(standings: Standings) -> Scores:
    found: Scores = {}
    for group, now in standings:
        rows = zip(group.numbers, now.best.tolist(), now.iteration.tolist(), strict=True)
        found |= {
            n: {"step": when * group.experiment.steps_per_iteration, "mean": x}
            for n, x, when in rows
            if when
        }
    return dict(sorted(found.items()))


def save(folder: Path, standings: Standings, descriptions: Sequence[str]) -> None:
    if not (found := scores(standings)):
        return
    stacks = [Stack(group.numbers, now.params) for group, now in standings]
    default = max(found, key=lambda number: found[number]["mean"])
    absent = [number for number in range(len(descriptions)) if number not in found]
    policy_file.save(folder / policy_file.BEST, stacks, descriptions, default, absent)
    _save_scores(folder, found)


def recover(folder: Path, standings: Standings, descriptions: Sequence[str]) -> None:
    """Takes into the standings the better policies that were found after their checkpoint.

    If the folder's policies are missing or damaged, it writes them anew from the standings.
    """
    try:
        stored = policy_file.read(folder, best=True)
    except UsageError:
        save(folder, standings, descriptions)
        return
    found = _read_scores(folder)
    for group, now in standings:
        for row, number in enumerate(group.numbers):
            if number in found and number not in stored.absent:
                step, mean = found[number]
                iteration = step // group.experiment.steps_per_iteration
                if iteration != now.iteration[row] and np.float32(mean) >= now.best[row]:
                    _take_params(now, row, stored, number)
                    now.best[row], now.iteration[row] = mean, iteration
    _save_scores(folder, scores(standings))


def _take_params(
    now: BestPolicyState, row: int, stored: policy_file.PolicyFile, number: int
) -> None:
    like = jax.tree.map(lambda x: x[row], now.params)
    params = files.from_named(stored.arrays(number), like, stored.file)
    for kept, new in zip(jax.tree.leaves(now.params), jax.tree.leaves(params), strict=True):
        kept[row] = new


def _save_scores(folder: Path, found: Scores) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, "members": found})
    files.write_whole(folder / _SCORES, f"{text}\n".encode())


def _read_scores(folder: Path) -> dict[int, tuple[int, float]]:
    """Without a sound file of scores, the evaluations tell them, until a resume cuts that table."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        members = json.loads((folder / _SCORES).read_bytes())["members"]
        return {int(number): (int(x["step"]), float(x["mean"])) for number, x in members.items()}
    table = logs.read_table(folder / logs.EVALUATIONS)
    rows = zip(*(table.get(name, ()) for name in ("mean", "step", "member")), strict=False)
    ranked = sorted(row for row in rows if np.isfinite(row).all())
    return {int(number): (int(step), mean) for mean, step, number in ranked}
