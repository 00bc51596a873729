"""Which runs a benchmark makes, what it refuses, and how it shares out a machine."""

import os
import threading
import tomllib
from pathlib import Path

import filelock
import pytest

import jaxrl
from jaxrl.benchmarking import plan, scheduler
from jaxrl.benchmarking.run import BenchmarkRun
from jaxrl.benchmarking.settings import ENV_SETS
from jaxrl.cli import main
from jaxrl.envs import lookup
from tests import toys, trivial
from tests.benchmarking import in_process
from tests.benchmarking.in_process import entries, results
from tests.support import rows, sha

as_built_in = trivial.as_built_in
SHORT = {"steps": 128, "num_envs": 4, "eval_every": 64, "eval_episodes": 2}


@pytest.fixture(autouse=True)
def started():
    with in_process.children() as children:
        yield children


@pytest.fixture
def untrained(monkeypatch):
    """Marks each run as finished, in place of training it."""

    def finish(run, threads):
        run.path.mkdir(exist_ok=True)
        (run.path / "finished").touch()

    monkeypatch.setattr(BenchmarkRun, "train", finish)


def benchmark(algos="trivial", envs="CartPole-v1", **given):
    return jaxrl.benchmark(algos, envs, **{"out": "paper", **SHORT, **given})


def names(children):
    return [child.name for child in children]


def test_each_run_is_an_ordinary_one_that_is_also_evaluated_at_step_0():
    Path("slow.toml").write_text('algo = "trivial"\nlr = 0.1')
    flags = "--seeds 0:2 --steps 1280 --num-envs 4 --eval-episodes 2 --out paper"
    main(f"benchmark --algos trivial slow.toml --envs CartPole-v1 {flags}".split())
    assert [list(x.values())[:5] for x in entries("paper")] == [
        [algo, "CartPole-v1", [0, 1], 1280, f"{algo}/CartPole-v1/seeds-0-to-1"]
        for algo in ("trivial", "slow")
    ]
    members, evaluations, _ = results("paper")["slow/CartPole-v1/seeds-0-to-1"]
    assert [int(x["step"]) for x in evaluations if x["member"] == "1"] == list(range(0, 1281, 64))
    alone = trivial.train(lr=0.1, seeds="0:2", steps=1280)
    assert [x["params_sha256"] for x in members] == [sha(alone, 0), sha(alone, 1)]


def test_more_seeds_envs_and_algorithms_add_only_their_own_runs(untrained, started):
    assert benchmark(seeds="0:2") == Path("paper")
    benchmark(["trivial", "a2c"], ["CartPole-v1", toys.Walk], seeds=[1, 2], rollout_length=16)
    assert sorted(names(started)) == [
        "a2c/CartPole-v1/seeds-1-to-2",
        *("a2c/Walk/seed-1", "a2c/Walk/seed-2"),
        *("trivial/CartPole-v1/seed-2", "trivial/CartPole-v1/seeds-0-to-1"),
        *("trivial/Walk/seed-1", "trivial/Walk/seed-2"),
    ]
    benchmark(seeds="0:3", log_every=8)
    assert len(started) == len(entries("paper")) == 7


def test_seeds_per_run_sets_the_size_of_the_populations(untrained):
    benchmark(envs=["CartPole-v1", toys.Walk], seeds="0:3", seeds_per_run=2)
    assert [x["seeds"] for x in entries("paper")] == [[0, 1], [2]] * 2


def test_long_runs_on_a_cpu_hold_fewer_seeds_so_that_they_spread_over_its_cores(untrained):
    benchmark(seeds="0:5", steps="2M")
    assert [x["seeds"] for x in entries("paper")] == [[0, 1], [2, 3], [4]]


def test_every_mistake_is_named_before_anything_is_written(started):
    with pytest.raises(jaxrl.UsageError) as caught:
        benchmark(["trivial", "sac", "lost.toml"], ["CartPole-v1", "CartPol-v1"], gama=0.9)
    for part in (
        "sac on CartPole-v1: sac needs continuous actions",
        "trivial on CartPol-v1 and 1 more: unknown env 'CartPol-v1'",
        "lost on CartPole-v1 and 1 more: cannot read lost.toml",
        "unknown setting 'gama'",
    ):
        assert part in str(caught.value)
    assert (started, os.listdir()) == ([], [])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sweep": "lr=0.1,0.2"}, "does not take sweep. Give a run file for each variant"),
        ({"stop_return": 0}, "does not take stop_return"),
        ({"processes": 2}, "does not take processes"),
        ({"steps": "inf"}, "needs a budget"),
        ({"seeds": "3"}, "could be a count or a seed"),
        ({"jobs": 0}, "jobs = 0: it must be at least 1"),
        ({"algos": []}, "needs algos and envs"),
        ({"algos": "pop"}, "unknown algorithm 'pop'"),
        ({"algos": ["ppo", "mine/ppo.toml"]}, "two of the algos have the name ppo"),
        ({"out": ".."}, "is not an empty folder"),
    ],
)
def test_a_request_that_makes_no_benchmark_is_refused(given, message):
    with pytest.raises(jaxrl.UsageError, match=message):
        benchmark(**given)
    assert os.listdir() == []


