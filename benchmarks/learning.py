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

import gymnasium

import jaxrl
from jaxrl import cli

EPISODES = 100
TASKS = Path(__file__).with_name("tasks.py")


class Row(NamedTuple):
    env: str
    backend: str
    steps: int
    target: float | None
    episodes: int = EPISODES
    settings: tuple[tuple[str, Any], ...] = ()  # beside the preset
    algo: str = "ppo"
    seeds: tuple[int, ...] = (0, 1, 2)


def _recall(core: str) -> Row:
    target = None if core == "none" else 0.9
    return Row(f"{TASKS}:Recall", "gymnasium", 60_000, target, 400, (("core", core),))


def _classic(algo: str, *budgets: int) -> dict[str, Row]:
    """The budgets are the RL Zoo's, and for ACER those of Stable-Baselines' zoo."""
    targets = {"CartPole-v1": 475, "Acrobot-v1": -100, "MountainCar-v0": None, "Pendulum-v1": -250}
    return {
        f"{algo}-{env[:-3].lower()}": Row(env, "gymnax", steps, target, algo=algo)
        for (env, target), steps in zip(targets.items(), budgets, strict=False)
    }


def _goals(algo: str, env: str, backend: str, steps: int, hindsight: str, **more: Any) -> Row:
    settings = (("hindsight", hindsight), *more.items(), _SUCCESS)
    return Row(env, backend, steps, None if hindsight == "none" else 0.9, 200, settings, algo, (0,))


_SUCCESS = ("log_info", "is_success")  # such a row's score is the share of successes
_IMITATED = (
    ("CartPole-v1", "gymnax", 300_000, EPISODES),
    ("Pendulum-v1", "gymnax", 300_000, EPISODES),
    ("Hopper-v4", "envpool", 500_000, 30),
)
_BITS = {"gamma": 0.95, "train_freq": 8, "batch_size": 128}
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
    **_classic("a2c", 500_000, 500_000, 1_000_000, 1_000_000),
    **_classic("trpo", 100_000, 100_000, 100_000, 100_000),
    **_classic("acer", 500_000, 500_000, 1_000_000),
    **_classic("dqn", 50_000, 100_000, 120_000),
    "sac-pendulum": Row("Pendulum-v1", "gymnax", 20_000, -250, algo="sac"),
    "trpo-halfcheetah": Row("HalfCheetah-v4", "envpool", 1_000_000, 1500, 20, algo="trpo"),
    "sac-halfcheetah": Row("HalfCheetah-v4", "envpool", 60_000, 2000, 20, algo="sac", seeds=(0,)),
    **{
        f"{algo}-minatar": Row("Breakout-MinAtar", "gymnax", 2_000_000, 6, algo=algo, seeds=(0,))
        for algo in ("a2c", "acer", "dqn")
    },
    **{
        f"{algo}-{env[:-3].lower()}": Row(env, backend, steps, None, episodes, algo=algo)
        for env, backend, budget, episodes in _IMITATED
        for algo, steps in (("bc", 20_480), ("gail", budget))
    },
    "dqn-bits": _goals("dqn", f"{TASKS}:BitFlipping", "gymnasium", 100_000, "none", **_BITS),
    "her-bits": _goals("dqn", f"{TASKS}:BitFlipping", "gymnasium", 100_000, "future", **_BITS),
    "her-fetch": _goals("sac", "FetchReach-v4", "envpool", 20_000, "future"),
}


def teach(row: Row, out: Path) -> tuple[Path, float, float]:
    """Four episodes of PPO's preset with seed 0; that expert's score; and 90% of it.

    Where scores are negative, the 90% are of the way from random actions to the expert.
    """
    folder, data = out / f"expert-{row.env}", out / f"expert-{row.env}.npz"
    if not data.exists():
        jaxrl.train("ppo", row.env, backend=row.backend, out=folder)
        cli.main(["record", str(folder), "--episodes=4", "--seed=100", f"--dataset={data}"])
    score, floor = jaxrl.evaluate(folder, episodes=row.episodes).mean, 0.0
    if score < 0:
        env = gymnasium.make(row.env)
        env.action_space.seed(0)
        for seed in range(EPISODES):
            env.reset(seed=seed)
            done = False
            while not done:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                floor, done = floor + float(reward) / EPISODES, terminated or truncated
    return data, score, round(floor + 0.9 * (score - floor))


def measure(name: str, seeds: list[int] | None, out: Path) -> dict[str, Any]:
    row, training, evaluation = ROWS[name], [], []
    taught, note = {}, "".join(f", {n} {x}" for n, x in row.settings[:1])
    if row.algo in ("bc", "gail"):
        taught["expert"], score, target = teach(row, out)
        row, note = (
            row._replace(target=target if row.algo == "gail" else None),
            f", expert {score:.0f}",
        )
    for seed in (seeds := seeds or list(row.seeds)):
        folder = out / f"{name}-{seed}"
        settings = {"backend": row.backend, "steps": row.steps, **dict(row.settings)}
        run = jaxrl.train(row.algo, row.env, seed=seed, out=folder, **settings, **taught)
        training.append(run.summary["members"][0]["mean_return"])
        scores = jaxrl.evaluate(run, episodes=row.episodes, seed=seed)
        evaluation.append(statistics.fmean(scores.info.get(_SUCCESS[1], scores.returns)))
    return {
        **row._asdict(),
        "env": row.env.rpartition(":")[2] + note,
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
        each = f" ({', '.join(f'{x:{form}}' for x in scores)})" if len(scores) > 1 else ""
        return f"**{statistics.fmean(scores):{form}}**{each}"

    head = "| Algorithm | Env | Back end | Steps | Target | Evaluation | End of training |"
    lines = [head, "|---" * 7 + "|"]
    for r in results:
        met = r["target"] is None or statistics.fmean(r["evaluation"]) >= r["target"]
        target = f"{r['target'] or 'none'}{'' if met else ' (missed)'}"
        lines.append(
            f"| {r['algo'].upper()} | {r['env']} | {r['backend']} | {r['steps_taken']:,} "
            f"| {target} | {cell(r['evaluation'])} | {cell(r['training'])} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, help="[0 1 2, or for some slow rows 0]")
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
