"""JAX's cache of compiled programs, on disk."""

import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

_read = compilation_cache.get_executable_and_time


def turn_on() -> None:
    """Uses jaxrl's own folder, unless the user has chosen one."""
    compilation_cache.get_executable_and_time = _read_or_remove  # type: ignore[assignment]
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


def _read_or_remove(key: str, *arguments: Any, **options: Any) -> Any:
    """A full disk or a kill leaves an entry cut short, and JAX never writes over an entry."""
    try:
        return _read(key, *arguments, **options)
    except Exception:  # the decompressors and XLA share no error class
        Path(jax.config.values["jax_compilation_cache_dir"], f"{key}-cache").unlink()
        return None, None