def test_presets_with_unequal_budgets_are_refused():
    Path("longer.toml").write_text('algo = "ppo"\nsteps = 999_000')
    with pytest.raises(jaxrl.UsageError, match=r"longer has steps = 999000 and eval_every = 49950"):
        jaxrl.benchmark(["ppo", "longer.toml"], "CartPole-v1")
    assert os.listdir() == ["longer.toml"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lr": 0.2}, "trivial on CartPole-v1 with lr = 0.5, and not 0.2"),
        ({"steps": 256}, "with steps = 128, and not 256"),
        ({"threads": 2}, "with threads = 1, and not 2"),
        ({"algos": {"trivial": "a2c"}}, 'with algo = "trivial", and not "a2c"'),
        ({"algos": "a2c", "eval_every": 32}, "but a2c has steps = 128 and eval_every = 32"),
    ],
)
def test_a_folder_that_was_made_with_other_settings_is_left_alone(untrained, given, message):
    before = (benchmark() / "benchmark.json").read_text()
    with pytest.raises(jaxrl.UsageError, match=message):
        benchmark(seeds="0:2", **given)
    assert Path("paper/benchmark.json").read_text() == before


def test_names_become_distinct_folders_inside_the_benchmarks(untrained):
    variants = ["../up", "up", "UP", "", "é" * 300]
    benchmark(dict.fromkeys(variants, "trivial"))
    assert [x["algo"] for x in entries("paper")] == variants
    assert [x["folder"].replace("/CartPole-v1/", " ") for x in entries("paper")] == [
        *("up seed-0", "up seed-0_2", "UP seed-0_3", "unnamed seed-0", "é" * 60 + " seed-0")
    ]


def test_the_sets_hold_envs_of_their_families(untrained):
    for name, ids in ENV_SETS.items():
        assert {lookup.find(x).family for x in ids} == {name.rstrip("57")}
    assert len(set(ENV_SETS["atari57"] + ENV_SETS["atari5"])) == 57
    benchmark(envs=["classic", "CartPole-v1"])
    assert [x["env"] for x in entries("paper")] == ["Acrobot-v1", "CartPole-v1", "MountainCar-v0"]


def fail_once(step, metrics, policy):
    if not Path("failed").exists():
        Path("failed").touch()
        raise RuntimeError("the wheel came off")


def test_failed_runs_are_named_and_the_next_launch_resumes_all_but_the_diverged(started, capsys):
    Path("wild.toml").write_text('algo = "trivial"\nlr = 1e30')
    algos = {"unlucky": "trivial", "wild": "wild.toml", "sound": "trivial"}
    with pytest.raises(jaxrl.BenchmarkError) as caught:
        benchmark(algos, callbacks=[fail_once], jobs=1)
    _, unlucky, wild = str(caught.value).splitlines()
    assert unlucky.startswith("paper/unlucky/CartPole-v1/seed-0: the wheel came off")
    assert wild.startswith("paper/wild/CartPole-v1/seed-0: every seed has diverged")
    with pytest.raises(jaxrl.BenchmarkError, match=r":\npaper/wild/[^\n]*$"):
        benchmark(algos, callbacks=[fail_once])
    assert names(started)[3:] == ["unlucky/CartPole-v1/seed-0"]
    assert "resuming from step 64" in capsys.readouterr().err
    unlucky, sound = (
        rows(f"paper/{x}/CartPole-v1/seed-0/evaluations.csv") for x in algos if x != "wild"
    )
    assert (len(sound), unlucky) == (3, sound)
    with pytest.raises(SystemExit, match="1"):
        main(["benchmark", "--algos=wild.toml", "--envs=CartPole-v1", "--steps=64", "--num-envs=4"])


def test_a_run_that_names_code_of_its_own_is_not_resumed():
    run = benchmark(envs=toys.Walk) / "trivial/Walk/seed-0"
    config = (run / "config.toml").read_text()
    assert tomllib.loads(config)["exact_resume"]
    Path("stranger.py").write_text("open('ran', 'w')")
    (run / "finished").unlink()
    (run / "config.toml").write_text('callbacks = ["stranger.py:f"]\n' + config)
    with pytest.raises(jaxrl.UsageError, match=r'with callbacks = \["stranger.py:f"\], and not'):
        benchmark(envs=toys.Walk)
    (run / "config.toml").write_text('loggers = ["stranger.py:f"]\n' + config)
    benchmark(envs=toys.Walk)
    assert ((run / "finished").exists(), Path("ran").exists()) == (True, False)


