"""Times jaxrl and its peers on the same settings, in alternating repeats. Use an idle machine.

    make bench                        # everything
    make bench ARGS="pong solve"      # some workloads

It writes table.md, results.json and chart.png. The first run installs the peers.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import processes
import publish
import report
from peers import install
from workloads import (
    ALONE,
    BUDGETS,
    CONTRIB,
    OURS,
    REJAX,
    SB3,
    SOLVED,
    SOLVING,
    SOLVING_STEPS,
    Workload,
    flops_per_step,
    workloads,
)

_EPISODES = 20
_KEPT = ("steps_per_second", "compile_seconds", "wall_seconds", "peak_bytes", "versions")
Result = dict[str, Any]


def rate_of(trainer: str, settings: dict[str, Any], cache: Path) -> Result:
    """Times one run of a trainer, in a process of its own."""
    if trainer == "jaxrl" and (call := settings.pop("call", None)):
        with tempfile.TemporaryDirectory() as out:
            processes.train(settings, Path(out), cache=cache)
            arguments = ("peers/acting.py", call, out, settings["env"])
            return processes.script(sys.executable, *arguments, cache=cache)
    if trainer in OURS:
        summary = processes.train(settings | OURS[trainer], cache=cache)
        return {name: summary[name] for name in (*_KEPT, "seconds_in")}
    if trainer == ALONE:
        result = processes.script(sys.executable, "ceilings.py", "envs", [settings])
        return {"steps_per_second": result.pop("rates")[0], **result}
    python = install.python_of(trainer)
    if trainer == REJAX:
        return processes.script(python, "peers/run_rejax.py", settings, cache=cache)
    package = {SB3: "stable_baselines3", CONTRIB: "sb3_contrib"}.get(trainer, "sbx")
    return processes.script(python, "peers/run_sb3.py", package, settings, cache=cache)


def measure(workload: Workload, repeats: int, scratch: Path) -> Result:
    """Times a workload. Each trainer starts with an empty cache, so its first repeat compiles."""
    runs: dict[str, list[Result]] = {trainer: [] for trainer in workload.iterations}
    for repeat in range(repeats):
        for trainer, results in runs.items():
            if not (repeat and trainer in workload.once):
                results.append(rate_of(trainer, sized(workload, trainer), scratch / trainer))
                say(f"{workload.title}: {trainer} {results[-1]['steps_per_second']:,.0f} steps/s")
    return {
        "title": workload.title,
        "settings": workload.settings,
        "must": workload.must,
        "goal": workload.goal,
        "flops_per_step": flops_per_step(workload),
        "runs": runs,
    }


def sized(workload: Workload, trainer: str) -> dict[str, Any]:
    """Returns a workload's settings, with one trainer's budget of steps."""
    steps_per_iteration = workload.settings["num_envs"] * workload.settings["rollout_length"]
    settings = workload.settings | {"steps": workload.iterations[trainer] * steps_per_iteration}
    return settings | ({"call": workload.call} if workload.call else {})


def solve(trainer: str, steps: int, seed: int, scratch: Path) -> Result:
    """Times CartPole from launch to a saved policy, and then evaluates that policy."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    if trainer == "jaxrl":
        settings = {"env": SOLVING["env"], "steps": steps, "seed": seed}
        result = processes.train(settings, out, cache=scratch / "cache")
        mean_return = processes.evaluate(out, _EPISODES, cache=scratch / "cache")
    else:
        peer = (install.python_of(trainer), "peers/run_sb3.py", "stable_baselines3")
        settings = SOLVING | {"steps": steps, "seed": seed}
        model = str(out / "model.zip")
        result = processes.script(*peer, settings | {"save": model})
        evaluation = settings | {"evaluate": model, "episodes": _EPISODES}
        mean_return = processes.script(*peer, evaluation)["mean_return"]
    seconds = result["wall_seconds"]
    say(f"solving: {trainer}, {steps:,} steps, seed {seed}: {mean_return} in {seconds:.1f} s")
    return {name: result[name] for name in _KEPT} | {
        "seed": seed,
        "steps": steps,
        "score": mean_return,
    }


def measure_solving(scratch: Path) -> Result:
    processes.train({"env": SOLVING["env"], "steps": 1}, cache=scratch / "cache")  # Warm-up.
    runs: dict[str, list[Result]] = {trainer: [] for trainer in SOLVING_STEPS}
    for seed in range(3):
        for trainer, steps in SOLVING_STEPS.items():
            runs[trainer].append(solve(trainer, steps, seed, scratch))
    return {"must": 1.5, "goal": 3, "solved": SOLVED, "runs": runs}


def find_budgets(scratch: Path) -> None:
    """Prints the smallest budget with which each trainer solves CartPole on three seeds."""
    for trainer in SOLVING_STEPS:
        for steps in BUDGETS:
            if all(solve(trainer, steps, seed, scratch)["score"] >= SOLVED for seed in range(3)):
                print(f"{trainer}: {steps:,} steps")
                break
        else:
            print(f"{trainer}: not solved within {BUDGETS[-1]:,} steps")


def run_all(names: list[str], repeats: int, out: Path, scratch: Path) -> Result:
    machine = processes.script(sys.executable, "ceilings.py", "machine")
    chosen = {n: w for n, w in workloads(machine["platform"]).items() if n in names}
    trainers = {trainer for workload in chosen.values() for trainer in workload.iterations}
    if "solve" in names:
        trainers.add(SB3)
    for peer in sorted(trainers - {*OURS, ALONE}):
        install.python_of(peer)

    began = time.monotonic()
    results = {"machine": machine, "workloads": {}}
    env_runs = {n: sized(w, "jaxrl") for n, w in chosen.items() if w.has_ceiling}
    halved = [run | {"steps": run["steps"] // 2} for run in env_runs.values()]
    rates = processes.script(sys.executable, "ceilings.py", "envs", halved)["rates"]
    alone = dict(zip(env_runs, rates, strict=True))
    out.mkdir(parents=True, exist_ok=True)
    try:
        for name, workload in chosen.items():
            measured = measure(workload, repeats, scratch / name)
            results["workloads"][name] = measured | {"envs_alone": alone.get(name)}
        if "solve" in names:
            results["solve"] = measure_solving(scratch)
    finally:  # What has been measured is kept, whatever fails.
        results["seconds"] = time.monotonic() - began
        print(report.write(results, out))
        say(f"wrote {out}")
    return results


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def main() -> None:
    known = [*workloads("cpu"), "solve"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(known))
    parser.add_argument("--repeats", type=int, default=3, help="the runs of each trainer [3]")
    parser.add_argument("--out", type=Path, help="the folder to write [runs/bench-DATE-TIME]")
    parser.add_argument(
        "--find-budgets", action="store_true", help="only search the budgets that solve CartPole"
    )
    parser.add_argument("--store", action="store_true", help=publish.STORE_HELP)
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(known)):
        parser.error(f"unknown workload {', '.join(unknown)}. Choose from {', '.join(known)}.")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1.")
    out = arguments.out or Path("runs", time.strftime("bench-%Y%m%d-%H%M%S"))
    if (out / report.RESULTS).exists():
        parser.error(f"{out} holds results already. Choose another --out.")
    try:
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.find_budgets:
                find_budgets(Path(scratch))
            else:
                results = run_all(arguments.names or known, arguments.repeats, out, Path(scratch))
                if arguments.store:
                    publish.store_speeds(results)
    except (processes.ChildError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: a trainer or its install failed: {error}")


if __name__ == "__main__":
    main()
