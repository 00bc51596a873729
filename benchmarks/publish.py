"""Writes the tables of the README and the docs from the files in benchmarks/results.

    python benchmarks/learning.py hopper --store      # measures, stores, and rewrites the tables
    python benchmarks/publish.py                      # only rewrites the tables
    python benchmarks/publish.py runs/x/learning.json --commit abc1234

`bench.py`, `suites.py`, `time_to_score.py` and `tuning.py` take `--store` too. The last form stores
what an earlier run of `learning.py` or `bench.py` wrote on this machine.

Each file holds one result for each row, with its machine, commit, seeds and command. A result that
is marked as `rounded` was copied from the manual, and its commit is the one that first showed it.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import Any

import processes
import report
from report import Result
from workloads import ALONE, OURS

ROOT = processes.HERE.parent
RESULTS = processes.HERE / "results"
PAGES = [ROOT / name for name in ("README.md", "docs/performance.md", "docs/suites.md")]
STORE_HELP = "keep the results in benchmarks/results, and rewrite the docs' tables"
_TABLE = re.compile(r"(<!-- generated: (\w+) -->\n)(?:\|.*\n)*")
_HEADLINES = ("pong", "halfcheetah", "cartpole-small", "lunarlander-lstm", "dqn", "sac")
_SUITES = ("playground", "brax", "craftax", "jumanji", "navix", "jaxmarl")
_OTHER_ENV_LIBRARY = ("a2c-gymnax", "trpo-gymnax")  # Their ratios compare the envs too.
_ALGORITHMS = (
    "PPO",
    "A2C",
    "TRPO",
    "ACER",
    "DQN",
    "Rainbow",
    "PQN",
    "SAC",
    "TD3",
    "CrossQ",
    "FlashSAC",
    "BC",
    "GAIL",
    "I2A",
)


def read(kind: str) -> dict[str, Result]:
    """Returns the stored results of one benchmark, by the names of its rows."""
    file = RESULTS / f"{kind}.json"
    return json.loads(file.read_text("utf-8")) if file.exists() else {}


def write(kind: str, rows: dict[str, Result]) -> None:
    """Writes a benchmark's file with one line for each row, so that a change shows in a diff."""
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    (RESULTS / f"{kind}.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")


def store(
    kind: str, rows: dict[str, Result], machine: Result | None = None, commit: str | None = None
) -> None:
    """Replaces these rows of a benchmark's file, and rewrites the tables.

    The machine and the commit are by default this machine and the working tree.
    """
    machine = machine or processes.script(sys.executable, "ceilings.py", "machine")
    origin = {
        "machine": {name: machine[name] for name in ("cpu", "cores", "device", "python", "jax")},
        "commit": _commit(commit),
    }
    write(kind, read(kind) | {name: origin | row for name, row in rows.items()})
    rewrite_pages()


def store_learning(results: list[Result], commit: str | None = None) -> None:
    """Stores what `learning.py` has measured."""
    kept = ("algo", "env", "backend", "steps_taken", "episodes", "evaluation", "training", "seeds")
    rows = {}
    for result in results:
        command = f"python benchmarks/learning.py {result['name']} {seed_flag(result['seeds'])}"
        rows[result["name"]] = {"command": command} | {name: result[name] for name in kept}
    store("learning", rows, commit=commit)


def store_speeds(results: Result, commit: str | None = None) -> None:
    """Stores what `bench.py` has measured."""
    rows = {}
    for name, workload in results["workloads"].items():
        if name not in _OTHER_ENV_LIBRARY:
            repeats = len(workload["runs"]["jaxrl"])
            rows[name] = {
                "command": f"python benchmarks/bench.py {name} --repeats {repeats}",
                "seeds": workload["settings"].get("seeds", [0]),
                "title": workload["title"],
                "envs_alone": workload["envs_alone"] and round(workload["envs_alone"]),
                "trainers": compared(workload["runs"], "steps_per_second"),
            }
    if "solve" in results:
        runs = results["solve"]["runs"]
        rows["solve"] = {
            "command": "python benchmarks/bench.py solve",
            "seeds": [run["seed"] for run in runs["jaxrl"]],
            "title": "PPO, seconds from launch to a solved CartPole",
            "trainers": compared(runs, "wall_seconds"),
        }
    store("speed", rows, results["machine"], commit)


