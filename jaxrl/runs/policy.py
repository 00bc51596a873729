"""A trained policy, and the description from which its network is built."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import settings, xla
from jaxrl.agents import agent_class
from jaxrl.envs.convention import first_row
from jaxrl.errors import UsageError
from jaxrl.spaces import Discrete, EnvSpec
from jaxrl.types import Agent, Job, PyTree, TimeStep, acting_shapes


def describe(algo: str, env: str, values: Mapping[str, Any], spec: EnvSpec) -> str:
    """JSON from which the network can be built again, and the env found."""
    described = {"algo": algo, "env": env, "settings": values, "spec": spec.to_json()}
    return json.dumps(described, sort_keys=True, default=repr)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Acts on raw observations, one or a batch. It is a pytree, and works under `jit`."""

    params: PyTree
    _description: str = field(metadata={"static": True})

    def act(self, obs: Any, key: Array | None = None) -> Array:
        """The most likely action, or one sampled with `key`, as the env takes it."""
        return self.step(obs, None, key)[0]

    def step(
        self, obs: Any, carry: PyTree = None, key: Array | None = None
    ) -> tuple[Array, PyTree]:
        """The action and the next carry. `carry=None` starts an episode."""
        return _step(self, self._checked(obs), carry, key)

    def value(self, obs: Any) -> Array:
        """The expected discounted return, in the env's reward units (clipped, if rewards were)."""
        return _value(self, self._checked(obs))

    def probabilities(self, obs: Any) -> Array:
        """The chance of each discrete action, along a last axis, from the lowest action up."""
        if not isinstance(agent_of(self).job.spec.action, Discrete):
            raise UsageError("the actions are continuous. log_prob(obs, action) gives a density.")
        return _probabilities(self, self._checked(obs))

    def log_prob(self, obs: Any, action: Any) -> Array:
        """The log of an action's chance, or for a continuous one of its density before clipping."""
        obs, action = self._checked(obs), jnp.asarray(action)
        needed = _batch_shape(self, obs) + agent_of(self).job.spec.action.shape
        if action.shape != needed:
            raise UsageError(
                f"the action has shape {action.shape}, but observations of shape {obs.shape} "
                f"need {needed}."
            )
        return _log_prob(self, obs, action)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.safetensors` file for `jaxrl.load`."""
        from jaxrl.runs import files, policy_file  # which imports this module

        path, like = Path(path), files.named(acting_shapes(agent_of(self)))
        files.check_target("path", path, (".safetensors",))
        if any(np.shape(x) != like[name].shape for name, x in files.named(self.params).items()):
            raise UsageError("this is a batch of policies. Pick one with jax.tree.map first.")
        stack = policy_file.Stack([0], jax.tree.map(lambda x: np.asarray(x)[None], self.params))
        path.parent.mkdir(parents=True, exist_ok=True)
        policy_file.save(path, [stack], [self._description], 0)

    def __repr__(self) -> str:
        described = description_of(self)
        return f"Policy({described['algo']} on {described['env']})"

    def _checked(self, obs: Any) -> Array:
        space = agent_of(self).job.spec.observation
        obs = jnp.asarray(obs)
        if obs.ndim < len(space.shape) or obs.shape[obs.ndim - len(space.shape) :] != space.shape:
            raise UsageError(
                f"the observation has shape {obs.shape}, but this policy takes {space.shape} "
                "or a batch of that."
            )
        if space.dtype == "uint8" and obs.dtype.kind not in "iu":
            raise UsageError(
                f"the observation is {obs.dtype}, but this policy takes raw uint8 pixels and "
                "scales them itself."
            )
        return obs


def description_of(policy: Policy) -> dict[str, Any]:
    return json.loads(policy._description)


def agent_of(policy: Policy) -> Agent:
    return _agent(policy._description)


@functools.lru_cache(maxsize=32)
def _agent(description: str) -> Agent:
    described = json.loads(description)
    cls, stored = agent_class(described["algo"]), described["settings"]
    values = {n: s.parse(stored[n]) for n, s in settings.declared(cls).items() if n in stored}
    job = Job(EnvSpec.from_json(described["spec"]), xla.platform())
    return settings.build(cls, values, job=job)


def _over_batch(policy: Policy, obs: Array, function: Any, *others: PyTree) -> Any:
    """Applies `function(first_row, *others)` over the batch axes of `obs`."""

    def one(obs: Array, *others: PyTree) -> Any:
        return function(first_row(obs, jnp.zeros((), jnp.float32)), *others)

    mapped = one
    for _ in _batch_shape(policy, obs):
        mapped = jax.vmap(mapped)
    return mapped(obs, *others)


def _batch_shape(policy: Policy, obs: Array) -> tuple[int, ...]:
    return obs.shape[: obs.ndim - len(agent_of(policy).job.spec.observation.shape)]


@jax.jit
def _step(policy: Policy, obs: Array, carry: PyTree, key: Array | None) -> tuple[Array, PyTree]:
    agent = agent_of(policy)

    def act(row: TimeStep, carry: PyTree, own_key: Array) -> tuple[Array, PyTree]:
        if carry is None:
            carry = agent.initial_carry()
        else:
            row = row._replace(first=~row.first, game_first=~row.game_first)
        action, carry, _ = agent.act(policy.params, own_key, carry, row, greedy=key is None)
        return agent.job.spec.action.to_env(action), carry

    keys = jax.random.split(jax.random.key(0) if key is None else key, _batch_shape(policy, obs))
    return _over_batch(policy, obs, act, carry, keys)


@jax.jit
def _value(policy: Policy, obs: Array) -> Any:
    agent = agent_of(policy)
    return _over_batch(
        policy, obs, lambda row: agent.value(policy.params, agent.initial_carry(), row)
    )


@jax.jit
def _log_prob(policy: Policy, obs: Array, action: Array) -> Any:
    return _over_batch(policy, obs, functools.partial(_one_log_prob, policy), action)


@jax.jit
def _probabilities(policy: Policy, obs: Array) -> Any:
    space = agent_of(policy).job.spec.action
    assert isinstance(space, Discrete)
    of_each = jax.vmap(functools.partial(_one_log_prob, policy), (None, 0))
    actions = space.to_env(jnp.arange(space.n))
    return jnp.exp(_over_batch(policy, obs, lambda row: of_each(row, actions)))


def _one_log_prob(policy: Policy, row: TimeStep, action: Array) -> Array:
    agent = agent_of(policy)
    space = agent.job.spec.action
    distribution = agent.distribution(policy.params, agent.initial_carry(), row)
    if not isinstance(space, Discrete):
        return distribution.log_prob(action[None])[0]
    index = action - space.start
    exists = (index >= 0) & (index < space.n) & (index % 1 == 0)
    return jnp.where(exists, distribution.log_prob(index.astype(jnp.int32)[None])[0], -jnp.inf)
