"""A bank of envs in a process of its own, and both ends of the line to it.

A worker is a fresh interpreter that imports nothing of its parent's main script. It leads a
process group, which keeps Ctrl-C from it and holds whatever its envs start. A guard in that group
waits on a pipe from the parent, and kills the group when the pipe closes, as it does on SIGKILL.
"""

import contextlib
import faulthandler
import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any

import cloudpickle
import numpy as np

from jaxrl.envs.workers import generators
from jaxrl.envs.workers.factory import EnvFactory
from jaxrl.envs.workers.runner import EnvInfo, SharedMemoryLayout, SyncEnvRunner
from jaxrl.errors import MismatchError, UsageError

_POLL_SECONDS = 0.2
_GUARD = "trap '' HUP INT TERM; read line; sleep 1; kill -s KILL 0"  # a second for envs to close
_START = """
import sys
sys.path[:] = sys.argv[4:]
from jaxrl.envs.workers.process import serve
serve(*map(int, sys.argv[1:4]))
"""
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_STEP = pickle.dumps(("step", ()))


class Failure(Exception):
    """What a call of a bank came to. `at` is the env that was running, if that is known."""

    def __init__(self, kind: str, text: str, details: str = "", at: int | None = None) -> None:
        super().__init__(kind, text, details, at)
        self.kind, self.text, self.details, self.at = kind, text, details, at

    @classmethod
    def of(cls, error: BaseException, at: int) -> "Failure":
        if isinstance(error, UsageError | MismatchError):
            return cls("usage" if isinstance(error, UsageError) else "mismatch", str(error), at=at)
        details = "".join(traceback.format_exception(error)).rstrip()
        return cls("raised", f"raised {type(error).__name__}: {error}", details, at)


