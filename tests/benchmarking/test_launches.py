"""Benchmarks in real processes, which are killed, stopped and started side by side."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import jaxrl
from jaxrl.benchmarking.child import Child, ChildError
from jaxrl.cli import main
from tests.benchmarking import in_process
from tests.benchmarking.in_process import results
from tests.support import ROOT, exhaustive_but

# Each run notes its rows, and waits at step 192 for as long as the file `hold` exists.
HOOKS = """
import os, time
def note(step, metrics, policy):
    with open("rows", "a") as file:
        print(os.getppid(), os.getpid(), step, file=file)
    while step == 192 and os.path.exists("hold"):
        time.sleep(0.02)
"""
VARIANT = """
algo = "tests.trivial:Trivial"
callbacks = ["hooks.py:note"]
num_envs = 4
log_every = 64
eval_episodes = 2
checkpoint_every = 128
"""
COMMAND = [
    *("benchmark", "--algos", "variant.toml", "--envs", "CartPole-v1", "tests.toys:Walk"),
    *("--seeds=0:2", "--seeds-per-run=2", "--steps=320", "--eval-every=64"),
]
SCRIPT = """
import hooks, jaxrl
from tests.trivial import Trivial

class Mine(Trivial):
    push: float = jaxrl.setting(0.0, "what each update adds", schedule=True)

    def update(self, state, key, rollout):
        state, metrics = super().update(state, key, rollout)
        return state, metrics | {"push": self.push}

jaxrl.benchmark(
    [Mine(push=4.0, push_schedule="linear")], ["CartPole-v1"], seeds=range(2), seeds_per_run=1,
    steps=256, num_envs=4, log_every=64, eval_every=256, callbacks=[hooks.note], jobs=1, out="paper"
)
"""


@pytest.fixture(autouse=True)
def _files(monkeypatch):
    Path("hooks.py").write_text(HOOKS)
    Path("variant.toml").write_text(VARIANT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@contextlib.contextmanager
def launched(*words):
    with subprocess.Popen([sys.executable, *words], start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def noted():
    """Returns the launch's process, the run's process and the step of each row so far."""
    lines = Path("rows").read_text().splitlines() if Path("rows").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def until_two_runs_wait(*launches):
    deadline = time.monotonic() + 300
    while len(runs := {run for _, run, step in noted() if step == 192}) < 2:
        assert time.monotonic() < deadline
        assert all(launch.poll() is None for launch in launches)
        time.sleep(0.05)
    return list(map(psutil.Process, runs))


def has_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


ENDINGS = {
    "kill-all": (os.killpg, signal.SIGKILL, -signal.SIGKILL),
    "kill-the-launch": (os.kill, signal.SIGKILL, -signal.SIGKILL),
    "terminate": (os.kill, signal.SIGTERM, -signal.SIGTERM),
    "ctrl-c": (os.killpg, signal.SIGINT, 130),
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", exhaustive_but("kill-all", ENDINGS))
def test_a_benchmark_that_is_ended_midway_resumes_to_the_bits_of_one_left_alone(ending):
    send, number, status = ENDINGS[ending]
    Path("hold").touch()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may have been ignored.
    with launched("-m", "jaxrl", *COMMAND, "--jobs=2", "--out=paper") as launch:
        signal.signal(signal.SIGINT, handler)
        runs = until_two_runs_wait(launch)
        send(launch.pid, number)
        assert launch.wait(300) == status
        assert number == signal.SIGKILL or all(map(has_gone, runs))
        deadline = time.monotonic() + 300
        while not all(map(has_gone, runs)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    Path("hold").unlink()
    main([*COMMAND, "--jobs=2", "--out=paper"])
    saved = 128 if ending == "kill-all" else 192
    logs = [log.read_text() for log in Path("paper").glob("*/*/*.log")]
    assert [f"resuming from step {saved}" in log for log in logs] == [True, True]
    with in_process.children():
        main([*COMMAND, "--out=alone"])
    assert results("paper") == results("alone")


@pytest.mark.slow
def test_two_launches_of_a_script_with_its_own_algorithm_do_no_run_twice():
    Path("script.py").write_text(SCRIPT)
    Path("hold").touch()
    with launched("script.py") as first, launched("script.py") as second:
        until_two_runs_wait(first, second)
        Path("hold").unlink()
        assert (first.wait(300), second.wait(300)) == (0, 0)
    assert sorted((launch, step) for launch, _, step in noted()) == [
        (launch, step) for launch in sorted([first.pid, second.pid]) for step in (64, 128, 192, 256)
    ]
    pushes = [[row["push"] for row in metrics] for *_, metrics in results("paper").values()]
    assert pushes == [["4", "3", "2", "1"]] * 2


@pytest.mark.exhaustive(minutes=1)
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it needs two cores")
def test_a_seeds_bits_do_not_depend_on_its_cores():
    # Orthogonal weights of this size are rounded by the number of threads that make them.
    values = {"hidden": "256x256", "num_envs": 64, "rollout_length": 128, "minibatches": 1}
    values |= {"epochs": 1, "steps": 8192, "eval_episodes": 1}
    cores = os.sched_getaffinity(0)
    jaxrl.benchmark("ppo", "CartPole-v1", out="all", **values)
    os.sched_setaffinity(0, [min(cores)])
    try:
        jaxrl.benchmark("ppo", "CartPole-v1", out="one", **values)
    finally:
        os.sched_setaffinity(0, cores)
    assert results("all") == results("one")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('noise'); 1 / 0", "ZeroDivisionError: division by zero"),
        ("import os; os.kill(os.getpid(), 9)", "ended by signal 9, as it is when memory runs out"),
    ],
)
def test_a_child_that_fails_or_dies_names_the_cause(code, cause):
    with Child(functools.partial(exec, code)) as child, pytest.raises(ChildError, match=cause):
        child.result()


def test_an_object_that_cannot_reach_a_child_is_refused():
    with pytest.raises(jaxrl.UsageError, match="cannot be sent to a run's process"):
        jaxrl.benchmark("ppo", "CartPole-v1", env_kwargs={"lock": threading.Lock()})
