"""Tries the compiled loop on a GPU in a child process, before a run relies on it.

envpool's GPU handlers have never run under jaxrl, and a fault in them would end the process. Delete
this module and `training/compare_loops.py` once GPUs have shown the loop to be sound.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock

from jaxrl.runtime import compilation_cache, hardware, xla

OTHER_BITS = 3  # The child's exit status if the loops disagree.
_CHILD = ("-m", "jaxrl.training.compare_loops")
# These statuses say nothing about the loop: an exception, such as a lack of memory, or a kill.
_INCONCLUSIVE = (1, -signal.SIGKILL, -signal.SIGTERM)


class GPUTrial:
    """Makes the trial, unless its result is known for this machine and these versions."""

    def __init__(self) -> None:
        self._status: int | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._closing = contextlib.ExitStack()

    def has_passed(self) -> bool:
        """Starts the trial if that is due, and returns False while it goes on. It never waits.

        Raises:
            RuntimeError: If the trial has failed.
        """
        if self._child and self._child.poll() is not None:
            self._status = self._child.returncode
            self.close()
        elif not self._child and self._status is None:
            self._read_or_start()
        if self._status:
            raise RuntimeError(
                f"its trial, `python {' '.join(_CHILD)}`, ended with status {self._status} on this "
                "machine. To repeat the trial, delete jaxrl/trials in your cache folder."
            )
        return self._status == 0

    def close(self) -> None:
        """Stores the child's result, or else stops it, so that the next run starts it again."""
        with self._closing:
            status = self._child.poll() if self._child else None
            self._child = None
            if status is not None and status not in _INCONCLUSIVE:
                with contextlib.suppress(OSError):  # The disk may be full.
                    self._file.write_text(str(status))

    @functools.cached_property
    def _file(self) -> Path:
        device = xla.local_devices()[0]
        machine = [platform.node(), hardware.name(device), device.client.platform_version]
        identity = json.dumps([*machine, hardware.versions("envpool")]).encode()
        folder = compilation_cache.home() / "trials"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"compiled-loop-{hashlib.sha256(identity).hexdigest()[:16]}"

    def _read_or_start(self) -> None:
        try:
            self._closing.enter_context(filelock.FileLock(f"{self._file}.lock", timeout=0))
        except filelock.Timeout:  # Another run on this machine is making the trial.
            return
        stored = self._file.read_text() if self._file.exists() else ""
        if stored:
            self._status = int(stored)
            self.close()
            return
        variables = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The run holds most of the GPU's memory.
        }
        folder = self._closing.enter_context(tempfile.TemporaryDirectory(prefix="jaxrl-trial-"))
        self._child = subprocess.Popen(
            [sys.executable, *_CHILD, hardware.name(xla.local_devices()[0])],
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C would otherwise count as a failure.
        )
        self._closing.callback(self._child.wait)
        self._closing.callback(self._child.kill)
