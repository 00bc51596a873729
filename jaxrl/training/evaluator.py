"""Evaluates the members during training, and keeps each one's best policy."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core import keys
from jaxrl.core.algorithm import policy_shapes
from jaxrl.core.env import info_columns
from jaxrl.core.keys import Purpose
from jaxrl.core.types import PyTree
from jaxrl.engine.member_group import MemberGroup
from jaxrl.engine.programs import Programs
from jaxrl.errors import EnvError
from jaxrl.loggers.console import Console
from jaxrl.rollout.episode_stats import mean_of_known
from jaxrl.rollout.episodes import EvalRunner, run_episodes
from jaxrl.runtime.multihost import ProcessGroup


class BestPolicyState(NamedTuple):
    """The best policy of each of M members, in NumPy. A checkpoint stores these fields by name."""

    params: PyTree  # [M, ...]: the parameters at the best evaluation, or else the initial ones
    best: Any  # [M]: the mean return of that evaluation, or -inf
    iteration: Any  # [M]: when it was made, or 0
    latest: Any  # [M, 2]: the mean and standard deviation of the latest evaluation, or NaN


class EvalResult(NamedTuple):
    """One evaluation of a group's M members."""

    columns: dict[str, np.ndarray]  # [M] each: the columns of `evaluations.csv`
    improved: bool  # Whether any member has a new best policy.


class _BatchResult(NamedTuple):
    """The results of one batch of members, as JSON values that processes can exchange."""

    members: list[int]
    rows: list[list[float]]
    warnings: dict[str, str]  # By topic, so that each topic is warned of once.


def compile_runner(programs: Programs) -> EvalRunner:
    """Compiles the programs that evaluate what these train."""
    experiment = programs.experiment
    settings = experiment.run.evaluation
    assert experiment.eval_env
    assert settings.eval_envs
    actor = experiment.algorithm.actor
    return EvalRunner(
        experiment.eval_env,
        functools.partial(actor.act, greedy=not settings.eval_stochastic),
        actor.initial_carry(),
        policy_shapes(experiment.algorithm),
        num_envs=settings.eval_envs,
        members=programs.mesh.share(programs.size),
        env_params=experiment.eval_env_params,
    )


def no_best_yet(params: PyTree, size: int) -> BestPolicyState:
    """Returns the state before any evaluation, for `size` members with these parameters."""
    return BestPolicyState(
        params=params,
        best=np.full(size, -np.inf, np.float32),
        iteration=np.zeros(size, np.int32),
        latest=np.full((size, 2), np.nan, np.float32),
    )