@pytest.mark.parametrize("link", ["trivial", "trivial/CartPole-v1/seed-0.log"])
def test_nothing_is_written_through_a_link(untrained, link):
    benchmark({"other": "trivial"})
    Path("outside").mkdir()
    Path("paper", link).parent.mkdir(parents=True, exist_ok=True)
    Path("paper", link).symlink_to(Path("outside", Path(link).suffix).absolute())
    with pytest.raises((jaxrl.UsageError, jaxrl.BenchmarkError), match=r"is a (symbolic )?link"):
        benchmark()
    assert os.listdir("outside") == []


@pytest.fixture
def eight_cores(monkeypatch, untrained):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr("jaxrl.runtime.process_memory.available", lambda: 1e12)


@pytest.mark.parametrize(
    ("runs", "given", "shares"),
    [
        (9, {}, [1] * 8),
        (3, {}, [2, 3, 3]),
        (9, {"jobs": 2}, [4, 4]),
        (9, {"threads": 4}, [4, 4]),
    ],
)
def test_runs_share_the_cores_but_keep_their_threads(eight_cores, started, runs, given, shares):
    benchmark(seeds=range(runs), seeds_per_run=1, **given)
    first = started[: max(child.at_once for child in started)]
    assert [len(child.cores) for child in first] == shares
    assert [core for child in first for core in child.cores] == list(range(8))
    threads = {(x.variables["PJRT_NPROC"], x.variables["OPENBLAS_NUM_THREADS"]) for x in started}
    assert threads == {(str(given.get("threads", 1)), "1")}


@pytest.mark.parametrize(
    ("gigabytes", "jobs", "at_once"), [(40, None, 4), (12, None, 2), (5, None, 1), (5, 3, 3)]
)
def test_no_more_runs_start_than_fit_in_memory(
    eight_cores, started, monkeypatch, gigabytes, jobs, at_once
):
    monkeypatch.setattr("jaxrl.runtime.process_memory.available", lambda: gigabytes * 1e9)
    monkeypatch.setattr("jaxrl.runtime.xla.host_memory", lambda: 1e12)
    benchmark("dqn", seeds="0:4", seeds_per_run=1, buffer_size="50M", jobs=jobs)  # 1.5 GB each
    assert (len(started), max(child.at_once for child in started)) == (4, at_once)


@pytest.mark.parametrize(("jobs", "gpus"), [(None, "57"), (4, "5757")])
def test_runs_take_turns_on_the_visible_gpus(eight_cores, started, monkeypatch, jobs, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    stand_in = type("xla", (), {"platform": lambda: "gpu", "local_devices": lambda: [0, 1]})
    monkeypatch.setattr(plan, "xla", stand_in)
    benchmark(seeds="0:5", seeds_per_run=1, jobs=jobs)
    first = started[: max(child.at_once for child in started)]
    assert "".join(child.variables["CUDA_VISIBLE_DEVICES"] for child in first) == gpus
    assert ("XLA_PYTHON_CLIENT_PREALLOCATE" in first[0].variables) == bool(jobs)
    benchmark(envs=toys.Walk, seeds="0:5", steps="10M")
    assert names(started)[5:] == ["trivial/Walk/seeds-0-to-4"]


@pytest.mark.parametrize("lock", [".seed-0.lock", "seed-0/.lock"])
def test_a_run_in_use_is_waited_for_unless_wait_is_off(untrained, started, monkeypatch, lock):
    monkeypatch.setattr(scheduler, "_SECONDS_BETWEEN_CLAIMS", 0)
    folder = benchmark() / "trivial/CartPole-v1"
    (folder / "seed-0/finished").rename(folder / "seed-0/config.toml")
    monkeypatch.setattr("jaxrl.benchmarking.folder._changes_to_config", lambda run: [])
    other = filelock.FileLock(folder / lock, thread_local=False)
    other.acquire()
    benchmark(seeds="0:2", wait=False)
    assert names(started)[1:] == ["trivial/CartPole-v1/seed-1"]
    ending = threading.Timer(0.3, other.release)
    ending.start()
    benchmark(seeds="0:2")
    ending.join()
    assert names(started)[2:] == ["trivial/CartPole-v1/seed-0"]


def test_quiet_shows_only_the_warnings_of_runs(untrained, monkeypatch, capsys):
    finish = BenchmarkRun.train

    def warning(run, threads):
        run.log.write_text("compiling\nwarning: member 3 has stopped\n")
        finish(run, threads)

    monkeypatch.setattr(BenchmarkRun, "train", warning)
    benchmark(quiet=True)
    printed = capsys.readouterr().err
    assert printed == "warning: paper/trivial/CartPole-v1/seed-0: member 3 has stopped\n"
