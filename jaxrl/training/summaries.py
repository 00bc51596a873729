"""What cohorts have achieved, as rows of metrics, policies and the entries of a summary."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl.core.types import Mean, PyTree
from jaxrl.policy.policy import Policy
from jaxrl.rollout import episode_stats
from jaxrl.storage import files, policy_file
from jaxrl.storage.policy_file import Stack
from jaxrl.training import ranking
from jaxrl.training.member_group import MemberGroup
from jaxrl.training.population import Population
from jaxrl.training.step import MetricSums, describe_fault


def window_means(sums: MetricSums, told: Sequence[str]) -> dict[str, np.ndarray]:
    """The columns of `metrics.csv` for members along the leading axis. NaN is an empty cell.

    `told` names the entries of the games' info.
    """
    iterations, tally, metrics = jax.tree.map(np.float32, sums)
    games, score, length, info, info_games = tally
    means = {name: x if isinstance(x, Mean) else Mean(x, iterations) for name, x in metrics.items()}
    with np.errstate(invalid="ignore"):
        return {
            "episode_return": score / games,
            "episode_length": length / games,
            "episodes": games,
            **{name: np.divide(*mean) for name, mean in means.items()},
            **{name: info[:, i] / info_games[:, i] for i, name in enumerate(told)},
        }


def typical_return(groups: Sequence[MemberGroup]) -> float | None:
    """The median over the members that have finished a game."""
    return median([episode_stats.recent_mean(group.stats.recent) for group in groups])


def median(parts: Sequence[np.ndarray]) -> float | None:
    """That of all the values but NaN, if there are any."""
    values = np.concatenate([np.zeros(0), *parts])
    return None if np.isnan(values).all() else float(np.nanmedian(values))


def describe_evaluations(members: Sequence[dict[str, Any]], goal: float | None) -> Iterator[str]:
    """Lines on the members of a summary."""
    if bests := {number: x["best"] for number, x in enumerate(members) if "best" in x}:
        number = max(bests, key=lambda number: bests[number]["mean"])
        who = f" by member {number}" if len(members) > 1 else ""
        yield f"best evaluation: {bests[number]['mean']:.7g}{who} at step {bests[number]['step']:,}"
    if goal is not None:
        arrived = sum("reached_stop_return" in member for member in members)
        who = f" by {arrived:,} of {len(members):,} members" if len(members) > 1 else ""
        final = f"reached{who}, which is final; init_from trains on from a policy"
        yield f"stop_return = {goal:.15g} is {final if arrived else 'not reached'}"


class Results:
    """Every member's policy and score. `params` is by cohort, and `bests` by member."""

    def __init__(
        self,
        population: Population,
        groups: Sequence[MemberGroup],
        params: Sequence[PyTree],
        bests: Mapping[int, Any],
    ) -> None:
        self.step = step = max(group.step for group in groups)
        self._members = population.members
        self._descriptions = [member.experiment.description for member in population.members]
        self._stacks = [Stack(c.numbers, own) for c, own in zip(groups, params, strict=True)]
        goal = population.run.monitor.stop_return
        entries: dict[int, dict[str, Any]] = {}
        for group, stack in zip(groups, self._stacks, strict=True):
            means, arrays = episode_stats.recent_mean(group.stats.recent), files.named(stack.params)
            for row, number in enumerate(group.numbers):
                member, mean = population.members[number], float(means[row])
                entry = entries[number] = {
                    "seed": member.seed,
                    "settings": member.settings,
                    "mean_return": None if math.isnan(mean) else mean,
                    "params_sha256": files.sha256({n: x[row] for n, x in arrays.items()}),
                }
                steps = int(group.stats.iteration[row]) * group.experiment.steps_per_iteration
                if steps != step or goal is not None:
                    entry["steps"] = steps
                if cause := describe_fault(group.stats.status[row]):
                    entry["diverged"] = cause
                if number in bests:
                    entry["best"] = bests[number]
                if group.halted[row]:
                    entry["reached_stop_return"] = True
        self.members = [entries[number] for number in range(len(entries))]
        self.ranking = ranking.rank(self.members, len(population.seeds), goal)
        self._best: int = self.ranking[0]["best_member"]

    def best_policy(self) -> Policy:
        stack = next(stack for stack in self._stacks if self._best in stack.members)
        row = stack.members.index(self._best)
        params = jax.device_put(jax.tree.map(lambda x: np.array(x[row]), stack.params))
        return self._members[self._best].experiment.policy(params)

    def save_policies(self, folder: Path) -> None:
        file = folder / policy_file.FILE_NAME
        policy_file.save(file, self._stacks, self._descriptions, self._best)
