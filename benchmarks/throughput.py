"""jaxrl's own speed on this machine, and where the time goes. It needs no network and no peer.

    python benchmarks/throughput.py              # everything, in under 8 minutes
    python benchmarks/throughput.py atari

Each row is `jaxrl train` in a process of its own, stopped with Ctrl-C after a few seconds. Rows
that the time limit leaves no room for are listed as such.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import processes
import report
from workloads import CARTPOLE

_PHASES = ("env", "act", "transfer", "learn")
_ITERATIONS = 10**6  # a budget that no row reaches
_LEAST_SECONDS_TO_START = 15


class Row(NamedTuple):
    suite: str
    title: str
    settings: dict[str, Any]
    varies: str | None = None  # the title of the row from which it differs in one setting


def rows(on_cpu: bool) -> list[Row]:
    """The most telling come first."""

    def pong(num_envs: int) -> Row:
        # An iteration of 128 steps would take a CPU minutes.
        sizes = {"num_envs": num_envs, "rollout_length": 8 if on_cpu else 128}
        return Row("atari", f"Pong, {num_envs} envs", {"env": "Pong-v5", **sizes})

    def varied(title: str, **change: Any) -> Row:
        return Row("atari", f"{main.title}, {title}", main.settings | change, main.title)

    def cheetah(num_envs: int) -> Row:
        settings = {"env": "HalfCheetah-v4", "num_envs": num_envs, "rollout_length": 64}
        return Row("mujoco", f"HalfCheetah, {num_envs} envs", settings)

    def population(size: int) -> Row:
        seeds = {"seeds": f"0:{size}"} if size > 1 else {}
        return Row(
            "populations", f"CartPole, {size:,} x 4 envs", CARTPOLE | seeds | {"num_envs": 4}
        )

    main = pong(64)
    groups, precision = (2, "bfloat16") if on_cpu else (1, "float32")  # not the defaults
    return [
        *(main, population(4096), cheetah(64), population(1)),
        varied(f"env_groups {groups}", env_groups=groups),
        varied(precision, precision=precision),
        varied("not deterministic", deterministic=False),
        *(pong(256), pong(16), population(256), population(16), cheetah(256)),
    ]


def measure(chosen: list[Row], seconds: float, left: Callable[[], float]) -> dict[str, Any]:
    results: dict[str, Any] = {}

    def attempt(what: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            if left() < _LEAST_SECONDS_TO_START:
                raise processes.ChildError("no time was left")
            return function(*arguments, limit=left(), **options)
        except processes.ChildError as error:
            print(f"{what}: not measured: {error}", file=sys.stderr)
            return None

    on_host = [row for row in chosen if row.suite != "populations" and not row.varies]
    jobs = [row.settings | {"steps": 64 * row.settings["num_envs"]} for row in on_host]
    alone = attempt("the envs alone", processes.script, sys.executable, "ceilings.py", "envs", jobs)
    rates = dict(zip((row.title for row in on_host), alone["rates"], strict=True)) if alone else {}

    for row in chosen:
        batch = row.settings["num_envs"] * row.settings["rollout_length"]
        settings = row.settings | {"steps": _ITERATIONS * batch, "log_every": 10 * batch}
        if summary := attempt(row.title, processes.train, settings, seconds=seconds):
            print(f"{row.title}: {summary['steps_per_second']:,.0f} steps/s", file=sys.stderr)
            results[row.title] = {
                "settings": row.settings,
                "envs_alone": rates.get(row.varies or row.title),
                "shares": {n: x / summary["seconds"] for n, x in summary["seconds_in"].items()},
                **{n: summary[n] for n in ("steps_per_second", "compile_seconds", "peak_bytes")},
            }
    for row in chosen:
        if row.suite == "populations" and row.title in results:
            command = (sys.executable, "phases.py", [row.settings])
            if split := attempt(f"the split of {row.title}", processes.script, *command):
                (results[row.title]["shares"],) = split["shares"]
    return results


def table(chosen: list[Row], results: dict[str, Any]) -> str:
    def place(row: Row) -> tuple[Any, ...]:
        return row.suite, row.settings["num_envs"], len(row.settings.get("seeds", ""))

    lines = []
    for row in sorted(chosen, key=place):
        if not (result := results.get(row.title)):
            lines.append([row.title, "not measured", *["-"] * 7])
            continue
        rate, alone, base = (
            result["steps_per_second"],
            result["envs_alone"],
            results.get(row.varies),
        )
        change = f" ({rate / base['steps_per_second'] - 1:+.0%})" if base else ""
        lines.append(
            [
                row.title,
                f"{rate:,.0f}{change}",
                f"{rate / alone:.0%}" if alone else "-",
                *(f"{result['shares'][n]:.0%}" if result["shares"] else "-" for n in _PHASES),
                f"{result['compile_seconds']:.1f}",
                f"{result['peak_bytes'] / 1e9:.1f}",
            ]
        )
    head = ["Work", "Steps/s", "Of the envs alone", *map(str.title, _PHASES)]
    return report.markdown([*head, "Compile (s)", "Host peak (GB)"], lines)


def main() -> None:
    began, suites = time.monotonic(), ("atari", "mujoco", "populations")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(suites))
    parser.add_argument("--seconds", type=float, default=5, help="of training in each row [5]")
    parser.add_argument("--minutes", type=float, default=7.8, help="the time limit [7.8]")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.suites) - set(suites)):
        parser.error(f"unknown suite {', '.join(unknown)}. Choose from {', '.join(suites)}.")
    if not (arguments.seconds > 0 and arguments.minutes > 0):
        parser.error("--seconds and --minutes must be above 0.")

    machine = processes.script(sys.executable, "ceilings.py", "machine")
    chosen = [
        r for r in rows(machine["platform"] == "cpu") if r.suite in (arguments.suites or suites)
    ]
    results = measure(
        chosen, arguments.seconds, lambda: began + 60 * arguments.minutes - time.monotonic()
    )
    took = f"It took {(time.monotonic() - began) / 60:.1f} minutes."
    print(f"{report.hardware(machine)}. {took}\n\n{table(chosen, results)}")
    if arguments.out:
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(json.dumps({"machine": machine, "rows": results}, indent=2))
    sys.exit(len(results) < len(chosen))


if __name__ == "__main__":
    main()