def scratch_file() -> IO[bytes]:
    """A file without a name, so that no kill leaves it behind and /dev/shm's size is no limit."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("jaxrl"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def mapped(descriptor: int, wiring: SharedMemoryLayout) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), wiring.row)


class Shared(SyncEnvRunner):
    """A bank whose table is in a file that it shares with its owner.

    It seeds the global generators, which must be its own while it runs.
    """

    def __init__(self, recipe: EnvFactory, image_layout: str | None, memory: int) -> None:
        super().__init__(recipe, image_layout)
        self._memory = memory

    def join(self, wiring: SharedMemoryLayout, rows: slice) -> None:
        self.attach(wiring, mapped(self._memory, wiring)[rows])

    def add(self, rank: int, seed: int) -> EnvInfo:
        if not self._envs:
            generators.seed(seed)
        return super().add(rank, seed)

    def rewind(self, seeds: Sequence[int]) -> None:
        generators.seed(seeds[0])
        super().rewind(seeds)


class Local:
    """A bank in this process, behind the methods of `Remote`."""

    def __init__(self, recipe: EnvFactory, image_layout: str | None, memory: int) -> None:
        self._bank = Shared(recipe, image_layout, memory)
        self._asked: list[tuple[str, tuple[Any, ...]]] = []
        self.generators = generators.Generators()

    def ask(self, method: str, *arguments: Any) -> None:
        self._asked.append((method, arguments))

    def answer(self, timeout: float | None = None) -> Any:
        method, arguments = self._asked.pop(0)
        if method != "judge":  # which comes from another thread, while any envs may be stepping
            self.generators.use()
        try:
            return getattr(self._bank, method)(*arguments)
        except (Exception, SystemExit) as error:
            self._asked.clear()
            raise Failure.of(error, self._bank.at) from error
        finally:
            if method not in ("judge", "step"):
                generators.give_back()

    def hang_up(self) -> None:
        """There is no line."""

    def end(self, deadline: float) -> None:
        self.generators.use()
        try:
            self._bank.close()
        except Exception:  # it must not hide why the run is ending
            traceback.print_exc()
        finally:
            generators.give_back()


class Remote:
    """Calls go out with `ask`, and their results come back in order from `answer`."""

    def __init__(self, recipe: EnvFactory, image_layout: str | None, memory: int) -> None:
        message = _pickled(recipe, image_layout)
        ours, theirs = socket.socketpair()
        self._line, self._trace = Connection(ours.detach()), scratch_file()
        self._ready = select.poll()
        self._ready.register(self._line, select.POLLIN)
        shared = theirs.fileno(), memory, self._trace.fileno()
        paths = [os.path.abspath(path) for path in sys.path]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, shared), *paths],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                process_group=0,
                env=dict.fromkeys(_THREADS, "1") | dict(os.environ),
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self._process.pid,
        )
        self._send(message)

    def ask(self, method: str, *arguments: Any) -> None:
        self._send(_STEP if method == "step" else pickle.dumps((method, arguments)))

    def answer(self, timeout: float | None = None) -> Any:
        began = time.monotonic()
        # A process that the env has forked may hold the line open after the worker's death.
        while not self._ready.poll(1000 * min(_POLL_SECONDS, timeout or _POLL_SECONDS)):
            if self._process.poll() is not None:
                raise self._death()
            if timeout and time.monotonic() - began > timeout:
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(_POLL_SECONDS)
                self._process.kill()
                raise Failure("hung", f"did not answer within {timeout:g} s", self._traced())
        try:
            result = pickle.loads(self._line.recv_bytes())
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(result, Failure):
            raise result
        return result

    def hang_up(self) -> None:
        """On this the worker closes its envs and exits."""
        self._line.close()

    def end(self, deadline: float) -> None:
        """Waits until the worker has left or `deadline` has passed, and kills what is left."""
        self.hang_up()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(max(0, deadline - time.monotonic()))
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # the guard keeps the number in use
            self._process.wait()
            self._guard.communicate()
            self._trace.close()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `answer` finds out why
            self._line.send_bytes(message)

    def _death(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode or 0
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return Failure("died", f"died ({how})", self._traced())

    def _traced(self) -> str:
        return os.pread(self._trace.fileno(), 2**16, 0).decode(errors="replace").rstrip()


def serve(descriptor: int, memory: int, trace: int) -> None:
    """A worker's main function. It returns when the parent hangs up."""
    for own in (descriptor, memory, trace):
        os.set_inheritable(own, False)
    faulthandler.enable(trace)
    faulthandler.register(signal.SIGUSR1, trace)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # its group may write to the terminal
    del sys.argv[1:]  # an env may parse them
    line, bank = Connection(descriptor), None
    try:
        first = line.recv_bytes()
        while True:
            method, arguments = pickle.loads(line.recv_bytes())
            try:
                bank = bank or Shared(*pickle.loads(first), memory=memory)  # type: ignore[misc]
                result = getattr(bank, method)(*arguments)
            except (Exception, SystemExit) as error:
                result = Failure.of(error, bank.at if bank else 0)
            line.send_bytes(pickle.dumps(result))
    except (EOFError, OSError):
        pass
    finally:
        if bank:
            bank.close()


def _pickled(recipe: EnvFactory, image_layout: str | None) -> bytes:
    try:
        with _by_value([recipe.source.value, *(x.code.value for x in recipe.wrappers)]):
            return cloudpickle.dumps((recipe, image_layout))
    except Exception as error:
        raise UsageError(
            f"the env or its env_kwargs cannot be sent to a worker: {error}. Create that object "
            "inside the env or its factory, or use workers = 0."
        ) from error


@contextlib.contextmanager
def _by_value(things: Sequence[Any]) -> Iterator[None]:
    """Has cloudpickle send the code of modules that were loaded by their paths, not their names."""
    inner = [getattr(x, "entry_point", getattr(x, "func", x)) for x in things if x is not None]
    names = {getattr(x, "__module__", "") for x in inner} & sys.modules.keys() - {"__main__"}
    with contextlib.ExitStack() as stack:
        for name in names - cloudpickle.list_registry_pickle_by_value():
            top = name.partition(".")[0]
            if not any(finder.find_spec(top, None) for finder in sys.meta_path):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
