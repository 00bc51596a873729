"""Sets JAX up before it starts, and describes what it runs on."""

import functools
import os
import platform
import re
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from jaxrl.errors import UsageError
from jaxrl.runtime import compilation_cache, jax_internals

_DETERMINISTIC = "--xla_gpu_deterministic_ops"
# Processes that share the tuning of kernels would wait for one that finds its program in its cache.
_SHARED_TUNING = "--xla_gpu_shard_autotuning"
_NVIDIA_SIGNS = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1")
_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "numpy")


def _warn_the_caller(text: str) -> None:
    warnings.warn(text, stacklevel=4)


def prepare(
    deterministic: bool, warn: Callable[[str], None] = _warn_the_caller, cpu_devices: int = 1
) -> None:
    """Turns on the compilation cache and deterministic operations, and starts JAX.

    Any XLA flags that the user has set are kept.

    Args:
        deterministic: Whether a GPU may use only operations that repeat exactly.
        warn: Receives the text of each warning.
        cpu_devices: How many devices the CPU is split into, unless the user has chosen a number
            or JAX has already started.
    """
    compilation_cache.turn_on()
    flags = _users_flags()
    wanted = str(deterministic).lower()
    if not jax_internals.has_started():
        defaults = {_DETERMINISTIC: wanted}
        if jax.distributed.is_initialized():
            defaults[_SHARED_TUNING] = "false"
        added = [f"{flag}={value}" for flag, value in defaults.items() if flag not in flags]
        flags = " ".join([flags, *added]).strip()
        os.environ["XLA_FLAGS"] = flags
        user_chose = "device_count" in flags or jax.config.values["jax_num_cpu_devices"] >= 0
        if cpu_devices > 1 and not user_chose:
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    if jax.default_backend() == "gpu" and _asks_for_determinism(flags) != deterministic:
        warn(
            f"deterministic = {deterministic} cannot take effect, since XLA_FLAGS says otherwise "
            f"or JAX had already started. Set XLA_FLAGS={_DETERMINISTIC}={wanted} before Python "
            "starts."
        )
    if jax.default_backend() == "cpu" and any(map(os.path.exists, _NVIDIA_SIGNS)):
        warn(
            "this machine has an NVIDIA GPU that JAX cannot see, so the run uses the CPU. Install "
            "the cuda extra (pip install '.[cuda]'), and check JAX_PLATFORMS and "
            "CUDA_VISIBLE_DEVICES."
        )


def name(device: Any) -> str:
    """Returns a device's name for people to read, such as "gpu (NVIDIA H200)"."""
    return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Returns whether Linux lists instructions for bfloat16 products among the processor's."""
    file = Path("/proc/cpuinfo")
    return file.exists() and not _BFLOAT16_FLAGS.isdisjoint(file.read_text().split())


def versions(backend: str) -> dict[str, str]:
    """Returns the versions of Python, of the main packages and of the env package `backend`."""
    found = {"python": platform.python_version()}
    for package in (*_PACKAGES, backend):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # It was imported from a folder on PYTHONPATH.
            found[package] = "not installed"
    return found


def _asks_for_determinism(flags: str) -> bool:
    values = re.findall(rf"{_DETERMINISTIC}(?:=(\w+))?", flags)
    return bool(values) and values[-1].lower() in ("", "true", "1")


def _users_flags() -> str:
    """Reads XLA_FLAGS, which XLA takes for the name of a file unless it starts with a dash."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("-"):
        return given
    try:
        return Path(given).read_text().strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"XLA_FLAGS = {given!r} is neither flags nor a file that can be read: {error}."
        ) from None
