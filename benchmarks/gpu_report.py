"""Checks and times jaxrl on a GPU in a few minutes. It needs no network and no peer.

    python benchmarks/gpu_report.py --out report
    python benchmarks/gpu_report.py --parts learning     # each part takes under 8 minutes

The part `rates` checks that a seed gives the same bits twice and in both env loops. It times PPO on
Pong against the envs alone, its start with an empty and a full compilation cache, env groups and
threads, MuJoCo, and CartPole populations beside a plain PPO. Playground's CheetahRun and Craftax
come last, if their extras are installed. They compile slowly, so each adds 5 minutes to the default
time limit.

The part `options` times Pong and a population without deterministic operations, and with the
options of XLA's that put loops and convolutions into CUDA graphs. It also shows which env loop a
run chooses by itself, and that neither that nor the graphs change a bit.

The part `learning` times PPO and PQN from launch to a return of +18 on Pong.

The part `robots` times PPO on Playground's Go1, on MJX and on MuJoCo Warp, if that extra is there.

report.md and results.json are written again after each row, and a row that fails stops no other. On
a CPU it runs the same parts at smaller sizes, which are too small to learn Pong.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import processes
import rates
import report
import time_to_score
from rates import Result, Row
from workloads import GRAPH_OPTIONS, missing_extra

from jaxrl.spaces import ceil_div

_PARTS = ("rates", "options", "learning", "robots")
_MINUTES = 7.8  # for each part
_MINUTES_PER_SUITE = 5
_SECONDS_TO_LEARN = {"ppo": 120, "pqn": 240}  # A run that takes longer is stopped with Ctrl-C.
_REHEARSAL = {"steps": 2048, "eval_every": 2048, "eval_episodes": 2, "eval_max_steps": 50}


def choose_rows(
    on_cpu: bool, cores: int, parts: Sequence[str]
) -> tuple[list[Row], list[tuple[Row, Row]]]:
    """Returns the table's rows, most important first, and the pairs that must agree in bits."""

    def stepwise(row: Row, iterations: int, **more: int) -> Row:
        settings = row.settings | {"env_loop": "stepwise", **more}
        return row._replace(settings=settings, iterations=iterations)

    def tuned(name: str, number: int) -> Row:
        return pong.varied(f"compiled, {name} {number}", env_loop="compiled", **{name: number})

    pong = stepwise(rates.pong(64), 2 if on_cpu else 64, env_groups=2)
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
    pairs = [(pong, again), (pong, compiled), (mujoco, mujoco_compiled)]
    suites = rates.jax_suites(on_cpu)
    if "rates" not in parts:
        rows, pairs, suites = [], [], []
    if "options" in parts:
        population = rates.population(sizes[0])
        own_choice = pong.varied("the run's own loop", env_loop=None)
        # On a GPU, this run must outlast the compiled loop's trial.
        longer = own_choice._replace(title=f"{own_choice.title}, longer", iterations=None)
        bases = (pong, compiled, population)
        graphs = [row.varied("graphs")._replace(xla_options=GRAPH_OPTIONS) for row in bases]
        rows += [row for row in bases if row not in rows]
        rows += [*graphs, longer._replace(seconds=15 if on_cpu else 60), own_choice]
        rows += [row.varied("not deterministic", deterministic=False) for row in bases]
        pairs += [(pong, own_choice), (pong, graphs[0]), (pong, graphs[1])]
        suites += [row.varied("not deterministic", deterministic=False) for row in suites[:1]]
    if "robots" in parts:
        suites += rates.robots(on_cpu)
    return rows + suites, pairs


def compare(pairs: list[tuple[Row, Row]], results: dict[str, Result]) -> list[list[str]]:
    def verdict(*pair: Row) -> str:
        if any(row.title not in results for row in pair):
            return "not measured"
        first, second = (results[row.title]["params_sha256"] for row in pair)
        return "the same" if first == second else "DIFFERENT"

    return [[first.title, second.title, verdict(first, second)] for first, second in pairs]


