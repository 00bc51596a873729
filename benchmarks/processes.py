"""Runs each trainer in a process of its own, and reads its time and its peak memory."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
_BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class ChildError(RuntimeError):
    """A child process failed, or ran out of time."""


class Finished(NamedTuple):
    printed: str
    seconds: float
    peak_bytes: int


def run(
    command: Sequence[Any],
    cache: Path | None = None,
    *,
    interrupt: tuple[Path, float] | None = None,
    limit: float = float("inf"),
    xla_options: Mapping[str, Any] | None = None,
) -> Finished:
    """Runs a command to its end.

    Args:
        command: The program and its arguments.
        cache: The folder for JAX's compilation cache.
        interrupt: A file and a delay. Ctrl-C is sent that many seconds after the file appears.
        limit: The seconds after which the child is killed.
        xla_options: What to add to `XLA_FLAGS`.

    Raises:
        ChildError: If it fails or passes the limit.
    """
    trigger, delay = interrupt or (None, 0.0)
    variables = dict(os.environ)
    if xla_options:
        flags = (f"--{name}={value}" for name, value in xla_options.items())
        variables["XLA_FLAGS"] = " ".join([variables.get("XLA_FLAGS", ""), *flags]).strip()
    if cache:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.monotonic()
        stop_at = None
        child = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=variables
        )
        try:
            while True:
                ended, status, usage = os.wait4(child.pid, os.WNOHANG)
                if ended:
                    break
                time.sleep(0.02)
                now = time.monotonic()
                if now - began > limit:
                    raise ChildError(f"it did not end within {limit:.0f} s")
                if trigger and stop_at is None and trigger.exists():
                    stop_at = now + delay
                if stop_at and now > stop_at:
                    os.kill(child.pid, signal.SIGINT)
                    stop_at = float("inf")
            child.returncode = os.waitstatus_to_exitcode(status)
        finally:
            child.kill()
            child.wait()
        seconds = time.monotonic() - began
        output.seek(0)
        errors.seek(0)
        if child.returncode not in (0, 130 if interrupt else 0):
            raise ChildError(f"it ended with status {child.returncode}:\n{errors.read()[-1500:]}")
        return Finished(output.read(), seconds, usage.ru_maxrss * _BYTES_PER_RSS_UNIT)


def script(python: Any, name: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    """Runs a script of this folder, and parses its JSON. Arguments other than text go as JSON."""
    words = [x if isinstance(x, str) else json.dumps(x) for x in arguments]
    finished = run([python, HERE / name, *words], **options)
    return _with_costs(json.loads(finished.printed.splitlines()[-1]), finished)


def train(
    settings: Mapping[str, Any],
    out: Path | None = None,
    seconds: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Runs `jaxrl train` as a user does, for at most `seconds`, and returns its summary."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        if seconds:
            options["interrupt"] = (out / "metrics.csv", seconds)
        flags = [_flag(name, value) for name, value in settings.items() if name != "algo"]
        command = [sys.executable, "-m", "jaxrl", "train", settings.get("algo", "ppo"), *flags]
        finished = run([*command, "--out", out], **options)
        return _with_costs(json.loads((out / "summary.json").read_text()), finished)


def evaluate(out: Path, episodes: int, *flags: str, **options: Any) -> float:
    """Runs `jaxrl eval` on a run's folder, and returns the mean return."""
    command = [sys.executable, "-m", "jaxrl", "eval", out, f"--episodes={episodes}", *flags]
    return json.loads(run([*command, "--json"], **options).printed.splitlines()[-1])["mean"]


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    if isinstance(value, dict):
        value = [f"{key}={x}" for key, x in value.items()]
    if isinstance(value, list):
        value = ",".join(map(str, value))
    return f"--{name}={'none' if value is None else value}"


def _with_costs(result: dict[str, Any], finished: Finished) -> dict[str, Any]:
    return result | {"wall_seconds": finished.seconds, "peak_bytes": finished.peak_bytes}
