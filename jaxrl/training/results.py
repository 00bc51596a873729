"""What cohorts have achieved, as rows of metrics, policies and the entries of a summary."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.collect import scores
from jaxrl.runs import files, policy_file
from jaxrl.runs.policy import Policy
from jaxrl.runs.policy_file import Stack
from jaxrl.training import ranking
from jaxrl.training.cohort import Cohort
from jaxrl.training.iteration import Window, describe_fault
from jaxrl.training.population import Population


def window_means(window: Window) -> dict[str, np.ndarray]:
    """The columns of `metrics.csv` for members along the leading axis. NaN is an empty cell."""
    iterations, (games, score, length), metrics = jax.tree.map(np.float32, window)
    with np.errstate(invalid="ignore"):
        return {
            "episode_return": score / games,
            "episode_length": length / games,
            "episodes": games,
            **{name: total / iterations for name, total in metrics.items()},
        }


def typical_return(cohorts: Sequence[Cohort]) -> float | None:
    """The median over the members that have finished a game."""
    means = np.concatenate([scores.recent_mean(cohort.report.recent) for cohort in cohorts])
    return None if np.isnan(means).all() else float(np.nanmedian(means))


class Results:
    """Every member's policy and score. Every process must make one, since it reads the devices."""

    def __init__(self, population: Population, cohorts: Sequence[Cohort], step: int) -> None:
        self._descriptions = [member.plan.description for member in population.members]
        self._stacks = [Stack(c.numbers, c.read(lambda state: state.params)) for c in cohorts]
        entries: dict[int, dict[str, Any]] = {}
        for cohort, stack in zip(cohorts, self._stacks, strict=True):
            means, arrays = scores.recent_mean(cohort.report.recent), files.named(stack.params)
            for row, number in enumerate(cohort.numbers):
                member, mean = population.members[number], float(means[row])
                entry = entries[number] = {
                    "seed": member.seed,
                    "settings": member.settings,
                    "mean_return": None if math.isnan(mean) else mean,
                    "params_sha256": policy_file.sha256({n: x[row] for n, x in arrays.items()}),
                }
                if (steps := int(cohort.report.iteration[row]) * cohort.plan.batch) != step:
                    entry["steps"] = steps
                if cause := describe_fault(cohort.report.fault[row]):
                    entry["diverged"] = cause
        self.members = [entries[number] for number in range(len(entries))]
        self.ranking = ranking.rank(self.members, len(population.seeds))
        self._best: int = self.ranking[0]["best_member"]

    def best_policy(self) -> Policy:
        stack = next(stack for stack in self._stacks if self._best in stack.members)
        row = stack.members.index(self._best)
        params = jax.device_put(jax.tree.map(lambda x: np.array(x[row]), stack.params))
        return Policy(params, self._descriptions[self._best])

    def save_policies(self, folder: Path) -> None:
        file = folder / policy_file.FILE_NAME
        policy_file.save(file, self._stacks, self._descriptions, self._best)
