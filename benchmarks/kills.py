"""Kills runs with SIGKILL at random moments, resumes them, and compares them with unbroken ones.

    python benchmarks/kills.py                  # 20 kills each on gymnax, Atari and MuJoCo
    python benchmarks/kills.py mujoco --kills 3

Every second kill falls inside a save. The others fall during training or during start-up, in turn.
It exits with 1 if a killed run ends differently from the unbroken one.
"""

import argparse
import csv
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors

_SMALL = ["--num-envs=4", "--rollout-length=32", "--epochs=2", "--eval-episodes=2"]
_HOST = ["--exact-resume", "--env-groups=2"]
CASES = {
    "gymnax": ["Breakout-MinAtar", *_SMALL, "--seeds=0:2", "--sweep=hidden=8,16"],
    "atari": ["ALE/Breakout-v5", *_SMALL, *_HOST, "--hidden=32", "--eval-max-steps=60"],
    "mujoco": ["Hopper-v4", *_SMALL, *_HOST, "--log-info=x_position"],
}
_ITERATION = 4 * 32
_TIMES = ("seconds", "steps_per_second", "t")
_TIMEOUT_SECONDS = 600


def outcome(run: Path) -> dict[str, Any]:
    """Returns a run's results, logs and policy checksums, without any times."""
    found = {"members": json.loads((run / "summary.json").read_text())["members"]}
    for file in run.glob("*.csv"):
        rows = csv.DictReader(x for x in file.read_text().splitlines() if not x.startswith("#"))
        found[file.name] = [{n: x for n, x in row.items() if n not in _TIMES} for row in rows]
    for file in run.glob("*.safetensors"):
        with safetensors.safe_open(file, "numpy") as stored:
            found[file.name] = stored.metadata()["sha256"]
    return found


def launch(train: list[str], run: Path, wait: Callable[[Callable[..., None]], None]) -> bool:
    """Starts or resumes the run, and kills it when `wait` returns. Returns whether it was alive."""
    words = ["resume", str(run)] if (run / "config.toml").exists() else [*train, f"--out={run}"]
    with tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen([sys.executable, "-m", "jaxrl", *words], stderr=errors)
        deadline = time.monotonic() + _TIMEOUT_SECONDS

        def until(happened: Callable[[], bool]) -> None:
            while child.poll() is None and not happened():
                if time.monotonic() > deadline:
                    sys.exit(f"error: `jaxrl {words[0]}` took over {_TIMEOUT_SECONDS} s")
                time.sleep(0.01)

        try:
            wait(until)
            status = child.poll()
        finally:
            child.kill()
            child.wait()
        errors.seek(0)
        if status:
            sys.exit(f"error: `jaxrl {words[0]}` ended with {status}:\n{errors.read()}")
    return status is None


def trial(name: str, kills: int, rng: random.Random, scratch: Path) -> bool:
    """Kills and resumes one case, and returns whether it ended as the unbroken run did."""
    saves = 4 * kills + 2
    every = {"checkpoint-every": 2, "log-every": 3, "eval-every": 5, "steps": 2 * saves}
    train = ["train", "ppo", *CASES[name], *(f"--{n}={x * _ITERATION}" for n, x in every.items())]
    whole = scratch / f"{name}-whole"
    run = scratch / name
    began = time.monotonic()
    launch(train, whole, lambda until: until(lambda: False))
    summary = json.loads((whole / "summary.json").read_text())
    period = summary["seconds"] / saves
    start_up = time.monotonic() - began - summary["seconds"]
    partial = run / "checkpoints/partial"
    moments = itertools.cycle(["save", "step", "save", "start"])

    def wait(until: Callable[..., None]) -> None:
        moment = next(moments)
        events = set(run.rglob("events*"))
        if moment != "start":
            until(lambda: set(run.rglob("events*")) != events)  # Each launch opens a new file.
        if moment == "save":
            stale = partial.exists()
            opened = time.time()
            until(lambda: _changed_since(partial, opened if stale else 0))
        longest = {"start": start_up, "step": 4 * period, "save": summary["save_seconds"]}[moment]
        end = time.monotonic() + rng.uniform(0, longest)
        until(lambda: time.monotonic() > end)
        in_saves.append(moment == "save" and partial.exists())

    in_saves: list[bool] = []
    landed = sum(launch(train, run, wait) for _ in range(kills))
    reached = max((int(x.name) for x in partial.parent.glob("[0-9]*")), default=0)
    launch(train, run, lambda until: until(lambda: False))
    ours = outcome(run)
    expected = outcome(whole)
    differ = sorted(key for key in ours | expected if ours.get(key) != expected.get(key))
    print(
        f"{name}: {landed} kills, {sum(in_saves)} or more inside a checkpoint's write, up to step "
        f"{reached:,} of {summary['steps']:,}: "
        + (f"DIFFERENT {', '.join(differ)}" if differ else f"the same {', '.join(sorted(ours))}"),
        flush=True,
    )
    return not differ


def _changed_since(path: Path, moment: float) -> bool:
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--kills", type=int, default=20, help="the kills of each case [20]")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the kills' times [0]")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.cases) - CASES.keys()):
        parser.error(f"unknown case {', '.join(unknown)}. Choose from {', '.join(CASES)}.")
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        same = [
            trial(case, arguments.kills, rng, Path(scratch)) for case in arguments.cases or CASES
        ]
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
