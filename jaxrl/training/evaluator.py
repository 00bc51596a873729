"""Evaluation during training, and each member's best policy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.context import policy_shapes
from jaxrl.core.env import info_columns
from jaxrl.core.keys import Purpose
from jaxrl.core.types import PyTree
from jaxrl.errors import EnvError
from jaxrl.loggers.console import Console
from jaxrl.rollout.episode_stats import mean_of_known
from jaxrl.rollout.episodes import EvalRunner, play
from jaxrl.runtime.interrupts import Guard
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.training.member_group import MemberGroup


class BestPolicyState(NamedTuple):
    """By member, in NumPy. A checkpoint holds it."""

    params: PyTree  # those of the best evaluation; before any, the first ones
    best: Any  # its mean, or -inf
    iteration: Any  # when it was made
    latest: Any  # the mean and deviation of the latest evaluation, or NaN


class Evaluator:
    """Scores a cohort's members in batches, which the processes share between them.

    It uses a copy of the parameters and keys of its own, so it changes nothing of training.
    """

    standing: BestPolicyState

    def __init__(
        self, group: MemberGroup, process_group: ProcessGroup, console: Console, guard: Guard
    ) -> None:
        self._guard = guard
        self.group, self._process_group, self._console = group, process_group, console
        experiment = group.experiment
        self._settings = settings = experiment.run.monitor
        assert experiment.eval_env
        assert settings.eval_envs
        self._player = EvalRunner(
            experiment.eval_env,
            functools.partial(experiment.algorithm.actor.act, greedy=not settings.eval_stochastic),
            experiment.algorithm.actor.initial_carry(),
            policy_shapes(experiment.algorithm),
            num_envs=settings.eval_envs,
            members=group.mesh.share(group.size),
        )
        self._warned: set[str] = set()

    def fresh(self, params: PyTree) -> BestPolicyState:
        size = len(self.group.numbers)
        best, latest = np.full(size, -np.inf, np.float32), np.full((size, 2), np.nan, np.float32)
        return BestPolicyState(params, best, np.zeros(size, np.int32), latest)

    def start(self, saved: BestPolicyState | None) -> None:
        standing = saved or self.fresh(self.group.read(lambda state: state.params))
        self.standing = jax.tree.map(np.array, standing)

    def evaluate(
        self, params: PyTree, give_up: Callable[[], bool]
    ) -> tuple[dict[str, np.ndarray], bool] | None:
        """The columns of `evaluations.csv`, and whether any member has a new best.

        If `give_up` says so in any process, all return None and nothing has changed.
        """
        group, width, process_group = self.group, self._player.members, self._process_group
        size, names = len(group.numbers), ["mean", "std", *info_columns(self._player.env)]
        batches = [
            np.arange(first, first + width).clip(max=size - 1) for first in range(0, size, width)
        ]
        batches = [rows for rows in batches if group.alive[rows].any()]
        roots = self._roots()
        try:
            with self._guard.waiting():
                share = batches[process_group.index :: process_group.count]
                own = [self._play(params, roots, rows, give_up) for rows in share]
        except (InterruptedError, EnvError):  # the fleet keeps the second for the driver
            own = None
        if None in (parts := process_group.all_gather(own)):
            return None
        table = np.full((size, len(names)), np.nan)
        for rows, scores, warnings in (x for part in parts for x in part):
            table[rows] = scores
            for kind in warnings.keys() - self._warned:
                self._console.warn(f"evaluation at step {group.step:,}: {warnings[kind]}")
                self._warned.add(kind)

        now, means = self.standing, table[:, 0].astype(np.float32)
        better = group.alive & (means >= now.best)  # of equal ones, the later has learnt more
        now.latest[group.alive] = table[group.alive, :2]
        now.best[better], now.iteration[better] = means[better], group.iteration
        for kept, new in zip(jax.tree.leaves(now.params), jax.tree.leaves(params), strict=True):
            kept[better] = new[better]
        return dict(zip(names, table.T, strict=True)), bool(better.any())

    def _roots(self) -> np.ndarray:
        group, seed = self.group, self._settings.eval_seed
        if seed is None:
            return keys.derived(group.roots, Purpose.MONITOR, group.iteration)
        return keys.derived(keys.roots([seed]), Purpose.EVALUATE).repeat(len(group.roots), 0)

    def _play(
        self, params: PyTree, roots: np.ndarray, rows: np.ndarray, give_up: Callable[[], bool]
    ) -> list[Any]:
        games, cap = self._settings.eval_episodes, self._settings.eval_max_steps
        assert games
        own = jax.tree.map(lambda x: x[rows], params)
        scores = play(self._player, own, roots[rows], games=games, cap=cap, give_up=give_up)
        table = np.column_stack(
            [scores.returns.mean(1), scores.returns.std(1), mean_of_known(scores.info, 1)]
        )
        warnings = {}
        if scores.cut.any():
            warnings["cut"] = (
                f"a game did not end within eval_max_steps = {cap:,} steps. Such games count with "
                "their score so far."
            )
        for row, cause in scores.faults.items():
            number = self.group.numbers[rows[row]]
            warnings["fault"] = f"{cause}, so the row of member {number} is empty."
        return [rows.tolist(), table.tolist(), warnings]