def compared(runs: dict[str, list[Result]], measure: str) -> dict[str, Result]:
    """Returns each trainer's median and range of a rate or a time, and how much faster jaxrl is."""
    jaxrl_median = median(run[measure] for run in runs["jaxrl"])
    trainers = {}
    for trainer, repeats in runs.items():
        values = [run[measure] for run in repeats]
        ratio = jaxrl_median / median(values)
        trainers[trainer] = {
            "median": round(median(values), 1),
            "range": [round(min(values), 1), round(max(values), 1)],
            "ratio": round(ratio if measure == "steps_per_second" else 1 / ratio, 2),
            "returns": [
                run[key] for run in repeats for key in ("mean_return", "score") if key in run
            ],
        }
    return trainers


def seed_flag(seeds: list[int]) -> str:
    return f"--seeds {' '.join(map(str, seeds))}"


def with_tables(page: str) -> str:
    """Returns a page's text with each generated table made anew."""
    return _TABLE.sub(lambda found: f"{found[1]}{_TABLES[found[2]]()}\n", page)


def rewrite_pages() -> None:
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")


def _commit(revision: str | None) -> str:
    def git(*words: str) -> str:
        return subprocess.check_output(["git", "-C", ROOT, *words], text=True).strip()

    is_changed = not revision and git("status", "--porcelain", "jaxrl")
    name = git("rev-parse", "--short=7", f"{revision or 'HEAD'}^{{commit}}")
    return f"{name} with changes" if is_changed else name


def _origin(row: Result) -> str:
    machine = row["machine"]
    is_cpu = machine.get("device", "cpu") == "cpu"
    return f"{machine['cpu'] if is_cpu else machine['device']}, {row['commit']}"


def _fastest_rival(row: Result) -> str:
    """Returns the fastest other trainer, or what jaxrl is compared with if there is none."""
    rivals = [name for name in row["trainers"] if name != "jaxrl"]
    return min(rivals, key=lambda name: (name == ALONE, row["trainers"][name]["ratio"]))


def _median_and_range(trainer: Result) -> str:
    form = ",.0f" if trainer["median"] >= 50 else ".1f"
    low, high = trainer["range"]
    return f"{trainer['median']:{form}}" + (f" ({low:{form}} to {high:{form}})" * (low < high))


def _returns(values: list[float]) -> list[str]:
    largest = max(map(abs, values))
    form = ".2f" if largest < 10 else ".1f" if largest < 100 else ".0f"
    return [f"{x:{form}}" for x in values]


def _seeds(row: Result) -> str:
    return " ".join(map(str, row["seeds"]))


def _headlines() -> str:
    """Returns some of the speeds, the worst one, and all in which another trainer is faster."""
    speeds = read("speed")
    ratios = [
        (row["trainers"][rival]["ratio"], row, rival)
        for row in (*speeds.values(), *read("suites").values())
        if (rival := _fastest_rival(row)) not in (ALONE, *OURS)
    ]
    worst = min(ratio for ratio, _, _ in ratios)
    lines = [
        (ratio, [row["title"], f"{ratio:.2f}x", rival])
        for ratio, row, rival in ratios
        if ratio < 1 or ratio == worst or any(row is speeds.get(name) for name in _HEADLINES)
    ]
    ordered = [cells for _, cells in sorted(lines, reverse=True)]
    return report.markdown(["Workload", "jaxrl's speed", "Against"], ordered)


def _speed() -> str:
    lines = []
    for name, row in read("speed").items():
        rival = _fastest_rival(row)
        ours, theirs = row["trainers"]["jaxrl"], row["trainers"][rival]
        rates = [_median_and_range(ours), rival, _median_and_range(theirs)]
        alone = f"{row['envs_alone']:,}" if row.get("envs_alone") else ""
        ratio = f"**{theirs['ratio']:.2f}x**"
        lines.append([f"`{name}`", row["title"], *rates, ratio, alone, _origin(row)])
    head = ["Row", "Workload", "jaxrl", "Against", "Its figure", "jaxrl's speed", "Envs alone"]
    return report.markdown([*head, "Measured on"], lines)


