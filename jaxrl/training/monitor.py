"""Evaluation during training, and each member's best policy."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import keys
from jaxrl.collect.play import Player, play
from jaxrl.collect.scores import mean_of_known
from jaxrl.errors import EnvError
from jaxrl.keys import Purpose
from jaxrl.training.cohort import Cohort
from jaxrl.training.console import Console
from jaxrl.training.hosts import Hosts
from jaxrl.training.interrupts import Guard
from jaxrl.types import PyTree, acting_shapes, info_columns


class Standing(NamedTuple):
    """By member, in NumPy. A checkpoint holds it."""

    params: PyTree  # those of the best evaluation; before any, the first ones
    best: Any  # its mean, or -inf
    iteration: Any  # when it was made
    latest: Any  # the mean and deviation of the latest evaluation, or NaN


class Monitor:
    """Scores a cohort's members in batches, which the processes share between them.

    It uses a copy of the parameters and keys of its own, so it changes nothing of training.
    """

    standing: Standing

    def __init__(self, cohort: Cohort, hosts: Hosts, console: Console, guard: Guard) -> None:
        self._guard = guard
        self.cohort, self._hosts, self._console = cohort, hosts, console
        plan = cohort.plan
        self._settings = settings = plan.run.monitor
        assert plan.eval_env
        assert settings.eval_envs
        self._player = Player(
            plan.eval_env,
            functools.partial(plan.agent.behavior.act, greedy=not settings.eval_stochastic),
            plan.agent.behavior.initial_carry(),
            acting_shapes(plan.agent),
            num_envs=settings.eval_envs,
            members=cohort.layout.share(cohort.size),
        )
        self._warned: set[str] = set()

    def fresh(self, params: PyTree) -> Standing:
        size = len(self.cohort.numbers)
        best, latest = np.full(size, -np.inf, np.float32), np.full((size, 2), np.nan, np.float32)
        return Standing(params, best, np.zeros(size, np.int32), latest)

    def start(self, saved: Standing | None) -> None:
        standing = saved or self.fresh(self.cohort.read(lambda state: state.params))
        self.standing = jax.tree.map(np.array, standing)

    def evaluate(
        self, params: PyTree, give_up: Callable[[], bool]
    ) -> tuple[dict[str, np.ndarray], bool] | None:
        """The columns of `evaluations.csv`, and whether any member has a new best.

        If `give_up` says so in any process, all return None and nothing has changed.
        """
        cohort, width, hosts = self.cohort, self._player.members, self._hosts
        size, names = len(cohort.numbers), ["mean", "std", *info_columns(self._player.env)]
        batches = [
            np.arange(first, first + width).clip(max=size - 1) for first in range(0, size, width)
        ]
        batches = [rows for rows in batches if cohort.alive[rows].any()]
        roots = self._roots()
        try:
            with self._guard.waiting():
                share = batches[hosts.index :: hosts.count]
                own = [self._play(params, roots, rows, give_up) for rows in share]
        except (InterruptedError, EnvError):  # the fleet keeps the second for the driver
            own = None
        if None in (parts := hosts.exchange(own)):
            return None
        table = np.full((size, len(names)), np.nan)
        for rows, scores, warnings in (x for part in parts for x in part):
            table[rows] = scores
            for kind in warnings.keys() - self._warned:
                self._console.warn(f"evaluation at step {cohort.step:,}: {warnings[kind]}")
                self._warned.add(kind)

        now, means = self.standing, table[:, 0].astype(np.float32)
        better = cohort.alive & (means >= now.best)  # of equal ones, the later has learnt more
        now.latest[cohort.alive] = table[cohort.alive, :2]
        now.best[better], now.iteration[better] = means[better], cohort.iteration
        for kept, new in zip(jax.tree.leaves(now.params), jax.tree.leaves(params), strict=True):
            kept[better] = new[better]
        return dict(zip(names, table.T, strict=True)), bool(better.any())

    def _roots(self) -> np.ndarray:
        cohort, seed = self.cohort, self._settings.eval_seed
        if seed is None:
            return keys.derived(cohort.roots, Purpose.MONITOR, cohort.iteration)
        return keys.derived(keys.roots([seed]), Purpose.EVALUATE).repeat(len(cohort.roots), 0)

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
            number = self.cohort.numbers[rows[row]]
            warnings["fault"] = f"{cause}, so the row of member {number} is empty."
        return [rows.tolist(), table.tolist(), warnings]
