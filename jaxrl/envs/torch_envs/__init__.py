"""Runs batched envs that take and give torch tensors, as mjlab's and Isaac Lab's do.

This module does not import torch, which is slow to import and may be absent.
"""

import functools
import inspect
from typing import Any

from jaxrl.config import user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.env import HostEnv
from jaxrl.envs.suite import EnvContext, EnvSuite, check_options, takes_any_option
from jaxrl.errors import UsageError

FAMILY = "torch_robots"


class TorchSuite(EnvSuite):
    """Takes a batch of envs as it is, or a function that builds `num_envs`. It has no ids."""

    name = "torch"

    def ids(self) -> list[str]:
        return []

    def make(self, env_id: str, options: dict[str, Any], context: EnvContext) -> HostEnv:
        from jaxrl.envs.torch_envs.adapter import TorchEnv

        assert context.env.source
        source = context.env.source.value
        if context.settings.time_limit:
            raise UsageError("time_limit cannot replace a torch env's own. Set that in its config.")
        if hasattr(source, "step") and not isinstance(source, type):
            if options:
                raise UsageError("env_kwargs would have no effect: this env is built already.")
            return TorchEnv(lambda num_envs: source, context, is_ready=True)
        parameters = inspect.signature(source).parameters
        if not takes_any_option(parameters):
            if "num_envs" not in parameters:
                raise UsageError(f"{env_id} must be a batch of envs, or take an argument num_envs.")
            check_options(env_id, options, parameters)
        return TorchEnv(functools.partial(source, **options), context)


def is_torch_env(code: ObjectRef) -> bool:
    """Returns whether `code` is a batch of envs with Isaac Lab's attributes. It imports it."""
    env = None if user_code.may_be_id(code) else getattr(code.load(), "unwrapped", None)
    return getattr(env, "is_vector_env", False) and hasattr(env, "device")
