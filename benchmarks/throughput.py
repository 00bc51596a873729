"""Measures jaxrl's speed here, and where the time goes. It needs no network and no peer.

    python benchmarks/throughput.py              # everything, in under 8 minutes
    python benchmarks/throughput.py atari

Each row is `jaxrl train` in a process of its own, stopped with Ctrl-C after a few seconds. Rows
that the time limit leaves no room for are listed as such.
"""

import argparse
import json
import sys
from pathlib import Path

import processes
import rates
import report
from rates import Row, cheetah, pong, population


def rows(on_cpu: bool) -> list[Row]:
    """Returns the runs to time, the most important first."""
    atari = pong(64)
    groups = 2 if on_cpu else 1  # This is not the default.
    return [
        *(atari, population(4096), cheetah(64), population(1)),
        *(atari.varied(loop, env_loop=loop) for loop in ("stepwise", "compiled")),
        atari.varied(f"env_groups {groups}", env_groups=groups),
        atari.varied("float32", precision="float32"),
        atari.varied("not deterministic", deterministic=False),
        *(pong(256), pong(16), population(256), population(16), cheetah(256)),
    ]


def main() -> None:
    suites = ("atari", "mujoco", "populations")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(suites))
    parser.add_argument(
        "--seconds", type=float, default=5, help="the time to train in each row [5]"
    )
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit [7.8]")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.suites) - set(suites)):
        parser.error(f"unknown suite {', '.join(unknown)}. Choose from {', '.join(suites)}.")
    if not (arguments.seconds > 0 and arguments.minutes > 0):
        parser.error("--seconds and --minutes must be above 0.")

    deadline = rates.Deadline(arguments.minutes)
    machine = processes.script(sys.executable, "ceilings.py", "machine")
    chosen = [
        r for r in rows(machine["platform"] == "cpu") if r.suite in (arguments.suites or suites)
    ]
    results = dict(rates.measure(chosen, arguments.seconds, deadline))
    for row in chosen:
        if row.suite == "populations" and row.title in results:
            command = (sys.executable, "phases.py", [row.settings])
            if split := deadline.attempt(f"the split of {row.title}", processes.script, *command):
                (results[row.title]["shares"],) = split["shares"]
    took = f"It took {deadline.minutes_used:.1f} minutes."
    print(f"{report.hardware(machine)}. {took}\n\n{rates.table(chosen, results)}")
    if arguments.out:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(json.dumps({"machine": machine, "rows": results}, indent=2))
    sys.exit(len(results) < len(chosen))


if __name__ == "__main__":
    main()