def _suites() -> str:
    lines = []
    for name, row in read("suites").items():
        for trainer, found in row["trainers"].items():
            is_first = trainer == "jaxrl"
            ratio = "" if is_first else f"{found['ratio']:.2f}x"
            ratio = f"**{ratio}**" if trainer == _fastest_rival(row) else ratio
            first = (
                [f"`{name}`", f"{row['title']}, {row['steps']:,} steps"] if is_first else [""] * 2
            )
            returns = ", ".join(f"{x:.4g}" for x in found["returns"])
            origin = _origin(row) if is_first else ""
            lines.append([*first, trainer, f"{found['median']:,.0f}", ratio, returns, origin])
    head = ["Row", "Workload", "Trainer", "Steps/s", "jaxrl's speed", "Returns", "Measured on"]
    return report.markdown(head, lines)


def _time_to_score() -> str:
    lines = [
        [name, _seeds(row), *report.time_cells(row["runs"]), _origin(row)]
        for name, row in read("time_to_score").items()
    ]
    return report.markdown(["Task and trainer", "Seeds", *report.TIME_HEAD, "Measured on"], lines)


def _study() -> str:
    rows = read("study")
    fastest = next(iter(rows.values()))["seconds"]
    lines = []
    for name, row in rows.items():
        times = [f"{row['seconds']:,.0f}", f"{row['seconds'] / fastest:.1f}x"]
        work = [f"{row['pruned']:.0f}", f"{row['steps'] / 1e6:.1f}M", f"{row['best']:.0f}"]
        lines.append([name, *times, *work, _origin(row)])
    head = ["Study", "Seconds", "Relative", "Trials pruned", "Steps of all trials", "Best trial"]
    return report.markdown([*head, "Measured on"], lines)


def _learning(of_suites: bool) -> str:
    def evaluation(values: list[float]) -> str:
        if not values:
            return "unmeasured"
        mean, *each = _returns([fmean(values), *values])
        return f"**{mean}**" + f" ({', '.join(each)})" * (len(each) > 1)

    titles = {title.lower(): title for title in _ALGORITHMS}
    rows = [x for x in read("learning").items() if (x[1]["backend"] in _SUITES) == of_suites]
    rows.sort(key=lambda item: list(titles).index(item[1]["algo"]))
    lines = [
        [
            f"`{name}`",
            f"{titles[row['algo']]} on {row['env']}",
            f"{row['steps_taken']:,}",
            _seeds(row),
            evaluation(row["evaluation"]),
            *_returns([fmean(row["training"])]),
            _origin(row),
        ]
        for name, row in rows
    ]
    head = ["Row", "Task", "Steps", "Seeds", "Evaluation", "End of training", "Measured on"]
    return report.markdown(head, lines)


_TABLES: dict[str, Callable[[], str]] = {
    "headlines": _headlines,
    "speed": _speed,
    "suites": _suites,
    "time_to_score": _time_to_score,
    "study": _study,
    "learning": lambda: _learning(of_suites=False),
    "suite_learning": lambda: _learning(of_suites=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="a learning.json or a results.json")
    parser.add_argument("--commit", help="the code that the files were measured with")
    arguments = parser.parse_args()
    if arguments.files and not arguments.commit:
        parser.error("a file does not say which code it was measured with. Give --commit.")
    learning: list[Any] = []
    for file in arguments.files:
        results = json.loads(file.read_text("utf-8"))
        if isinstance(results, dict):
            store_speeds(results, arguments.commit)
        else:  # A file of one row may leave the row's name to its folder.
            learning += [{"name": file.parent.name} | result for result in results]
    if learning:
        store_learning(learning, arguments.commit)
    rewrite_pages()


if __name__ == "__main__":
    main()
