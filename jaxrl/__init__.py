"""Fast, reproducible reinforcement learning in JAX.

The names in `__all__` are the public interface. The modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl.errors import DivergenceError, EnvError, UsageError
    from jaxrl.runs.folder import Run
    from jaxrl.runs.policy import Policy
    from jaxrl.runs.policy_file import load
    from jaxrl.training.evaluation import evaluate
    from jaxrl.training.launch import resume, train
    from jaxrl.training.pure import make_train

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "EnvError",
    "Policy",
    "Run",
    "UsageError",
    "evaluate",
    "load",
    "make_train",
    "resume",
    "train",
]

# Imported on first use, so that `import jaxrl` starts neither JAX nor an env package.
_MODULES = {
    "DivergenceError": "errors",
    "EnvError": "errors",
    "Policy": "runs.policy",
    "Run": "runs.folder",
    "UsageError": "errors",
    "evaluate": "training.evaluation",
    "load": "runs.policy_file",
    "make_train": "training.pure",
    "resume": "training.launch",
    "train": "training.launch",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxrl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
