"""The banks that step one group of envs, and the replacing of those that fail."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.envs.workers.factory import EnvFactory
from jaxrl.envs.workers.generators import Generators
from jaxrl.envs.workers.process import Failure, Local, Remote, mapped, scratch_file
from jaxrl.envs.workers.resources import EnvResources, derived_seed
from jaxrl.envs.workers.runner import EnvInfo, SharedMemoryLayout
from jaxrl.errors import EnvError, UsageError

_LEAST_SECONDS_TO_BUILD = 600.0
_MAX_TOLD = 300  # characters of an error's text, in a warning


@dataclass(frozen=True)
class Rules:
    remote: bool
    restarts: int  # of each worker
    timeout: float | None
    image_layout: str | None


@dataclass
class _Post:
    bank: Local | Remote
    rows: slice = field(default_factory=lambda: slice(0, 1))
    built: int = 0
    restarts: int = 0


class WorkerPool:
    """Starts with one env, whose `facts` tell the spaces. That env stays, as the first of all."""

    table: np.ndarray

    def __init__(
        self, recipe: EnvFactory, rules: Rules, env_resources: EnvResources, ranks: Iterator[int]
    ) -> None:
        self._recipe, self._rules, self._env_resources, self._more_ranks = (
            recipe,
            rules,
            env_resources,
            ranks,
        )
        self._memory, self._judging = scratch_file(), threading.Lock()
        self.ranks, self.size, self.steps = [next(ranks)], 0, 0
        self._posts = [post := _Post(self._new_bank(), built=1)]
        post.bank.ask("add", self.ranks[0], env_resources.seed_of(self.ranks[0]))
        try:
            self.facts: EnvInfo = post.bank.answer(self._time_to_build)
        except Failure as failure:
            raise UsageError(_cannot_build(recipe, failure)) from failure

    def grow(self, size: int, workers: int, wiring: SharedMemoryLayout) -> None:
        """Builds the other envs. Neighbours share a worker."""
        self.size, self._wiring = size, wiring
        self.ranks += itertools.islice(self._more_ranks, size - 1)
        self._memory.truncate(size * wiring.row.itemsize)
        self.table = mapped(self._memory.fileno(), wiring)
        self._posts[0].built = self.facts.size or 1
        self._posts += [_Post(self._new_bank()) for _ in range(1, workers)]
        edges = [-(-size * index // len(self._posts)) for index in range(len(self._posts) + 1)]
        for post, ends in zip(self._posts, itertools.pairwise(edges), strict=True):
            post.rows = slice(*ends)
            self._ask_to_build(post)
        for post in self._posts:
            try:
                self._hear_of_building(post)
            except Failure as failure:
                self._seeds: Sequence[int] = [0] * size  # `reset` follows
                self._replace(post, failure)
                self.check()

    def reset(self, seeds: Sequence[int]) -> None:
        """Starts new episodes, and waits for their first observations."""
        self._seeds, self.steps = seeds, 0
        for post in self._posts:
            if isinstance(post.bank, Local):  # it may have shared them before
                post.bank.generators = Generators()
            post.bank.ask("rewind", seeds[post.rows])
            post.bank.ask("step")
        for post in self._posts:
            answers = 2
            while not self._env_resources.failure and not self._hear(
                post, answers, self._time_to_build
            ):
                post.bank.ask("step")
                answers = 1
        self.check()

    def draw_with(self, other: "WorkerPool") -> None:
        """Groups that step in turn in this process share one state of the global generators."""
        own, others = self._posts[0].bank, other._posts[0].bank
        if isinstance(own, Local) and isinstance(others, Local):
            own.generators = others.generators

    def send(self) -> None:
        """Starts a step with the actions in the table."""
        self.steps += 1
        for post in () if self._env_resources.failure else self._posts:
            post.bank.ask("step")

    def wait(self) -> list[slice]:
        """Returns the rows that have no result, since their worker failed."""
        lost = []
        for post in self._posts:
            if not self._env_resources.failure and not self._hear(post, 1, self._rules.timeout):
                lost.append(post.rows)
        return [slice(None)] if self._env_resources.failure else lost

    def render(self) -> np.ndarray:
        self._posts[0].bank.ask("render")
        try:
            picture: np.ndarray = self._posts[0].bank.answer(self._time_to_build)
        except Failure as failure:
            raise (UsageError if failure.kind == "usage" else EnvError)(
                failure.details or failure.text
            ) from failure
        return picture

    def judge(self, achieved: Any, desired: Any) -> np.ndarray | None:
        """`SyncEnvRunner.judge`, between steps and from any thread. A failure in it is final."""
        with self._judging:
            if self._env_resources.failure:
                return None
            self._posts[0].bank.ask("judge", achieved, desired)
            try:
                answer: np.ndarray = self._posts[0].bank.answer(self._rules.timeout)
            except Failure as failure:
                self.give_up(
                    f"env {self.ranks[0]}, asked about goals in hindsight with an empty info: "
                    f"{failure.text}.\n{failure.details}".rstrip()
                )
                return None
            return answer

    def check(self) -> None:
        if self._env_resources.failure:
            raise self._env_resources.failure

    def give_up(self, text: str) -> None:
        """From now on no env of the run steps."""
        self._env_resources.failure = self._env_resources.failure or EnvError(text)

    def where(self, row: int) -> str:
        return f"env {self.ranks[row]}, at its step {self.steps:,}"

    @property
    def _time_to_build(self) -> float | None:
        return self._rules.timeout and max(_LEAST_SECONDS_TO_BUILD, self._rules.timeout)

    def _new_bank(self) -> Local | Remote:
        kind = Remote if self._rules.remote else Local
        try:
            bank = kind(self._recipe, self._rules.image_layout, self._memory.fileno())
        except OSError as error:
            raise UsageError(
                f"worker {len(self._env_resources.banks) + 1:,} cannot start: {error}. Each member has "
                "workers of its own. Lower workers, or raise the limit with ulimit."
            ) from error
        self._env_resources.banks.append(bank)
        return bank

    def _ask_to_build(self, post: _Post) -> None:
        """Asks for one env only, since the answers to many could fill the line."""
        if ranks := self.ranks[post.rows][post.built :]:
            post.bank.ask("add", ranks[0], self._env_resources.seed_of(ranks[0]))

    def _hear_of_building(self, post: _Post) -> None:
        while post.built < len(self.ranks[post.rows]):
            facts = post.bank.answer(self._time_to_build)
            if facts[:3] != self.facts[:3]:
                text = f"its spaces, {facts[:3]}, differ from the first env's, {self.facts[:3]}"
                raise Failure("mismatch", text, at=post.built)
            post.built += 1
            self._ask_to_build(post)
        post.bank.ask("join", self._wiring, post.rows)
        post.bank.answer(self._time_to_build)

    def _hear(self, post: _Post, answers: int, timeout: float | None) -> bool:
        """Whether the step came to an end. If not, the next one resets the post's envs."""
        try:
            for _ in range(answers):
                for note in post.bank.answer(timeout) or ():
                    self._env_resources.tell(note, topic=note)
        except Failure as failure:
            self._replace(post, failure)
            return False
        return True

    def _replace(self, post: _Post, failure: Failure) -> None:
        while True:
            what = self._describe(post, failure)
            if failure.kind in ("usage", "mismatch"):
                return self.give_up(f"{what}.")
            if not self._rules.remote or post.restarts >= self._rules.restarts:
                spent = f" Its worker_restarts = {post.restarts} are spent." * self._rules.remote
                return self.give_up(f"{what}.{spent}\n{failure.details}".rstrip())
            post.restarts += 1
            self._env_resources.tell(
                f"{what:.{_MAX_TOLD}}. The worker's episodes are cut short, and it starts again "
                f"({post.restarts} of {self._rules.restarts}).\n{failure.details}".rstrip()
            )
            self._env_resources.dismiss(post.bank)
            post.bank, post.built = self._new_bank(), 0
            try:
                self._ask_to_build(post)
                self._hear_of_building(post)
                seeds = [derived_seed(seed, post.restarts) for seed in self._seeds[post.rows]]
                post.bank.ask("rewind", seeds)
                post.bank.answer(self._time_to_build)
            except Failure as again:
                failure = again
            else:
                return None

    def _describe(self, post: _Post, failure: Failure) -> str:
        ranks = self.ranks[post.rows]
        if failure.at is None and len(ranks) > 1:
            who = f"the worker of envs {', '.join(map(str, ranks))}, at their step {self.steps:,}"
        else:
            who = self.where(post.rows.start + min(failure.at or 0, len(ranks) - 1))
        return f"{who}{':' if failure.kind in ('usage', 'mismatch') else ','} {failure.text}"


def _cannot_build(recipe: EnvFactory, failure: Failure) -> str:
    if failure.kind == "usage":
        return failure.text
    places = [line.strip() for line in failure.details.splitlines() if line.startswith('  File "')]
    place = f" ({places[-1]})" if places and failure.kind == "raised" else ""
    given = f" with env_kwargs = {recipe.options!r:.300}" if recipe.options else ""
    return f"building {recipe.source.short_name}{given} {' '.join(failure.text.split())}{place}"
