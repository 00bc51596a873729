"""Lists the rows of the learning table, and fills each by `jaxrl benchmark` and `jaxrl report`.

python benchmarks/learning.py                   # every row but the long ones and the JAX suites
python benchmarks/learning.py hopper pong --seeds 0
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas
import publish

import jaxrl
from jaxrl import cli
from jaxrl.config.user_code import ObjectRef

EPISODES = 100
TASKS = Path(__file__).with_name("tasks.py")
DEVICE_TASKS = TASKS.with_name("device_tasks.py")


class Row(NamedTuple):
    """One row of the table: what to train, and on how many episodes to evaluate it."""

    env: str
    backend: str
    steps: int
    episodes: int = EPISODES
    settings: tuple[tuple[str, Any], ...] = ()  # These override the preset.
    algo: str = "ppo"
    label: str = ""  # The default is the first of the settings.
    stochastic: bool = False


def _recall(core: str) -> Row:
    return Row(f"{TASKS}:Recall", "gymnasium", 60_000, (("core", core),))


def _classic(algo: str, *budgets: int) -> dict[str, Row]:
    """A2C's and TRPO's budgets are the RL Zoo's, and ACER's those of Stable-Baselines' zoo."""
    envs = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1")
    return {
        f"{algo}-{env[:-3].lower()}": Row(env, "gymnax", steps, algo=algo)
        for env, steps in zip(envs, budgets, strict=False)
    }


def _goals(algo: str, env: str, backend: str, steps: int, hindsight: str, **more: Any) -> Row:
    settings = (("hindsight", hindsight), *more.items(), _SUCCESS)
    return Row(env, backend, steps, 200, settings, algo)


def _teams(name: str, row: Row) -> dict[str, Row]:
    talks = {"communication": "commnet"}
    networks: dict[str, dict[str, Any]] = {
        "independent": {},
        "commnet": talks,
        "central": talks | {"central_critic": True},
        "reconstruction": talks | {"reconstruction": True},
        "map": {"communication": "map", "message_size": 8, "shared_trunk": True},
    }
    return {
        f"{name}-{label}": row._replace(settings=tuple(settings.items()), label=label)
        for label, settings in networks.items()
    }


def _atari(game: str, steps: int, algo: str = "ppo") -> Row:
    """Actions are sampled, since the most likely ones can repeat until the game's time limit."""
    return Row(f"{game}-v5", "envpool", steps, 20, algo=algo, stochastic=True)


def _pairs(autoregressive: bool) -> Row:
    settings = (("autoregressive", autoregressive),)
    return Row(f"{DEVICE_TASKS}:Pairs", "gymnax", 60_000, 1000, settings, stochastic=True)


def _imagining(given: str) -> Row:
    return Row("Breakout-MinAtar", "gymnax", 300_000, 100, (("imagination_input", given),), "i2a")


