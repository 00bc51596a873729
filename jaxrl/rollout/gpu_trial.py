"""Tries the compiled loop on a GPU in a child process, before a run relies on it.

envpool's GPU handlers have never run under jaxrl, and a fault in them would end the process. Delete
this module and `training/compare_loops.py` once GPUs have shown the loop to be sound.
"""

import contextlib
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxrl.runtime import compilation_cache, hardware, xla

_CHILD = ("-m", "jaxrl.training.compare_loops")
_MOST_SECONDS = 600


class GPUTrial:
    """Starts the trial, unless its result is known for this machine and these versions.

    Attributes:
        failure: Once the trial has ended, a sentence on what went wrong, or None if it passed.
    """

    def __init__(self) -> None:
        device = xla.local_devices()[0]
        machine = [platform.node(), hardware.name(device), device.client.platform_version]
        identity = json.dumps([*machine, hardware.versions("envpool")])
        self.failure: str | None = None
        self._name = f"compiled-loop-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
        self._child: subprocess.Popen[bytes] | None = None
        self._closing = contextlib.ExitStack()
        try:
            self._note(int(self._file.read_text()))
        except (OSError, RuntimeError, ValueError):  # No result has been stored.
            self._start(device)

    def has_ended(self) -> bool:
        """Returns whether the result is known. It never waits."""
        if self._child and time.monotonic() > self._deadline:
            self._child.kill()
        status = self._child.poll() if self._child else None
        if status is not None:
            self.close()
            self._note(status)
            with contextlib.suppress(OSError, RuntimeError):  # Every run then makes the trial.
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(str(status))
        return self._child is None

    def close(self) -> None:
        """Stops the child. If it had not ended, the next run makes the trial again."""
        self._closing.close()
        self._child = None

    @property
    def _file(self) -> Path:
        return compilation_cache.home() / "trials" / self._name

    def _start(self, device: object) -> None:
        variables = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The run holds most of the GPU's memory.
        }
        folder = self._closing.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl-trial-"))
        self._child = subprocess.Popen(
            [sys.executable, *_CHILD, hardware.name(device)],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C would otherwise count as a failure.
        )
        self._closing.callback(self._child.wait)
        self._closing.callback(self._child.kill)
        self._deadline = time.monotonic() + _MOST_SECONDS

    def _note(self, status: int) -> None:
        if status:
            self.failure = (
                f"The compiled loop's trial, `python {' '.join(_CHILD)}`, ended with status "
                f"{status} on this machine. Delete jaxrl/trials in your cache folder to repeat it."
            )
