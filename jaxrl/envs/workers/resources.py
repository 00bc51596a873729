"""What the Python envs of one run share: their ranks, their news and their end."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl.errors import EnvError

CLOSING_SECONDS = 10.0


class EnvResources:
    """`seed` decides the seeds that factories get. The process is number `index` of `count`.

    `drawn` asks for envs that can be filmed.
    """

    def __init__(self, *seed: int, index: int = 0, count: int = 1, drawn: bool = False) -> None:
        self.drawn, self._seed = drawn, (index, *seed)
        self._ranks: Iterator[int] = itertools.count(index, count)
        self._seeds: dict[int, int] = {}
        self._news: list[str] = []
        self._told: set[str] = set()
        self.members = 1
        self.banks: list[Any] = []  # those that are running
        self.failure: EnvError | None = None  # the first one that was final
        self.first_nan = ""
        self.remarks: list[str] = []  # on the envs as they are built

    def ranks(self, num_envs: int, training: bool) -> Iterator[int]:
        """Ranks that no other env has. Evaluation changes neither training's, nor their seeds."""
        numbers = itertools.count()
        while True:
            for rank in list(itertools.islice(self._ranks, num_envs * self.members)):
                self._seeds[rank] = derived_seed(next(numbers), training, *self._seed)
                yield rank

    def skip_ranks(self, count: int) -> None:
        self._ranks = itertools.islice(self._ranks, count, None)

    def seed_of(self, rank: int) -> int:
        return self._seeds[rank]

    def tell(self, text: str, topic: str | None = None) -> None:
        """Keeps news for the user. Of each `topic`, only the first is kept."""
        if topic not in self._told:
            self._news.append(text)
        self._told.update([topic] if topic else [])

    def news(self) -> list[str]:
        """What has been told since the last call."""
        news, self._news = self._news, []
        return news

    def dismiss(self, *banks: Any) -> None:
        """Lets them close their envs side by side, for some seconds at most."""
        deadline = time.monotonic() + CLOSING_SECONDS
        for bank in banks:
            bank.hang_up()
        for bank in banks:
            self.banks.remove(bank)
            bank.end(deadline)

    def close(self) -> None:
        self.dismiss(*self.banks)


def derived_seed(*numbers: int) -> int:
    """31 bits that are unrelated to those of any other numbers."""
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 1)
