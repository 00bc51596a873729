"""Setting JAX up before it starts, and saying what it runs on."""

import os
import platform
import warnings
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental.compilation_cache import compilation_cache

_DETERMINISTIC = "--xla_gpu_deterministic_ops"
# Processes that share the tuning of kernels would wait for one that finds its program in its cache.
_UNSHARED_TUNING = "--xla_gpu_shard_autotuning=false"
_NVIDIA_SIGNS = ("/dev/nvidiactl", "/proc/driver/nvidia/version", "/usr/lib/wsl/lib/libcuda.so.1")
_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "numpy")


def _warn_the_caller(text: str) -> None:
    warnings.warn(text, stacklevel=4)


def prepare(
    deterministic: bool, warn: Callable[[str], None] = _warn_the_caller, cpu_devices: int = 1
) -> None:
    """Turns on the compilation cache and deterministic operations, and starts JAX.

    If it has not started yet, and the user has not chosen, the CPU counts as `cpu_devices`.
    """
    _cache_compilations()
    flags = os.environ.get("XLA_FLAGS", "").split()
    if not backends_are_initialized():
        flags = [flag for flag in flags if not flag.startswith(_DETERMINISTIC)]
        flags.append(f"{_DETERMINISTIC}={str(deterministic).lower()}")
        if jax.distributed.is_initialized() and _UNSHARED_TUNING not in flags:
            flags.append(_UNSHARED_TUNING)
        os.environ["XLA_FLAGS"] = " ".join(flags)
        chosen = any("device_count" in flag for flag in flags)
        if cpu_devices > 1 and not chosen and jax.config.values["jax_num_cpu_devices"] < 0:
            jax.config.update("jax_num_cpu_devices", cpu_devices)
    in_force = bool({_DETERMINISTIC, f"{_DETERMINISTIC}=true"} & set(flags))
    if jax.default_backend() == "gpu" and in_force != deterministic:
        warn(
            f"JAX had already started, so deterministic = {deterministic} cannot take effect. "
            f"Set XLA_FLAGS={_DETERMINISTIC}={str(deterministic).lower()} before Python starts."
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


def _cache_compilations() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxrl", "xla")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # no home to write to: compile afresh
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # or a process that has compiled before would not use it
