"""Calls a function in a fresh process, so that its crash, its memory and its JAX are its own.

The parent sends the call on standard input, and the child returns the result on standard output.
When its input closes, however the parent has ended, the child sends itself SIGTERM, on which a run
saves and stops. It leaves Ctrl-C and hang-ups to the parent, so that each counts as one signal.
"""

import contextlib
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any

import cloudpickle

from jaxrl.config import fields
from jaxrl.config.settings import Settings
from jaxrl.envs.gymnax import deferred
from jaxrl.errors import DiskFullError, EnvError, UsageError

# The cores come first, since libraries size their thread pools as they are imported.
_SCRIPT = """
import gc, os, pickle, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGHUP, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
gc.set_threshold(100_000)
sys.path[:], cores, call = pickle.load(sys.stdin.buffer)
if cores and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, cores)
from jaxrl.benchmarking.child import serve
serve(call)
gc.freeze()
"""


class ChildError(Exception):
    """The call has failed. The text names the cause."""


class Child:
    """Starts the process, and does not wait for it. As a context, it kills one that is left.

    Args:
        call: The function, with its arguments bound.
        log: Receives all that the process prints. By default that goes to standard error.
        variables: Further environment variables.
        cores: The cores that it may use. By default it has the parent's.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        log: IO[bytes] | None = None,
        variables: Mapping[str, str] | None = None,
        cores: Sequence[int] = (),
    ) -> None:
        message = pickle.dumps(([os.path.abspath(x) for x in sys.path], cores, _pickled(call)))
        self._reply = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=self._reply,
            stderr=log,
            env={**os.environ, **(variables or {})},
        )
        assert self._process.stdin
        self._input = self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `result` tells how it has ended.
            self._input.write(message)
            self._input.flush()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self.stop()
        self._reply.close()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def stop(self) -> None:
        """Asks the process to save and end."""
        with contextlib.suppress(BrokenPipeError):
            self._input.close()

    def result(self) -> Any:
        """Waits for the end, and returns the function's result or raises a `ChildError`."""
        status = self._process.wait()
        self._reply.seek(0)
        if reply := self._reply.read():
            value = pickle.loads(reply)
            if isinstance(value, ChildError):
                raise value
            return value
        cause = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        hint = ", as it is when memory runs out" if status == -signal.SIGKILL else ""
        raise ChildError(f"its process {cause}{hint}.")


def serve(call: bytes) -> None:
    """Makes the call in the child, and replies with the result or the error."""

    def stop_with_parent(pipe: int) -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=stop_with_parent, args=[os.dup(0)], daemon=True).start()
    with open(os.dup(1), "wb") as reply, deferred.allowed():
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        try:
            value = pickle.loads(call)()
        except (UsageError, EnvError, DiskFullError) as error:
            value = ChildError(str(error))
        except Exception as error:
            traceback.print_exc()
            value = ChildError(f"{type(error).__name__}: {error}")
        pickle.dump(value, reply)


def _pickled(call: Callable[[], Any]) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(call)
    except Exception as error:
        raise UsageError(
            f"an algorithm, an env or a setting cannot be sent to a run's process: {error}. Put "
            "its code in a file, and name it as file.py:Name."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends the algorithms that a script or a notebook defines.

    cloudpickle makes an empty class and then fills it, so it would become a pytree without fields.
    """

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not (
            isinstance(value, type) and issubclass(value, Settings)
        ):
            return reduced
        _, _, state, *_, fill = reduced
        empty = (value.__name__, value.__bases__, {"is_copy": True})
        return types.new_class, empty, (fill, state), None, None, _fill_settings


def _fill_settings(cls: type, content: tuple[Callable[[type, Any], Any], Any]) -> None:
    fill, state = content
    fill(cls, state)
    fields.pytree(cls)
