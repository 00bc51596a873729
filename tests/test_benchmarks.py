"""The benchmarks' arithmetic and plumbing. Their figures are no business of the tests."""

import importlib
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl.ops import minibatches
from tests.support import ROOT, population_for, python


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def test_jaxrl_takes_every_workloads_settings_and_the_solving_peer_gets_its_preset(module):
    workloads = module("workloads")
    for workload in workloads.workloads("cpu").values():
        assert population_for(**workload.settings).members
    preset = population_for("CartPole-v1").config.settings
    differing = {n for n, x in workloads.SOLVING.items() if n in preset and preset[n] != x}
    assert differing == {"hidden", "normalize_reward"}  # a list for a tuple; the peer has none
    assert list(preset["hidden"]) == workloads.SOLVING["hidden"]


def test_the_report_compares_medians_with_the_fastest_rival_and_names_a_miss(module, tmp_path):
    def runs(*rates):
        return [{"steps_per_second": x, "compile_seconds": 2, "peak_bytes": 1e9} for x in rates]

    workload = {"title": "Work", "must": 1.5, "goal": 2, "flops_per_step": 10, "envs_alone": 600}
    workload["runs"] = {"jaxrl": runs(90, 120, 999), "slow": runs(50), "fast": runs(100, 99, 101)}
    machine = {"platform": "cpu", "cores": 2, "cpu": "X", "flops": 4000, "python": "3", "jax": "0"}
    results = {"machine": machine, "workloads": {"work": workload}, "seconds": 60}
    table = module("report").write(results, tmp_path)
    assert "| Work | fast | **1.20x** (missed) | 1.5x | 2x |" in table
    assert "| Work | jaxrl | 120 | 90 to 999 | 2.0 | 1.00 |" in table
    assert "| Work | 600 | 400 | 50% |" in table
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_a_child_that_fails_or_overruns_is_reported(module):
    processes = module("processes")
    with pytest.raises(processes.ChildError, match=r"status 1:\nno luck"):
        processes.run([sys.executable, "-c", "raise SystemExit('no luck')"])
    with pytest.raises(processes.ChildError, match="did not end within"):
        processes.run([sys.executable, "-c", "import time; time.sleep(99)"], limit=0.2)


def test_the_gpu_report_writes_as_it_goes_and_outlives_a_failure(module, monkeypatch):
    processes = module("processes")
    gpu_report = module("gpu_report")
    measured, unwritten = [], []
    machine = {"platform": "gpu", "device": "G", "cores": 16, "cpu": "X", "flops": 1e9}
    machine |= {"python": "3", "jax": "0", "rates": [400], "steps_per_second": 80}

    def train(settings, out=None, seconds=None, **_):
        file = Path("out/results.json")
        written = json.loads(file.read_text()) if file.exists() else {"rows": [], "learning": []}
        unwritten.append(len(measured) - len(written["rows"]) - len(written["learning"]))
        if settings["env"] == "HalfCheetah-v4":
            raise processes.ChildError("no EGL")
        measured.append(settings)
        if "stop_return" in settings:
            out.mkdir()
            score = {"ppo": 18.5, "pqn": 3}[settings["algo"]]
            (out / "evaluations.csv").write_text(f"step,mean\n1000,-20\n2000,{score}\n")
        costs = ("seconds", "wall_seconds", "compile_seconds", "startup_seconds", "peak_bytes")
        summary = dict.fromkeys(costs, 2) | {"steps_per_second": 100, "seconds_in": {"learn": 1}}
        return summary | {"members": [{"params_sha256": settings.get("env_loop")}]}

    monkeypatch.setattr(processes, "script", lambda *_, **__: machine)
    monkeypatch.setattr(processes, "train", train)
    monkeypatch.setattr(module("workloads"), "find_spec", lambda name: name != "craftax")
    assert not gpu_report.run(Path("out"), seconds=1, minutes=1)
    assert set(unwritten) == {0}, "each result is on disk before the next run starts"
    bits = json.loads(Path("out/results.json").read_text())["bits"]
    verdicts = [verdict for *_, verdict in bits]
    assert verdicts[:3] == ["the same", "DIFFERENT", "not measured"]
    assert verdicts[3:] == ["DIFFERENT", "the same", "DIFFERENT"], "own loop, and graphs in each"
    text = Path("out/report.md").read_text()
    assert "| Pong, 64 envs, compiled | 100 (+0%) | 25% | - | - | - | - | 50% | 2.0 |" in text
    assert "no EGL" in text
    assert "| CartPole, 4,096 x 4 envs | 80 | 1.25x |" in text
    assert "| CartPole, 4,096 x 4 envs, not deterministic | 100 (+0%) |" in text
    assert "| ppo | 2,000 | 2 | 18.5 |\n| pqn | over 2,000 | over 2 | 3.0 |" in text
    assert "| CheetahRun, 2,048 envs | 100 | 25% |" in text
    assert "| Go1, 8,192 envs, Warp | 100 (+0%) |" in text
    assert "| Craftax-Symbolic-v1, 1,024 envs | not measured |" in text
    assert "pip install -e '.[craftax]'" in text
    failures = json.loads(Path("out/results.json").read_text())["failures"]
    assert all("HalfCheetah" in what for what in failures)


