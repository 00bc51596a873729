"""One run of a benchmark: where it stands, and the call that starts or resumes it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from jaxrl.benchmarking.plan import Pair
from jaxrl.config import literals, user_code
from jaxrl.errors import DivergenceError
from jaxrl.runtime import compilation_cache
from jaxrl.storage import files, links, run_dir
from jaxrl.storage.benchmark_file import Entry
from jaxrl.training.api import resume, train

_FINISHED = "finished"
_DIVERGED = "diverged"
_PROCESS_BYTES = 1.2e9  # What Python, JAX and the compiled programs take in a run on Atari.


@dataclass(frozen=True, eq=False)
class BenchmarkRun:
    """The run that an entry lists, in the benchmark's folder `out`."""

    out: Path
    entry: Entry
    pair: Pair

    @property
    def path(self) -> Path:
        return self.out / self.entry.folder

    @property
    def log(self) -> Path:
        """The file for what the run prints. It lies beside the folder, which must start empty."""
        return self.path.with_name(f"{self.path.name}.log")

    @property
    def memory(self) -> float:
        """An estimate of the bytes that it takes on the host."""
        return _PROCESS_BYTES + len(self.entry.seeds) * self.pair.member_bytes

    @property
    def has_begun(self) -> bool:
        return (self.path / run_dir.CONFIG).exists()

    @property
    def has_diverged(self) -> bool:
        """Whether all its members have. Another try would end with the same bits."""
        return (self.path / _DIVERGED).exists()

    @property
    def has_ended(self) -> bool:
        return (self.path / _FINISHED).exists() or self.has_diverged

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other launches from the run, or raises `filelock.Timeout` if it is in use.

        The folder's own lock would not do, since a new run takes it only once it has compiled.
        """
        lock = self.path.with_name(f".{self.path.name}.lock")
        lock.parent.mkdir(parents=True, exist_ok=True)
        links.refuse_links([lock, self.log, self.path / run_dir.LOCK])
        with filelock.FileLock(lock, timeout=0):
            if self.has_begun:  # The run of a launch that was killed may still be saving.
                with filelock.FileLock(self.path / run_dir.LOCK, timeout=0):
                    pass
            yield

    def train(self, threads: int) -> None:
        """Trains to the end, and marks the folder. A child calls it, while the claim is held."""
        compilation_cache.turn_on(subfolder=f"{threads}-threads")
        try:
            if self.has_begun:
                self._resume()
            else:
                keywords: dict[str, Any] = self.pair.keywords | {"seeds": self.entry.seeds}
                train(**keywords, out=self.path, quiet=False, processes=1)
            mark = _FINISHED
        except DivergenceError as error:
            print(f"error: {error}")
            mark = _DIVERGED
        files.write_whole(self.path / mark, b"")

    def _resume(self) -> None:
        """Gives the objects again that the config lacks. The rest has been compared with it."""
        config, keywords = self.pair.config, self.pair.keywords
        again: dict[str, Any] = {
            name: x
            for name, x in keywords.items()
            if user_code.NOT_STORED in str(config.get(name))
            or any(literals.missing(literals.restored(config.get(name)), name))
        }
        again["loggers"] = keywords.get("loggers", config.get("loggers", ()))
        again["exact_resume"] = False if keywords.get("exact_resume") is False else None
        resume(self.path, **again, env_loop=keywords.get("env_loop"), trust=True, processes=1)