class Evaluator:
    """Evaluates a group's members in batches, which the processes share between them.

    It has its own keys and works on a copy of the parameters, so it does not affect training,
    unless the two take turns on one env. Every process must make the same calls.

    Args:
        group: The members.
        runner: What `compile_runner` returns for their programs.
        process_group: The processes of the run.
        console: Receives the progress of long evaluations, and warnings.
        saved: The `state` of a checkpoint, if the group goes on from one.
    """

    def __init__(
        self,
        group: MemberGroup,
        runner: EvalRunner,
        process_group: ProcessGroup,
        console: Console,
        saved: BestPolicyState | None = None,
    ) -> None:
        self.group = group
        self._runner = runner
        self._process_group = process_group
        self._console = console
        self._warned: set[str] = set()
        self._settings = group.experiment.run.evaluation
        state = saved or no_best_yet(group.read(lambda state: state.params), len(group.numbers))
        self.state: BestPolicyState = jax.tree.map(np.array, state)

    @property
    def is_due_at_start(self) -> bool:
        """Whether the evaluation that `eval_at_start` asks for is still to be made."""
        is_first = self.group.iteration == 0 and bool(np.isnan(self.state.latest).all())
        return self._settings.eval_at_start and is_first

    def evaluate(
        self, should_stop: Callable[[], bool], waiting: Callable[[], AbstractContextManager[Any]]
    ) -> EvalResult | None:
        """Evaluates the members that are still training, and updates `state`.

        Args:
            should_stop: It is called before each rollout.
            waiting: Makes the context in which the episodes run.

        Returns:
            The result, or None if `should_stop` returned True or an env failed in any process.
            In that case `state` has not changed.
        """
        params = self.group.read(lambda state: state.params)
        with waiting():
            results = self._run_own_batches(params, should_stop)
        by_process = self._process_group.all_gather(results)
        if None in by_process:
            return None
        names = ["mean", "std", *info_columns(self._runner.env)]
        table = np.full((len(self.group.numbers), len(names)), np.nan)
        for batch in (_BatchResult(*fields) for part in by_process for fields in part):
            table[batch.members] = batch.rows
            for topic in batch.warnings.keys() - self._warned:
                text = batch.warnings[topic]
                self._console.warn(f"evaluation at step {self.group.step:,}: {text}")
                self._warned.add(topic)
        improved = self._update_state(params, table)
        return EvalResult(dict(zip(names, table.T, strict=True)), improved)

    def _update_state(self, params: PyTree, table: np.ndarray) -> bool:
        state = self.state
        alive = self.group.alive
        means = table[:, 0].astype(np.float32)
        better = alive & (means >= state.best)  # Of equal policies, the later has learnt more.
        better &= self.group.iteration > 0
        state.latest[alive] = table[alive, :2]
        state.best[better] = means[better]
        state.iteration[better] = self.group.iteration
        for kept, new in zip(jax.tree.leaves(state.params), jax.tree.leaves(params), strict=True):
            kept[better] = new[better]
        return bool(better.any())

    def _run_own_batches(
        self, params: PyTree, should_stop: Callable[[], bool]
    ) -> list[_BatchResult] | None:
        size = len(self.group.numbers)
        batch_size = self._runner.members
        # Copies of the last member fill up the last batch.
        starts = range(0, size, batch_size)
        batches = [np.arange(start, start + batch_size).clip(max=size - 1) for start in starts]
        batches = [members for members in batches if self.group.alive[members].any()]
        local = batches[self._process_group.index :: self._process_group.count]
        roots = self._roots()
        try:
            with self.group.lending_envs():
                return [self._run_batch(params, roots, members, should_stop) for members in local]
        except (InterruptedError, EnvError):  # `EnvResources` keeps an env's error for later.
            return None

    def _roots(self) -> np.ndarray:
        roots = self.group.roots
        seed = self._settings.eval_seed
        if seed is None:
            return keys.derived(roots, Purpose.MONITOR, self.group.iteration)
        return keys.derived(keys.roots([seed]), Purpose.EVALUATE).repeat(len(roots), 0)

    def _run_batch(
        self,
        params: PyTree,
        roots: np.ndarray,
        members: np.ndarray,
        should_stop: Callable[[], bool],
    ) -> _BatchResult:
        max_steps = self._settings.eval_max_steps
        assert self._settings.eval_episodes
        results = run_episodes(
            self._runner,
            jax.tree.map(lambda x: x[members], params),
            roots[members],
            episodes=self._settings.eval_episodes,
            max_steps=max_steps,
            env_params=jax.tree.map(lambda x: x[members], self.group.eval_env_params),
            should_stop=should_stop,
            say=lambda text: self._console.say(f"evaluation at step {self.group.step:,}: {text}"),
        )
        returns = results.returns
        rows = np.column_stack([returns.mean(1), returns.std(1), mean_of_known(results.info, 1)])
        warnings = {}
        if results.cut.any():
            warnings["cut"] = (
                f"an episode did not end within eval_max_steps = {max_steps:,} steps. Such "
                "episodes count with their return so far. If this env never ends one, give "
                "--time-limit."
            )
        for index, cause in results.errors.items():
            number = self.group.numbers[members[index]]
            warnings["not finite"] = f"{cause}, so the row of member {number} is empty."
        return _BatchResult(members.tolist(), rows.tolist(), warnings)
