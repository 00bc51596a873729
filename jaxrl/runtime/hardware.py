"""Setting JAX up before it starts, and saying what it runs on."""

import os
import platform
import re
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized

from jaxrl.errors import UsageError
from jaxrl.runtime import compilation_cache

_DETERMINISTIC = "--xla_gpu_deterministic_ops"
# Processes that share the tuning of kernels would wait for one that finds its program in its cache.
_SHARED_TUNING = "--xla_gpu_shard_autotuning"
_NVIDIA_SIGNS = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1")
_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "numpy")


def _warn_the_caller(text: str) -> None:
    warnings.warn(text, stacklevel=4)


def prepare(
    deterministic: bool, warn: Callable[[str], None] = _warn_the_caller, cpu_devices: int = 1
) -> None:
    """Turns on the compilation cache and deterministic operations, and starts JAX.

    Flags that the user has set stand. If JAX has not started yet, and the user has not chosen, the
    CPU counts as `cpu_devices`.
    """
    compilation_cache.turn_on()
    flags, wanted = _users_flags(), str(deterministic).lower()
    if not backends_are_initialized():
        own = {_DETERMINISTIC: wanted}
        own |= {_SHARED_TUNING: "false"} if jax.distributed.is_initialized() else {}
        added = [f"{flag}={value}" for flag, value in own.items() if flag not in flags]
        os.environ["XLA_FLAGS"] = flags = " ".join([flags, *added]).strip()
        chosen = "device_count" in flags or jax.config.values["jax_num_cpu_devices"] >= 0
        if cpu_devices > 1 and not chosen:
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    *_, value = "false", *re.findall(rf"{_DETERMINISTIC}(?:=(\w+))?", flags)
    if jax.default_backend() == "gpu" and (value.lower() in ("", "true", "1")) != deterministic:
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
    return "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"


def versions(backend: str) -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in (*_PACKAGES, backend):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:  # imported from a folder on PYTHONPATH
            found[package] = "not installed"
    return found


def _users_flags() -> str:
    """XLA takes a value that does not start with a dash for the name of a file of flags."""
    given = os.environ.get("XLA_FLAGS", "").strip()
    if not given or given.startswith("-"):
        return given
    try:
        return Path(given).read_text().strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"XLA_FLAGS = {given!r} is neither flags nor a file that can be read: {error}."
        ) from None
