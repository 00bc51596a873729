"""Builds a `JaxEnv` that the user gives as code, and not by an id."""

import inspect
from typing import Any

from jaxrl.config import user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import JaxEnv
from jaxrl.envs.suite import EnvContext, EnvSuite, check_options, takes_any_option
from jaxrl.errors import UsageError


class JaxSuite(EnvSuite):
    """Makes the env from its class or factory, or takes it as it is. It has no ids."""

    name = "jax"

    def ids(self) -> list[str]:
        return []

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> JaxEnv:
        assert context.env.source
        source = context.env.source.value
        if isinstance(source, JaxEnv):
            if options:
                raise UsageError(
                    "env_kwargs would have no effect: this env is built already. Give its class."
                )
            return source
        parameters = inspect.signature(source).parameters
        if not takes_any_option(parameters):
            check_options(env_id, options, parameters)
        env = source(**options)
        if not isinstance(env, JaxEnv):
            raise UsageError(f"backend = 'jax' needs a JaxEnv, and {env_id} makes {env!r:.100}.")
        return env


def is_jax_env(code: ObjectRef) -> bool:
    """Returns whether `code` is a `JaxEnv`, or its class or a partial of that. It imports it."""
    if user_code.may_be_id(code):
        return False
    source = code.load()
    if isinstance(source, JaxEnv):
        return True
    source = getattr(source, "func", source)
    return isinstance(source, type) and issubclass(source, JaxEnv)