def test_a_child_gets_xlas_options_beside_the_users(module, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--own")
    command = [sys.executable, "-c", "import os; print(os.environ['XLA_FLAGS'])"]
    assert module("processes").run(command, xla_options={"a": 1}).printed == "--own --a=1\n"


@pytest.mark.exhaustive
def test_the_plain_ppo_learns(module):
    settings = module("workloads").CARTPOLE | {"num_envs": 16, "members": 2, "steps": 200_000}
    found = module("processes").script(sys.executable, "peers/run_plain_ppo.py", settings)
    assert found["episode_length"] > 100, "random actions last 22 steps"


def test_a_run_that_falls_short_of_the_score_counts_as_the_slowest(module):
    def run(steps, reached):
        return {"steps": steps, "seconds": steps / 10, "reached": reached, "mean_return": 1}

    table = module("time_to_score").table(
        {
            "one short": [run(10, False), run(20, True), run(30, True)],
            "two short": [run(10, False), run(20, False), run(30, True)],
        }
    )
    assert "| one short | **30** (over 10; 20; 30) | **3** (over 1; 2; 3) |" in table
    assert "| two short | **not reached** (over 10; over 20; 30) |" in table


def test_the_suites_trainers_take_turns_on_the_same_settings_and_outlive_a_failure(
    module, monkeypatch, tmp_path
):
    processes = module("processes")
    suites = module("suites")
    machine = {"platform": "cpu", "cores": 2, "cpu": "X", "flops": 1e9, "python": "3", "jax": "0"}
    calls = []

    def run_once(trainer, settings, *_):
        calls.append((trainer, settings["seed"], settings["steps"]))
        assert len(calls) == 1 or Path("out/results.json").exists()
        if trainer == "rejax":
            raise processes.ChildError("no luck")
        seed = settings["seed"]
        rate = 300 if trainer == "jaxrl" else 20 * seed
        return {"steps_per_second": rate, "mean_return": seed, "start_seconds": 10 - seed}

    monkeypatch.setattr(processes, "script", lambda *_: machine)
    monkeypatch.setattr(suites, "run_once", run_once)
    monkeypatch.setattr(module("workloads"), "find_spec", lambda name: name == "brax")
    trainers = ["jaxrl", "Brax", "rejax"]
    assert not suites.run_all(
        ["navix", "hopper"], trainers, range(4, 7), 1e-6, Path("out"), tmp_path
    )
    assert calls == [(trainer, seed, 32_768) for seed in (4, 5, 6) for trainer in trainers]
    text = Path("out/table.md").read_text()
    assert "| hopper | 32,768 | Brax | 100 | 80 to 120 | 3.00x | 6.0 | 4.5 | 5 | 4, 5, 6 |" in text
    assert "| hopper | 32,768 | rejax | not measured |" in text
    assert "no luck" in text
    assert "pip install -e '.[navix]'" in text


@pytest.mark.parametrize(("time_limit", "expected"), [(99, 5), (4, 30 / 9)])
def test_a_peers_return_counts_one_whole_episode_of_each_env(module, time_limit, expected):
    def reset(key):
        return np.zeros(1), jax.random.randint(key, (), 1, 10)

    def step(key, left, action):
        return np.zeros(1), left - 1, 1.0, left == 1

    suite_envs = module("peers.suite_envs")
    env = suite_envs.Env(None, reset, step, 1, time_limit)
    played = suite_envs.evaluate(env, lambda *_: 0, None, {"seed": 0, "episodes": 4096})
    assert played["mean_return"] == pytest.approx(expected, abs=0.15)


def test_the_shuffle_is_compared_with_one_that_does_the_same_work(module):
    orders = module("shuffle").permutation(jax.random.key(0), 2, 3, 5)
    assert orders.shape == minibatches.shuffle(jax.random.key(0), 2, 3, 5).shape
    assert (orders.sort() == np.arange(5)).all()


@pytest.mark.exhaustive
def test_the_throughput_script_splits_the_time_of_a_host_env():
    printed = python(ROOT / "benchmarks/throughput.py", "mujoco", "--seconds=1", "--out=out.json")
    for row in json.loads(Path("out.json").read_text())["rows"].values():
        assert row["shares"].keys() == {"rollout", "learn"}
        assert 0 < sum(row["shares"].values()) < 1.01
    assert "| HalfCheetah, 256 envs |" in printed


def test_the_tuning_table_compares_medians_and_names_a_miss(module):
    tuning = module("tuning")

    def timings(*seconds):
        return [tuning.Timing(x, 30, 4_000_000, 500) for x in seconds]

    found = {tuning.TUNE: timings(9, 10, 99), tuning.LOOP: timings(15), tuning.PEER: timings(200)}
    *_, loop, peer = tuning.table(found).splitlines()
    assert loop.endswith("**1.5x** sooner, MISSED |")
    assert peer.endswith("**20.0x** sooner |")


def test_the_docs_tables_are_those_of_the_stored_results(module):
    publish = module("publish")
    for page in publish.PAGES:
        text = page.read_text()
        assert "<!-- generated: " in text
        assert publish.with_tables(text) == text, "run `python benchmarks/publish.py`"


def test_each_stored_result_has_a_command_that_names_a_row_of_its_script(module):
    rows = {
        "learning": module("learning").ROWS,
        "speed": [*module("workloads").workloads("cpu"), "solve"],
        "suites": module("suites").ROWS,
        "time_to_score": module("time_to_score").TASKS,
    }
    for kind, names in rows.items():
        for row in module("publish").read(kind).values():
            _, script, name, *_ = row["command"].split()
            assert (ROOT / script).exists()
            assert name in names


def test_a_stored_benchmark_replaces_its_rows_and_a_loss_reaches_the_headlines(module, monkeypatch):
    publish = module("publish")
    page = Path("page.md")
    page.write_text("<!-- generated: headlines -->\n| old |\n\n<!-- generated: speed -->\n")
    monkeypatch.setattr(publish, "RESULTS", Path())
    monkeypatch.setattr(publish, "PAGES", [page])
    monkeypatch.setattr(publish, "_commit", lambda revision: revision)
    machine = {"cpu": "X", "cores": 2, "device": "cpu", "python": "3", "jax": "0"}

    def store(name, ours, theirs):
        rates = {"jaxrl": ours, "slow": [1], "fast": theirs}
        runs = {who: [{"steps_per_second": x} for x in each] for who, each in rates.items()}
        workload = {"title": name.title(), "settings": {}, "envs_alone": 999, "runs": runs}
        publish.store_speeds({"machine": machine, "workloads": {name: workload}}, "abc")

    store("won", [300], [100])
    store("lost", [200], [100])
    store("lost", [60, 80, 90], [100])
    headlines, speeds = page.read_text().split("\n\n")
    assert headlines.splitlines()[3:] == ["| Lost | 0.80x | fast |"]
    assert speeds.splitlines()[3:] == [
        "| `won` | Won | 300 | fast | 100 | **3.00x** | 999 | X, abc |",
        "| `lost` | Lost | 80 (60 to 90) | fast | 100 | **0.80x** | 999 | X, abc |",
    ]
