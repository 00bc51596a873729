"""Reproduces the learning table of docs/performance.md: presets only, over several seeds.

python benchmarks/learning.py                   # every row but Pong
python benchmarks/learning.py hopper pong --seeds 0
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jaxrl

EPISODES = 100
TASKS = Path(__file__).with_name("tasks.py")


class Row(NamedTuple):
    env: str
    backend: str
    steps: int
    target: float | None
    episodes: int = EPISODES
    settings: tuple[tuple[str, Any], ...] = ()  # beside the preset


def _recall(core: str) -> Row:
    target = None if core == "none" else 0.9
    return Row(f"{TASKS}:Recall", "gymnasium", 60_000, target, 400, (("core", core),))


ROWS = {
    "cartpole-gymnax": Row("CartPole-v1", "gymnax", 100_000, 475),
    "cartpole-envpool": Row("CartPole-v1", "envpool", 100_000, 475),
    "pendulum": Row("Pendulum-v1", "gymnax", 200_000, -200),
    "minatar": Row("Breakout-MinAtar", "gymnax", 5_000_000, 30),
    "halfcheetah": Row("HalfCheetah-v4", "envpool", 1_000_000, 3000),
    "hopper": Row("Hopper-v4", "envpool", 1_000_000, 2200),
    "lunarlander": Row("LunarLander-v3", "gymnasium", 500_000, 200),
    "doorkey": Row("MiniGrid-DoorKey-5x5-v0", "gymnasium", 100_000, 0.9),
    **{f"recall-{core}": _recall(core) for core in ("lstm", "ln-lstm", "gru", "none")},
    "reach": Row(f"{TASKS}:Reach", "gymnasium", 100_000, 0.9),
    "pong": Row("Pong-v5", "envpool", 1_499_136, 18, episodes=20),
}


def measure(name: str, seeds: list[int], out: Path) -> dict[str, Any]:
    row, training, evaluation = ROWS[name], [], []
    for seed in seeds:
        folder = out / f"{name}-{seed}"
        settings = {"backend": row.backend, "steps": row.steps, **dict(row.settings)}
        run = jaxrl.train("ppo", row.env, seed=seed, out=folder, **settings)
        training.append(run.summary["members"][0]["mean_return"])
        evaluation.append(jaxrl.evaluate(run, episodes=row.episodes, seed=seed).mean)
    return {
        **row._asdict(),
        "env": row.env.rpartition(":")[2] + "".join(f", {n} {x}" for n, x in row.settings),
        "steps_taken": run.summary["steps"],
        "versions": run.summary["versions"],
        "devices": run.summary["devices"],
        "seeds": seeds,
        "training": training,
        "evaluation": evaluation,
    }


def table(results: list[dict[str, Any]]) -> str:
    def cell(scores: list[float]) -> str:
        form = ".2f" if max(map(abs, scores)) <= 1 else ".1f"
        return f"**{statistics.fmean(scores):{form}}** ({', '.join(f'{x:{form}}' for x in scores)})"

    lines = ["| Env | Back end | Steps | Target | Evaluation | End of training |", "|---" * 6 + "|"]
    for r in results:
        met = r["target"] is None or statistics.fmean(r["evaluation"]) >= r["target"]
        target = f"{r['target'] or 'none'}{'' if met else ' (missed)'}"
        lines.append(
            f"| {r['env']} | {r['backend']} | {r['steps_taken']:,} | {target} "
            f"| {cell(r['evaluation'])} | {cell(r['training'])} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="keeps the runs and learning.json")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"unknown row {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}.")
    out = arguments.out
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        out = Path(tempfile.mkdtemp(prefix="learning-", dir="runs"))
    results = []
    for name in arguments.rows or [name for name in ROWS if name != "pong"]:
        try:
            results.append(measure(name, arguments.seeds, out))
        except jaxrl.UsageError as error:
            parser.error(str(error))
        (out / "learning.json").write_text(json.dumps(results, indent=2))
    print(table(results))


if __name__ == "__main__":
    main()
