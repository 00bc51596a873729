"""Checks and times jaxrl on a GPU in a few minutes. It needs no network and no peer.

    python benchmarks/gpu_report.py --out report     # in under 8 minutes

It checks that a seed gives the same bits twice and in both env loops. It times PPO on Pong against
the envs alone, its start with an empty and a full compilation cache, env groups and threads, MuJoCo
and CartPole populations. report.md and results.json are written again after each row, and a row
that fails stops no other. On a CPU it runs the same parts at smaller sizes.

Playground's CheetahRun and Craftax come last, if their extras are installed. They compile slowly,
so each adds 5 minutes to the default time limit.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import processes
import rates
import report
from rates import Result, Row
from workloads import missing_extra

from jaxrl.spaces.arithmetic import ceil_div

_MINUTES = 7.8
_MINUTES_PER_SUITE = 5


def choose_rows(on_cpu: bool, cores: int) -> tuple[list[Row], list[tuple[Row, Row]]]:
    """Returns the table's rows, most important first, and the pairs that must agree in bits."""

    def stepwise(row: Row, iterations: int, **more: int) -> Row:
        settings = row.settings | {"env_loop": "stepwise", **more}
        return row._replace(settings=settings, iterations=iterations)

    def tuned(name: str, number: int) -> Row:
        return pong.varied(f"compiled, {name} {number}", env_loop="compiled", **{name: number})

    pong = stepwise(rates.pong(64, on_cpu), 1 if on_cpu else 8, env_groups=2)
    again = pong.varied("again")
    compiled = pong.varied("compiled", env_loop="compiled")
    mujoco = stepwise(rates.cheetah(64), 5 if on_cpu else 50)
    mujoco_compiled = mujoco.varied("compiled", env_loop="compiled")
    sizes = (64, 16) if on_cpu else (4096, 256, 16384)
    rows = [pong, again, compiled, mujoco, mujoco_compiled, rates.population(sizes[0])]
    rows += [tuned("env_groups", 1), tuned("env_groups", 4)]
    rows.append(tuned("env_threads", ceil_div(cores, 2)))
    if not on_cpu:
        rows.append(tuned("env_threads", cores))
    rows += map(rates.population, sizes[1:])
    rows += rates.jax_suites(on_cpu)
    return rows, [(pong, again), (pong, compiled), (mujoco, mujoco_compiled)]


def compare(pairs: list[tuple[Row, Row]], results: dict[str, Result]) -> list[list[str]]:
    def verdict(*pair: Row) -> str:
        if any(row.title not in results for row in pair):
            return "not measured"
        first, second = (results[row.title]["params_sha256"] for row in pair)
        return "the same" if first == second else "DIFFERENT"

    return [[first.title, second.title, verdict(first, second)] for first, second in pairs]


def run(out: Path, seconds: float, minutes: float | None) -> bool:
    """Writes the report, and returns whether every installed part ran and all bits agreed."""
    missing = {row.suite: missing_extra(row.suite) for row in rates.jax_suites(on_cpu=True)}
    installed = [suite for suite, why in missing.items() if not why]
    deadline = rates.Deadline(minutes or _MINUTES + _MINUTES_PER_SUITE * len(installed))
    results = {}
    machine = processes.script(sys.executable, "ceilings.py", "machine")
    rows, pairs = choose_rows(machine["platform"] == "cpu", machine["cores"])
    skipped = {row.title: why for row in rows if (why := missing.get(row.suite))}

    def write() -> str:
        bits = compare(pairs, results)
        found = {"machine": machine, "bits": bits, "rows": results, "failures": deadline.failures}
        found["skipped"] = skipped
        parts = [
            f"{report.hardware(machine)}. It took {deadline.minutes_used:.1f} minutes.",
            report.markdown(["Run", "Against", "Parameters"], bits),
            "Host envs step in the stepwise loop unless a row says otherwise. The first row starts "
            "with an empty compilation cache, and the second with a full one.",
            rates.table(rows, results),
            *report.not_measured(deadline.failures | skipped),
        ]
        (out / report.RESULTS).write_text(json.dumps(found, indent=2))
        text = "\n\n".join(parts) + "\n"
        (out / "report.md").write_text(text, "utf-8")
        return text

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        possible = [row for row in rows if row.title not in skipped]
        for title, result in rates.measure(possible, seconds, deadline, Path(cache)):
            results[title] = result
            write()
    print(write())
    return not deadline.failures and all(x[-1] == "the same" for x in compare(pairs, results))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="the folder to write [runs/gpu-report-DATE-TIME]")
    parser.add_argument(
        "--seconds", type=float, default=5, help="the time to train each population or suite [5]"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the time limit [{_MINUTES}, and {_MINUTES_PER_SUITE} for each suite]",
    )
    arguments = parser.parse_args()
    if not (arguments.seconds > 0 and (arguments.minutes is None or arguments.minutes > 0)):
        parser.error("--seconds and --minutes must be above 0.")
    out = arguments.out or Path("runs", time.strftime("gpu-report-%Y%m%d-%H%M%S"))
    if any((out / name).exists() for name in (report.RESULTS, "report.md")):
        parser.error(f"{out} holds results already. Choose another --out.")
    sys.exit(not run(out, arguments.seconds, arguments.minutes))


if __name__ == "__main__":
    main()