def run(out: Path, seconds: float, minutes: float | None, parts: Sequence[str] = _PARTS) -> bool:
    """Writes the report, and returns whether every installed part ran and all bits agreed."""
    missing = {row.suite: missing_extra(row.suite) for row in rates.jax_suites(on_cpu=True)}
    installed = [suite for suite, why in missing.items() if not why]
    for_suites = _MINUTES_PER_SUITE * len(installed) if "rates" in parts else 0
    deadline = rates.Deadline(minutes or _MINUTES * len(parts) + for_suites)
    results: dict[str, Result] = {}
    learning: dict[str, list[Result]] = {}
    machine = processes.script(sys.executable, "ceilings.py", "machine")
    on_cpu = machine["platform"] == "cpu"
    rows, pairs = choose_rows(on_cpu, machine["cores"], parts)
    peers: dict[str, float] = {}
    skipped = {row.title: why for row in rows if (why := missing.get(row.suite))}

    def write() -> str:
        bits = compare(pairs, results)
        found = {"machine": machine, "bits": bits, "rows": results, "failures": deadline.failures}
        found |= {"skipped": skipped, "learning": learning, "plain_ppo": peers}
        sections = [f"{report.hardware(machine)}. It took {deadline.minutes_used:.1f} minutes."]
        if rows:
            sections += [
                report.markdown(["Run", "Against", "Parameters"], bits),
                "Host envs step in the stepwise loop unless a row says otherwise. The first row "
                "starts with an empty compilation cache, and the second with a full one.",
                rates.table(rows, results),
            ]
            chosen = {t: x for t, x in results.items() if x["settings"].get("env_loop", "") is None}
            sections += [f"{t}: {x['env_loop']}. {x['env_loop_reason']}" for t, x in chosen.items()]
        if peers:
            ours = {title: results[title]["steps_per_second"] for title in peers}
            cells = [[t, f"{x:,.0f}", f"{ours[t] / x:.2f}x"] for t, x in peers.items()]
            sections.append(
                report.markdown(["Work", "A plain PPO's steps/s", "jaxrl's speed"], cells)
            )
        if learning:
            sections += ["Pong to +18, with seed 0:", time_to_score.table(learning)]
        sections += report.not_measured(deadline.failures | skipped)
        (out / report.RESULTS).write_text(json.dumps(found, indent=2))
        text = "\n\n".join(sections) + "\n"
        (out / "report.md").write_text(text, "utf-8")
        return text

    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        possible = {row.title: row for row in rows if row.title not in skipped}
        for title, result in rates.measure(possible.values(), seconds, deadline, Path(cache)):
            results[title] = result
            row = possible[title]
            has_peer = row.suite == "populations" and not row.varies and "rates" in parts
            if has_peer and (peer := rates.plain_ppo(row, result, seconds, deadline)):
                peers[title] = peer["steps_per_second"]
            write()
    pong = time_to_score.TASKS["pong"] | (_REHEARSAL if on_cpu else {})
    for algo, allowed in _SECONDS_TO_LEARN.items() if "learning" in parts else ():
        what = f"Pong to +18 with {algo}"
        if result := deadline.attempt(what, time_to_score.measure, algo, pong, seconds=allowed):
            learning[algo] = [result]
            write()
    print(write())
    return not deadline.failures and all(x[-1] == "the same" for x in compare(pairs, results))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="the folder to write [runs/gpu-report-DATE-TIME]")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="[all]")
    parser.add_argument(
        "--seconds", type=float, default=5, help="the time to train each population or suite [5]"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        help=f"the time limit [{_MINUTES} for each part, and {_MINUTES_PER_SUITE} for each suite]",
    )
    arguments = parser.parse_args()
    if not (arguments.seconds > 0 and (arguments.minutes is None or arguments.minutes > 0)):
        parser.error("--seconds and --minutes must be above 0.")
    out = arguments.out or Path("runs", time.strftime("gpu-report-%Y%m%d-%H%M%S"))
    if any((out / name).exists() for name in (report.RESULTS, "report.md")):
        parser.error(f"{out} holds results already. Choose another --out.")
    sys.exit(not run(out, arguments.seconds, arguments.minutes, arguments.parts))


if __name__ == "__main__":
    main()