_SUCCESS = ("log_info", "is_success")  # Such a row reports the share of successes, not the return.
_IMITATED = (
    ("CartPole-v1", "gymnax", 300_000, EPISODES),
    ("Pendulum-v1", "gymnax", 300_000, EPISODES),
    ("Hopper-v4", "envpool", 500_000, 30),
)
_CONTINUOUS = (
    ("Pendulum-v1", "gymnax", 20_000, EPISODES),
    ("MountainCarContinuous-v0", "gymnax", 20_000, EPISODES),
    ("InvertedDoublePendulum-v4", "envpool", 30_000, 20),
    ("Reacher-v4", "envpool", 20_000, EPISODES),
    ("PointMaze_OpenDense-v3", "envpool", 50_000, 20),
)
_BITS = {"gamma": 0.95, "train_freq": 8, "batch_size": 128}
ROWS = {
    "cartpole-gymnax": Row("CartPole-v1", "gymnax", 100_000),
    "cartpole-envpool": Row("CartPole-v1", "envpool", 100_000),
    "pendulum": Row("Pendulum-v1", "gymnax", 200_000),
    "minatar": Row("Breakout-MinAtar", "gymnax", 5_000_000),
    "halfcheetah": Row("HalfCheetah-v4", "envpool", 1_000_000),
    "hopper": Row("Hopper-v4", "envpool", 1_000_000),
    "walker2d": Row("Walker2d-v4", "envpool", 1_000_000),
    "lunarlander": Row("LunarLander-v3", "gymnasium", 500_000),
    "doorkey": Row("MiniGrid-DoorKey-5x5-v0", "gymnasium", 100_000),
    **{f"recall-{core}": _recall(core) for core in ("lstm", "ln-lstm", "gru", "none")},
    "reach": Row(f"{TASKS}:Reach", "gymnasium", 100_000),
    **_classic("a2c", 500_000, 500_000, 1_000_000, 1_000_000),
    **_classic("trpo", 100_000, 100_000, 100_000, 100_000),
    **_classic("acer", 500_000, 500_000, 1_000_000),
    **_classic("dqn", 100_000, 100_000, 100_000),
    **_classic("rainbow", 100_000, 100_000, 100_000),
    **_classic("pqn", 500_000, 500_000, 500_000),
    "pqn-minatar": Row("Breakout-MinAtar", "gymnax", 10_000_000, algo="pqn"),
    **{
        f"pqn-{game.lower()}": Row(f"{game}-MinAtar", "gymnax", 2_000_000, algo="pqn")
        for game in ("Asterix", "SpaceInvaders")
    },
    "sac-pendulum": Row("Pendulum-v1", "gymnax", 20_000, algo="sac"),
    **{
        f"{algo}-{env[:-3].lower()}": Row(env, backend, steps, episodes, algo=algo)
        for algo in ("td3", "crossq")
        for env, backend, steps, episodes in _CONTINUOUS
    },
    **{
        f"flashsac-{env[:-3].lower()}": Row(env, backend, steps, episodes, algo="flashsac")
        for env, backend, steps, episodes in _CONTINUOUS[:2]
    },
    "trpo-halfcheetah": Row("HalfCheetah-v4", "envpool", 1_000_000, 20, algo="trpo"),
    "sac-halfcheetah": Row("HalfCheetah-v4", "envpool", 60_000, 20, algo="sac"),
    **{
        f"{algo}-minatar": Row("Breakout-MinAtar", "gymnax", 2_000_000, algo=algo)
        for algo in ("a2c", "acer", "dqn")
    },
    **{
        f"{algo}-{env[:-3].lower()}": Row(env, backend, steps, episodes, algo=algo)
        for env, backend, budget, episodes in _IMITATED
        for algo, steps in (("bc", 20_480), ("gail", budget))
    },
    "dqn-bits": _goals("dqn", f"{TASKS}:BitFlipping", "gymnasium", 100_000, "none", **_BITS),
    "her-bits": _goals("dqn", f"{TASKS}:BitFlipping", "gymnasium", 100_000, "future", **_BITS),
    "her-fetch": _goals("sac", "FetchReach-v4", "envpool", 20_000, "future"),
    **{
        f"{algo}-fetch": _goals(algo, "FetchReach-v4", "envpool", 20_000, "future")
        for algo in ("td3", "crossq")
    },
    **_teams("whisper", Row(f"{DEVICE_TASKS}:Whisper", "gymnax", 40_000, 400)),
    **_teams("predators", Row("PredatorPrey-jaxrl", "gymnax", 400_000, 400)),
    "spread": Row("mpe2.simple_spread_v4:parallel_env", "gymnasium", 100_000),
    "beacon": Row("Beacon-jaxrl", "gymnax", 50_000),
    "pairs-autoregressive": _pairs(True),
    "pairs-independent": _pairs(False),
    "i2a-codes": _imagining("codes"),
    "i2a-frames": _imagining("frames"),
    "i2a-model-free": Row("Breakout-MinAtar", "gymnax", 300_000, algo="a2c"),
}
# These are the rows of docs/suites.md. Each needs its suite's extra.
SUITE_ROWS = {
    "playground": Row("CartpoleBalanceSparse", "playground", 3_000_000, 32),
    "brax": Row("hopper", "brax", 2_000_000, 32, (("env_kwargs", {"backend": "spring"}),)),
    "craftax": Row("Craftax-Classic-Symbolic-v1", "craftax", 1_000_000, stochastic=True),
    "jumanji": Row("Game2048-v1", "jumanji", 2_000_000),
    "navix": Row("Navix-DoorKey-Random-6x6-v0", "navix", 1_000_000),
    "jaxmarl": Row(
        "HeuristicEnemySMAX", "jaxmarl", 1_000_000, 200, (("env_kwargs", {"scenario": "3m"}),)
    ),
}
# Each seed of these takes a core for several minutes.
LONG_ROWS = {
    "pong": Row("Pong-v5", "envpool", 1_000_000, episodes=20),
    **{
        game.lower(): _atari(game, 1_000_000)
        for game in ("BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert", "Breakout")
    },
    "breakout-10m": _atari("Breakout", 10_000_000),
    **{f"{game.lower()}-pqn": _atari(game, 262_144, "pqn") for game in ("Breakout", "Qbert")},
    **{
        f"flashsac-{task.lower()}": Row(f"{task}-v4", "envpool", 100_000, 20, algo="flashsac")
        for task in ("HalfCheetah", "Walker2d", "Ant", "Humanoid")
    },
}
ROWS |= SUITE_ROWS | LONG_ROWS


