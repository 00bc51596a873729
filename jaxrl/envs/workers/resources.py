"""Holds what the host envs of one run share: ranks, seeds, warnings and clean-up."""

import itertools
import os
import sys
import time
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from jaxrl.envs.workers import generators
from jaxrl.errors import EnvError

CLOSING_SECONDS = 10.0


class Closable(Protocol):
    """Is closed in two steps, so that many workers can close their envs at the same time."""

    def request_close(self) -> None:
        """Asks for the envs to be closed, and returns at once."""

    def close(self, deadline: float) -> None:
        """Waits for that until `deadline`, a value of `time.monotonic()`, and frees the rest."""


class EnvResources:
    """Gives each env a rank and a seed, gathers what the envs report, and closes them.

    A rank is a number that no other env of the run has, in any process. An env may use it to pick
    a port or a folder of its own.

    Attributes:
        render: Whether envs are built so that they can draw pictures.
        members: The number of members that the run trains, each with its own envs.
        runners: The runners that are open. `close` closes them.
        failure: The first failure that could not be recovered from. No env steps after it.
        first_nan: Where an env first gave a value that is not finite, or "".
        notices: Sentences about the envs, for the first lines of the run.
    """

    def __init__(self, *seed: int, index: int = 0, count: int = 1, render: bool = False) -> None:
        """Starts with no envs.

        Args:
            *seed: The numbers from which the seeds of the envs' factories are derived.
            index: The number of this process among the run's processes.
            count: The number of the run's processes.
            render: Whether the envs are for a video.
        """
        self.render = render
        if render and sys.platform == "linux":
            os.environ.setdefault("MUJOCO_GL", "egl")  # MuJoCo's default needs a display.
        self.members = 1
        self.runners: list[Closable] = []
        self.failure: EnvError | None = None
        self.first_nan = ""
        self.notices: list[str] = []
        self._seed = (index, *seed)
        self._ranks: Iterator[int] = itertools.count(index, count)
        self._seeds: dict[int, int] = {}
        self._warnings: list[str] = []
        self._topics: set[str] = set()

    def ranks(self, num_envs: int, training: bool) -> Iterator[int]:
        """Yields unused ranks, which it reserves in blocks of `num_envs` for every member.

        The training envs reserve their block first, so their ranks and seeds are the same with
        and without evaluation.
        """
        numbers = itertools.count()
        while True:
            for rank in list(itertools.islice(self._ranks, num_envs * self.members)):
                self._seeds[rank] = derived_seed(next(numbers), training, *self._seed)
                yield rank

    def skip_ranks(self, count: int) -> None:
        """Leaves the next `count` ranks unused."""
        self._ranks = itertools.islice(self._ranks, count, None)

    def seed_of(self, rank: int) -> int:
        """Returns the seed that the factory of the env with this rank gets."""
        return self._seeds[rank]

    def warn(self, text: str, topic: str | None = None) -> None:
        """Keeps a warning for the user. Only the first warning on each `topic` is kept."""
        if topic not in self._topics:
            self._warnings.append(text)
        if topic:
            self._topics.add(topic)

    def take_warnings(self) -> list[str]:
        """Returns the warnings that have been added since the last call."""
        warnings = self._warnings
        self._warnings = []
        return warnings

    def restore_generators(self) -> None:
        """Gives the global random generators, which envs may have borrowed, back to the caller."""
        generators.restore()

    def close_runners(self, *runners: Closable) -> None:
        """Closes some runners at the same time, within `CLOSING_SECONDS`."""
        deadline = time.monotonic() + CLOSING_SECONDS
        for runner in runners:
            runner.request_close()
        for runner in runners:
            self.runners.remove(runner)
            runner.close(deadline)

    def close(self) -> None:
        """Closes every env of the run. It is safe to call again."""
        self.close_runners(*self.runners)


def derived_seed(*numbers: int) -> int:
    """Returns a 31-bit seed that is independent of the seed for any other list of numbers."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 1)
