"""Most tests run tiny programs once, so their time goes into compiling them."""

import os
from importlib.metadata import version

_DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
# Leaves out LLVM's optimisations, which halves that time. XLA's own passes all run.
QUICK = _DETERMINISTIC
if os.environ.get("JAX_PLATFORMS", "cpu") == "cpu":
    QUICK += " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    if version("jaxlib").startswith("0.10."):  # later ones lack the flag
        QUICK += " --xla_cpu_use_fusion_emitters=false"


def as_for_users(**variables):
    """The environment of a child process that compiles in full."""
    return os.environ | {"XLA_FLAGS": _DETERMINISTIC} | variables
