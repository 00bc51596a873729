"""Lets a run save before it obeys Ctrl-C, SIGTERM or a hang-up.

The main thread usually ends its iteration and saves. If it is still waiting after a few seconds,
for an env that hangs or for a long iteration, a second thread saves in its place.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

GRACE_SECONDS = 4.0
_WAKING_SECONDS = 0.5
_CLOSING_SECONDS = 3.0
_POLL_SECONDS = 0.1
_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_NOTICE = b"\nsaving and stopping; press Ctrl-C twice more to quit without saving\n"
_SIGNALS_TO_QUIT = 3  # `timeout` and job schedulers often deliver one signal twice

if hasattr(os, "register_at_fork"):  # a signal to an env's own child is none to the run
    os.register_at_fork(after_in_child=lambda: Guard.armed and signal.set_wakeup_fd(-1))


class Abandoned(BaseException):
    """Ends the main thread's wait, once the second thread has saved the run."""


class Guard:
    """Tells the second thread when it may read the training state."""

    armed = False

    def __init__(self) -> None:
        self.signals: list[int] = []
        self.changed = False  # whether this wait has begun to change the state
        self.calls: list[None] = []  # one for each call that is now taking over a state's memory
        self._waiting = self._abandoned = False
        self._lock, self._over = threading.Lock(), threading.Event()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """A block that may take long. It changes what a run saves only inside `changing`."""
        self.changed = False
        self._waiting = True
        try:
            yield
        finally:
            with self._lock:
                self._waiting = False
                if self._abandoned:
                    raise Abandoned

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """A block that hands a state over to a compiled call, and puts the result in its place."""
        with self._lock:
            if self._abandoned:
                raise Abandoned
            self.changed = True
            self.calls.append(None)
        try:
            yield
        finally:
            self.calls.pop()

    @contextlib.contextmanager
    def deferring(self, rescue: Callable[[], bool]) -> Iterator[None]:
        """Puts signals in `signals`, and delivers the first on leaving.

        The second thread calls `rescue` during a wait, until that says that it has saved.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
        handlers = {number: signal.getsignal(number) for number in numbers}
        self._previous = {
            n: old for n, old in handlers.items() if old not in (None, signal.SIG_IGN)
        }
        # Python runs a handler only between its own instructions, but it writes to this line at
        # once, even while the main thread is stuck in native code.
        heard, told = socket.socketpair()
        told.setblocking(False)
        self._others_line = signal.set_wakeup_fd(told.fileno(), warn_on_full_buffer=False)
        Guard.armed = True
        thread = threading.Thread(target=self._stand_by, args=(heard, rescue), daemon=True)
        thread.start()
        for number in self._previous:
            signal.signal(number, self._defer)
        try:
            yield
        finally:
            self._restore()
            signal.set_wakeup_fd(self._others_line)
            Guard.armed = False
            self._over.set()
            told.close()
        if self.signals:
            signal.raise_signal(self.signals[0])

    def _restore(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _defer(self, number: int, _: Any) -> None:
        self.signals.append(number)
        if self._abandoned and self._waiting:
            self._waiting = False
            self._restore()
            raise Abandoned
        if len(self.signals) == 1:
            with contextlib.suppress(OSError):
                os.write(2, _NOTICE)  # `print` may be what the signal interrupted
        if len(self.signals) == _SIGNALS_TO_QUIT:
            self._restore()
            signal.raise_signal(number)

    def _stand_by(self, line: socket.socket, rescue: Callable[[], bool]) -> None:
        with line:
            while message := line.recv(1):
                if self._others_line >= 0:  # such as that of an event loop
                    with contextlib.suppress(OSError):
                        os.write(self._others_line, message)
                if (number := message[0]) not in self._previous:
                    continue
                if not self._abandoned and not self._take_over(number, rescue):
                    return
                if self._previous[number] == signal.SIG_DFL and not self._ends_soon():
                    os._exit(128 + number)

    def _ends_soon(self) -> bool:
        """A main thread that has woken gets time to close the envs."""
        if self._over.wait(_WAKING_SECONDS):
            return True
        return not self._waiting and self._over.wait(_CLOSING_SECONDS)

    def _take_over(self, number: int, rescue: Callable[[], bool]) -> bool:
        """Returns whether it came to that, or else the main thread has stopped by itself."""
        patience = GRACE_SECONDS
        while not self._over.wait(patience):
            patience = _POLL_SECONDS
            with self._lock:
                if self._waiting and rescue():
                    self._abandoned = True
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                    return True
        return False
