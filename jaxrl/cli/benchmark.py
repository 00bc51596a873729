"""`jaxrl benchmark`."""

from collections.abc import Sequence

from jaxrl.algorithms import ALGORITHMS
from jaxrl.benchmarking.command import benchmark
from jaxrl.benchmarking.settings import ENV_SETS, NOT_TAKEN, BenchmarkSettings
from jaxrl.cli.flags import Group, Parser, groups
from jaxrl.cli.train import CLASSES
from jaxrl.planning.run_settings import OutputSettings


def benchmark_command(words: Sequence[str]) -> None:
    parser = Parser(
        "jaxrl benchmark --algos ALGO... --envs ENV... [--seeds FROM:TO] [--out DIR] [flags]",
        "Trains each algorithm on each env. The same command resumes a benchmark, and shares its "
        "runs with any launch that is still going. The flags of training apply to every run.",
    )
    of_algos = f"{', '.join(ALGORITHMS)}; your own, as file.py:Name; or a run file of a variant"
    of_envs = f"ids from `jaxrl envs`; file.py:Name; or the sets {', '.join(ENV_SETS)}"
    for name, text in (("algo", of_algos), ("env", of_envs)):
        parser.add_argument(
            f"--{name}s", nargs="+", action="extend", required=True, metavar=name.upper(), help=text
        )
    parser.add_settings(BenchmarkSettings)
    parser.add_groups(
        Group(title, [x for x in settings if x.name not in NOT_TAKEN])
        for title, settings in groups(*(cls for cls in CLASSES if cls is not OutputSettings))
    )
    benchmark(**parser.read(words))
