"""Runs each side in a process of its own, and reads its time and its peak memory."""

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
    """A side failed, or ran out of time."""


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
) -> Finished:
    """`cache` is for compiled programs. `interrupt` sends Ctrl-C so long after a file appears."""
    variables = dict(os.environ)
    if cache:
        variables["JAX_COMPILATION_CACHE_DIR"] = str(cache)
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began, stop_at = time.monotonic(), None
        child = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=variables
        )
        try:
            while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
                time.sleep(0.02)
                now = time.monotonic()
                if now - began > limit:
                    raise ChildError(f"it did not end within {limit:.0f} s")
                if interrupt and stop_at is None and interrupt[0].exists():
                    stop_at = now + interrupt[1]
                if stop_at and now > stop_at:
                    os.kill(child.pid, signal.SIGINT)
                    stop_at = float("inf")
            child.returncode = os.waitstatus_to_exitcode(ended[1])
        finally:
            child.kill()
            child.wait()
        seconds = time.monotonic() - began
        output.seek(0)
        errors.seek(0)
        if child.returncode not in (0, 130 if interrupt else 0):
            raise ChildError(f"it ended with status {child.returncode}:\n{errors.read()[-1500:]}")
        return Finished(output.read(), seconds, ended[2].ru_maxrss * _BYTES_PER_RSS_UNIT)


def script(python: Any, name: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    """What a script of this folder prints as JSON. Arguments other than text go as JSON too."""
    words = [x if isinstance(x, str) else json.dumps(x) for x in arguments]
    finished = run([python, HERE / name, *words], **options)
    return _with_costs(json.loads(finished.printed.splitlines()[-1]), finished)


def train(
    settings: Mapping[str, Any],
    out: Path | None = None,
    seconds: float | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The summary of `jaxrl train`, run as a user runs it. It is stopped after `seconds`."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or Path(scratch)
        if seconds:
            options["interrupt"] = (out / "metrics.csv", seconds)
        flags = [_flag(name, value) for name, value in settings.items() if name != "algo"]
        command = [sys.executable, "-m", "jaxrl", "train", settings.get("algo", "ppo"), *flags]
        finished = run([*command, "--out", out], **options)
        return _with_costs(json.loads((out / "summary.json").read_text()), finished)


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={','.join(map(str, value)) if isinstance(value, list) else value}"


def _with_costs(result: dict[str, Any], finished: Finished) -> dict[str, Any]:
    return result | {"wall_seconds": finished.seconds, "peak_bytes": finished.peak_bytes}
