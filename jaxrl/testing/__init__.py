"""Checks that an extension keeps its contract with jaxrl. The built-ins pass the same checks."""

from jaxrl.testing.algorithms import check_algorithm
from jaxrl.testing.envs import check_env

__all__ = ["check_algorithm", "check_env"]
