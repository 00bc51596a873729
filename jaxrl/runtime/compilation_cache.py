"""JAX's cache of compiled programs, on disk."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxrl.runtime import jax_internals


def home() -> Path:
    """Returns jaxrl's folder in the user's cache, or raises a `RuntimeError` if there is none."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxrl")


def turn_on(subfolder: str = "") -> None:
    """Turns the cache on in jaxrl's own folder, unless the user has chosen a folder.

    A `subfolder` keeps programs apart that the cache's keys do not, as those for other threads.
    """
    jax_internals.replace_damaged_cache_entries()
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = home() / "xla" / subfolder
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # There is no home to write to, so every run compiles.
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()  # A process that has compiled before would not use it.
