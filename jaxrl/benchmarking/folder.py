"""Adds a plan's runs to a benchmark's folder, and refuses settings that differ from its own."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from jaxrl.benchmarking.plan import Pair
from jaxrl.benchmarking.run import BenchmarkRun
from jaxrl.benchmarking.settings import BenchmarkSettings
from jaxrl.config.tables import Values
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.storage import benchmark_file, links, run_dir, run_file
from jaxrl.storage.benchmark_file import Entry

# Runs that differ only in these belong in one cell of a table.
_MAY_DIFFER = (
    *("format_version", "seed", "seeds", "origins", "exact_resume", "env_loop", "env_threads"),
    *("workers", "log_every", "loggers", "checkpoint_every", "keep_checkpoints"),
)
_MAX_NAME = 60  # Four bytes for each character still fit in a file's name.


def check_usable(out: Path) -> None:
    """Raises `UsageError` unless the folder is new, empty or a benchmark's."""
    try:
        run_dir.check_free(out, benchmark_file.FILE_NAME)
    except UsageError:
        if not (out / benchmark_file.FILE_NAME).exists():
            raise


def add_runs(pairs: Sequence[Pair], options: BenchmarkSettings) -> list[BenchmarkRun]:
    """Lists any new runs in `benchmark.json`, and returns all that hold a seed of the pairs."""
    out = Path(options.out)
    _extended(out, pairs, options)  # This raises any error before anything is written.
    try:
        out.mkdir(parents=True, exist_ok=True)
        links.refuse_links([out / run_dir.LOCK])
        with filelock.FileLock(out / run_dir.LOCK):
            entries, runs = _extended(out, pairs, options)
            benchmark_file.write(out, entries)
    except OSError as error:
        raise UsageError(f"out = '{out}' cannot be written: {error.strerror}.") from None
    return sorted(runs, key=lambda run: run.entry.seeds[0])  # A whole table then comes soonest.


def _extended(
    out: Path, pairs: Sequence[Pair], options: BenchmarkSettings
) -> tuple[list[Entry], list[BenchmarkRun]]:
    """Returns the folder's entries with new ones for the seeds that it lacks, and the runs."""
    entries = benchmark_file.read(out)
    taken = {entry.folder.casefold() for entry in entries}
    errors = ErrorCollector()
    runs = []
    for pair in pairs:
        settings = _deciding(pair.config, pair) | {"steps": pair.config["steps"]}
        recorded = settings | {"threads": options.threads}
        of_pair = [x for x in entries if (x.algo, x.env) == (pair.algo, pair.env)]
        for entry in of_pair:
            errors.lines += _differences(out, entry.settings, recorded, pair)
        listed = {seed for entry in of_pair for seed in entry.seeds}
        seeds = [seed for seed in pair.seeds if seed not in listed]
        size = options.seeds_per_run or pair.seeds_per_run
        for part in (seeds[start : start + size] for start in range(0, len(seeds), size)):
            folder = _new_folder(pair, part, taken)
            taken.add(folder.casefold())
            entries.append(Entry(pair.algo, pair.env, part, settings["steps"], folder, recorded))
            of_pair.append(entries[-1])
        wanted = set(pair.seeds)
        runs += [BenchmarkRun(out, x, pair) for x in of_pair if not wanted.isdisjoint(x.seeds)]
    errors.raise_if_any()
    for run in runs:
        with errors.noted():
            errors.lines += _changes_to_config(run)
    errors.lines += _unequal_grids(entries)
    errors.raise_if_any()
    return entries, runs


def _deciding(config: Values, pair: Pair) -> Values:
    """Returns the settings that decide a run's results, less those that have their defaults."""
    return {n: x for n, x in config.items() if n not in _MAY_DIFFER and x != pair.defaults.get(n)}


def _differences(place: Path, stored: Values, asked: Values, pair: Pair) -> Iterator[str]:
    for name in sorted(stored.keys() | asked.keys()):
        old, new = (
            json.dumps(x.get(name, pair.defaults.get(name)), sort_keys=True, default=str)
            for x in (stored, asked)
        )
        if old != new:
            yield (
                f"{place} has {pair.algo} on {pair.env} with {name} = {old}, and not {new}. Give "
                "that again, or choose another folder or another name for the variant."
            )


def _changes_to_config(run: BenchmarkRun) -> Iterator[str]:
    """Compares the config of a run that is to resume, which so names only what the user has."""
    if not links.is_inside(run.path, run.out):
        yield f"{run.path} is a link out of {run.out}. Put the run itself in its place."
    elif run.has_begun and not run.has_ended:
        file = run.path / run_dir.CONFIG
        links.refuse_outside(file)
        stored = _deciding(run_file.parse(run_file.read_text(file), file), run.pair)
        yield from _differences(file, stored, _deciding(run.pair.config, run.pair), run.pair)


def _unequal_grids(entries: Sequence[Entry]) -> Iterator[str]:
    """Yields a line for each env whose algorithms would be evaluated at different steps."""
    grids: dict[str, dict[str, str]] = defaultdict(dict)
    for entry in entries:
        grid = f"steps = {entry.steps} and eval_every = {entry.settings.get('eval_every')}"
        grids[entry.env].setdefault(grid, entry.algo)
    for env, algos in grids.items():
        if len(algos) > 1:
            found = ", but ".join(f"{algo} has {grid}" for grid, algo in algos.items())
            yield f"on {env}, {found}. A comparison needs the same for all, so give both."


def _new_folder(pair: Pair, seeds: list[int], taken: set[str]) -> str:
    """Returns a path that is free even on a file system which ignores case."""
    algo, env = (
        re.sub(r"[^\w.-]+", "-", name)[:_MAX_NAME].strip(".-") or "unnamed"
        for name in (pair.algo, pair.env)
    )
    stem = f"seed-{seeds[0]}" if len(seeds) == 1 else f"seeds-{seeds[0]}-to-{seeds[-1]}"
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    folders = (f"{algo}/{env}/{stem}{suffix}" for suffix in suffixes)
    return next(folder for folder in folders if folder.casefold() not in taken)
