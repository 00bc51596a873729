"""The `jaxrl` command. `main` and `experiment` are public."""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl import __version__
from jaxrl.envs.gymnax import deferred
from jaxrl.errors import (
    BenchmarkError,
    DiskFullError,
    DivergenceError,
    EnvError,
    HostError,
    StorageError,
    UsageError,
)

__all__ = ["experiment", "main"]

_COMMANDS = {
    "train": "train an algorithm on an env, or from a run file",
    "resume": "continue from a run's latest checkpoint",
    "eval": "evaluate a run's policy",
    "plot": "draw the learning curves of runs",
    "report": "compare algorithms over envs and seeds, in tables and figures",
    "record": "save a video or a dataset of a policy's episodes",
    "export": "write a policy as an ONNX file",
    "tune": "search for good settings",
    "benchmark": "train several algorithms on several envs and seeds",
    "envs": "list or search the env ids",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the `jaxrl` command, and returns if it succeeds.

    Args:
        argv: The words after `jaxrl`, such as `["train", "ppo", "CartPole-v1"]`. The default is
            `sys.argv[1:]`.

    Raises:
        SystemExit: After printing an error. The status is 2 for a `UsageError`, 1 for a run that
            has failed, and 130 for a `KeyboardInterrupt`.
    """
    parser = argparse.ArgumentParser(
        prog="jaxrl",
        description="Fast, reproducible reinforcement learning in JAX.",
        epilog="commands:\n" + "\n".join(f"  {name:11}{text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        usage="jaxrl [--version] COMMAND [--help] ...",
    )
    parser.add_argument("--version", action="version", version=f"jaxrl {__version__}")
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see below")
    words = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(words[:1]).command

    with _reporting_errors():
        module = importlib.import_module(
            "jaxrl.cli." + (command if command in ("train", "benchmark") else "commands")
        )
        getattr(module, f"{command}_command")(words[1:])


def experiment(algo: Any, env: str, **settings: Any) -> None:
    """Turns a script into a training command, with its own defaults.

    The script accepts `--env` and the flags of `jaxrl train`, which are read from `sys.argv` and
    override the arguments given here.

    Args:
        algo: The algorithm, in any form that `jaxrl.train` takes: a built-in one's name, an
            `Algorithm` class or instance, "file.py:Name", or the path of a run file.
        env: The default env, as an id or "file.py:Name".
        **settings: Defaults for any settings, by name.

    Raises:
        SystemExit: After printing an error, as in `main`.
    """
    from jaxrl.cli.train import run_experiment

    with _reporting_errors():
        run_experiment(algo, env, settings, sys.argv[1:])


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Runs Python's garbage collector less often, which saves over a second at import and exit."""
    before = gc.get_threshold()
    gc.set_threshold(100_000, *before[1:])
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """Turns the errors that jaxrl expects from a command into messages and exit statuses."""
    try:
        with _rare_garbage_collection(), deferred.allowed():
            yield
    except BrokenPipeError:  # as in `jaxrl envs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (UsageError, DivergenceError, BenchmarkError) as error:
        _report(error)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except (EnvError, HostError, DiskFullError, StorageError) as error:
        _report(error)
        if _is_multi_host():
            os._exit(1)  # on a normal exit, JAX would wait for the other processes
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        if not _is_multi_host():
            raise
        traceback.print_exc()
        os._exit(1)  # other processes may be waiting in a collective, and only this wakes them


def _report(error: Exception) -> None:
    text = str(error)
    for line in [text] if isinstance(error, EnvError) else text.splitlines():
        with contextlib.suppress(OSError):  # standard error may be on the disk that is full
            print(f"error: {line}", file=sys.stderr, flush=True)


def _is_multi_host() -> bool:
    return "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized()
