"""Lets a run reach a state that can be saved before it obeys Ctrl-C, SIGTERM or a hang-up."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
_NOTICE = b"\nstopping after this iteration; a second Ctrl-C quits without saving\n"


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yields a list that the first signal is put in, and delivers that signal on leaving."""
    caught: list[int] = []
    numbers = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
    if threading.current_thread() is not threading.main_thread():
        yield caught
        return
    handlers = {number: signal.getsignal(number) for number in numbers}
    previous = {n: old for n, old in handlers.items() if old not in (None, signal.SIG_IGN)}

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        caught.append(number)
        restore()
        with contextlib.suppress(OSError):
            os.write(2, _NOTICE)  # `print` may be what the signal interrupted

    for number in previous:
        signal.signal(number, defer)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
