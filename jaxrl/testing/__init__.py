"""Checks that an extension keeps its contract with jaxrl. The built-ins pass the same checks."""

from jaxrl.testing.envs import check_env

__all__ = ["check_env"]
