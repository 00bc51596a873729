"""Fast, reproducible reinforcement learning in JAX.

The names in `__all__` are the public interface. The modules behind them may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl.core.env import EnvStep, GoalEnv, HostEnv, JaxEnv
    from jaxrl.envs.registry import register_suite
    from jaxrl.envs.suite import EnvContext, EnvSuite
    from jaxrl.errors import DivergenceError, EnvError, UsageError
    from jaxrl.loggers.base import Logger
    from jaxrl.policy.loading import load
    from jaxrl.policy.policy import Policy
    from jaxrl.policy.run import Run
    from jaxrl.training.api import resume, train
    from jaxrl.training.evaluation import evaluate
    from jaxrl.training.pure import make_train

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "EnvContext",
    "EnvError",
    "EnvStep",
    "EnvSuite",
    "GoalEnv",
    "HostEnv",
    "JaxEnv",
    "Logger",
    "Policy",
    "Run",
    "UsageError",
    "evaluate",
    "load",
    "make_train",
    "register_suite",
    "resume",
    "train",
]

# Imported on first use, so that `import jaxrl` starts neither JAX nor an env package.
_MODULES = {
    "DivergenceError": "errors",
    "EnvContext": "envs.suite",
    "EnvError": "errors",
    "EnvStep": "core.env",
    "EnvSuite": "envs.suite",
    "GoalEnv": "core.env",
    "HostEnv": "core.env",
    "JaxEnv": "core.env",
    "Logger": "loggers.base",
    "Policy": "policy.policy",
    "Run": "policy.run",
    "UsageError": "errors",
    "evaluate": "training.evaluation",
    "load": "policy.loading",
    "make_train": "training.pure",
    "register_suite": "envs.registry",
    "resume": "training.api",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxrl' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxrl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