def record_expert(row: Row, out: Path) -> tuple[Path, float]:
    """Trains PPO's preset with seed 0, and returns four of its episodes and its mean return."""
    folder = out / f"expert-{row.env}"
    data = out / f"expert-{row.env}.npz"
    if not data.exists():
        jaxrl.train("ppo", row.env, backend=row.backend, out=folder)
        cli.main(["record", str(folder), "--episodes=4", "--seed=100", f"--dataset={data}"])
    return data, jaxrl.evaluate(folder, episodes=row.episodes).mean


def _last_success(run: str, member: int) -> float:
    evaluations = pandas.read_csv(Path(run) / "evaluations.csv")
    return evaluations["is_success"][evaluations["member"] == member].iloc[-1]


def measure(name: str, seeds: list[int] | None, out: Path) -> dict[str, Any]:
    """Runs one row as a benchmark, and returns the scores that its report gives each seed."""
    row = ROWS[name]
    seeds = seeds or publish.read("learning").get(name, {}).get("seeds", [0, 1, 2])
    settings = dict(row.settings) | ({"eval_stochastic": True} if row.stochastic else {})
    note = f", {row.label}" if row.label else "".join(f", {n} {x}" for n, x in row.settings[:1])
    if row.algo in ("bc", "gail"):
        settings["expert"], mean_return = record_expert(row, out)
        note = f", expert {mean_return:.0f}"
    settings |= {"steps": row.steps, "eval_every": row.steps, "eval_episodes": row.episodes}
    folder = jaxrl.benchmark(
        [row.algo], [row.env], out=out / name, seeds=seeds, backend=row.backend, **settings
    )

    def scores(metric: str) -> Any:
        report = jaxrl.report(folder, out=out / f"{name}-{metric}", metric=metric, trust=True)
        return report.scores.set_index("seed").loc[seeds]

    evaluation = scores("eval_mean")
    if _SUCCESS in row.settings:
        evaluation["score"] = list(map(_last_success, evaluation["run"], evaluation["member"]))
    return {
        "name": name,
        **row._asdict(),
        "env": ObjectRef(row.env).short_name + note,
        "steps_taken": int(evaluation["steps"].max()),
        "seeds": seeds,
        "training": scores("episode_return")["score"].tolist(),
        "evaluation": evaluation["score"].tolist(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument(
        "--seeds", nargs="+", type=int, help="[those of the stored result, or 0 1 2]"
    )
    parser.add_argument("--out", type=Path, help="keeps the runs and learning.json")
    parser.add_argument("--store", action="store_true", help=publish.STORE_HELP)
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - ROWS.keys():
        parser.error(f"unknown row {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}.")
    out = arguments.out
    if out is None:
        Path("runs").mkdir(exist_ok=True)
        out = Path(tempfile.mkdtemp(prefix="learning-", dir="runs"))
    results = []
    for name in arguments.rows or [name for name in ROWS if name not in SUITE_ROWS | LONG_ROWS]:
        try:
            results.append(measure(name, arguments.seeds, out))
        except jaxrl.UsageError as error:
            parser.error(str(error))
        print(name, *(f"{score:.4g}" for score in results[-1]["evaluation"]))
        (out / "learning.json").write_text(json.dumps(results, indent=2))
    if arguments.store:
        publish.store_learning(results)


if __name__ == "__main__":
    main()
