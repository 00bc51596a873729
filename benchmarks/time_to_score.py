"""Times the presets from launch to a good return. Use an idle machine.

    python benchmarks/time_to_score.py halfcheetah    # CrossQ and SAC against SBX's SAC, to 5,000
    python benchmarks/time_to_score.py pong --trainers ppo pqn    # to +18

A run ends at its first evaluation that reaches the return. The trainers take turns, seed by seed,
and each starts with an empty compilation cache.
"""

import argparse
import csv
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import processes
import report
from peers import install
from rates import Result
from workloads import SBX

TASKS: dict[str, dict[str, Any]] = {
    "halfcheetah": {
        "env": "HalfCheetah-v4",
        "stop_return": 5000,
        "steps": 200_000,
        "eval_every": 2560,
        "eval_episodes": 5,
    },
    "pong": {
        "env": "Pong-v5",
        "stop_return": 18,
        "eval_every": 51_200,
        "eval_episodes": 10,
        "eval_max_steps": 5000,  # A rally may never end. A game that is won takes half as long.
    },
}
_TRAINERS = {"halfcheetah": ["crossq", "sac", SBX], "pong": ["ppo"]}


def measure(
    trainer: str, settings: dict[str, Any], seconds: float | None = None, **options: Any
) -> Result:
    """Trains with an algorithm of jaxrl's, or with SBX, and returns how far it got and when.

    A run that has trained for `seconds` is stopped, and its last evaluation counts.
    """
    with tempfile.TemporaryDirectory() as scratch:
        options["cache"] = Path(scratch, "cache")
        if trainer == SBX:
            script = "peers/run_sbx_to_score.py"
            python = install.python_of(SBX)
            found = processes.script(python, script, settings | {"seconds": seconds}, **options)
            step, score = found["evaluations"][-1]
        else:
            out = Path(scratch, "run")
            found = processes.train(settings | {"algo": trainer}, out, seconds, **options)
            if not (out / "evaluations.csv").exists():
                raise processes.ChildError("it was stopped before its first evaluation")
            *_, last = csv.DictReader((out / "evaluations.csv").read_text().splitlines())
            step, score = int(last["step"]), float(last["mean"])
    return {
        "reached": score >= settings["stop_return"],
        "steps": step,
        "mean_return": score,
        "seconds": found["wall_seconds"],
    }


def table(results: dict[str, list[Result]]) -> str:
    """Returns each trainer's medians and runs. A run that fell short counts as the slowest."""

    def cell(runs: list[Result], name: str) -> str:
        each = [f"{'' if x['reached'] else 'over '}{x[name]:,.0f}" for x in runs]
        if len(runs) == 1:
            return each[0]
        median = statistics.median(x[name] if x["reached"] else math.inf for x in runs)
        return (
            f"**{'not reached' if math.isinf(median) else f'{median:,.0f}'}** ({'; '.join(each)})"
        )

    rows = [
        [
            trainer,
            cell(runs, "steps"),
            cell(runs, "seconds"),
            "; ".join(f"{x['mean_return']:,.1f}" for x in runs),
        ]
        for trainer, runs in results.items()
    ]
    return report.markdown(["Trainer", "Steps", "Seconds from launch", "Last evaluation"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--trainers", nargs="+", help=f"algorithms of jaxrl's, or {SBX}")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--seconds", type=float, help="stop a run that has trained for so long")
    asked = parser.parse_args()
    results: dict[str, list[Result]] = {}
    for seed in asked.seeds:
        for trainer in asked.trainers or _TRAINERS[asked.task]:
            result = measure(trainer, TASKS[asked.task] | {"seed": seed}, asked.seconds)
            results.setdefault(trainer, []).append(result)
            print(trainer, f"seed {seed}", result, file=sys.stderr, flush=True)
    print(table(results))


if __name__ == "__main__":
    main()
