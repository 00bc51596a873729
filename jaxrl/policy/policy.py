"""A trained policy."""

import functools
import json
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.config.trust import Trusted
from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.policy import arguments, description
from jaxrl.policy.step import PolicyStep, Seen
from jaxrl.spaces import Discrete
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import files, policy_file


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """Acts on raw observations, one or a batch. It is a pytree, and works under `jit`.

    `carry` is what `step` last returned, and `mask` says which actions are allowed, for a policy
    whose env gave that beside the observation.

    A team's policy takes a dict of the players in the game, and answers with one. Or it takes
    arrays whose last batch axis is the players, of whom `alive` says which are in the game.
    """

    params: PyTree
    _description: str = field(metadata={"static": True})
    _trusted: Trusted = field(default=Trusted(), metadata={"static": True})

    def act(
        self, obs: Any, key: Array | None = None, *, mask: Any = None, alive: Any = None
    ) -> Any:
        """The most likely action, or one sampled with `key`, as the env takes it.

        It is in NumPy, unless `obs` is in JAX arrays.
        """
        action, carry = self.step(obs, None, key, mask=mask, alive=alive)
        if carry:
            warnings.warn(
                "this policy remembers earlier steps, and act() takes each as an episode's "
                "first. Use `action, carry = policy.step(obs, carry)`.",
                stacklevel=2,
            )
        return action

    def step(
        self,
        obs: Any,
        carry: PyTree = None,
        key: Array | None = None,
        *,
        mask: Any = None,
        first: Any = False,
        alive: Any = None,
    ) -> tuple[Any, PyTree]:
        """The action and the next carry. `carry=None` starts an episode.

        In a batch, `first` says for each env whether it starts one.
        """
        action, carry = _step(self, arguments.seen(self._spec, obs, mask, alive, first), carry, key)
        if arguments.is_on_host(obs):
            action = arguments.as_numpy(self._spec.action, action)
        return arguments.by_player(self._spec, obs, action), carry

    def value(self, obs: Any, carry: PyTree = None, *, mask: Any = None, alive: Any = None) -> Any:
        """The expected discounted return, in the env's reward units (clipped, if rewards were).

        Without a `mask`, DQN and ACER allow every action. GAIL's value is in its own rewards.
        """
        if not algorithm_of(self).has_critic:
            raise UsageError("this policy's algorithm has learnt no values.")
        seen = arguments.seen(self._spec, obs, mask, alive, for_critic=True)
        return arguments.by_player(self._spec, obs, _mapped(self, "value", seen, carry))

    def probabilities(
        self, obs: Any, carry: PyTree = None, *, mask: Any = None, alive: Any = None
    ) -> Any:
        """The chance of each discrete action, along a last axis, from the lowest action up."""
        if not isinstance(space := self._spec.action, Discrete):
            kind = "continuous" if spaces.boxes(space) else "in several parts"
            raise UsageError(f"the actions are {kind}. log_prob(obs, action) gives a density.")
        seen = arguments.seen(self._spec, obs, mask, alive)
        return arguments.by_player(self._spec, obs, _mapped(self, "probabilities", seen, carry))

    def log_prob(
        self, obs: Any, action: Any, carry: PyTree = None, *, mask: Any = None, alive: Any = None
    ) -> Any:
        """The log of an action's chance, or for a continuous one of its density before clipping."""
        seen = arguments.seen(self._spec, obs, mask, alive)
        result = _mapped(
            self, "log_prob", seen, carry, arguments.action(self._spec, action, obs, seen)
        )
        return arguments.by_player(self._spec, obs, result)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.safetensors` file for `jaxrl.load`."""
        path, like = Path(path), files.named(policy_shapes(algorithm_of(self)))
        files.check_target("path", path, (".safetensors",))
        if any(np.shape(x) != like[name].shape for name, x in files.named(self.params).items()):
            raise UsageError("this is a batch of policies. Pick one with jax.tree.map first.")
        stack = policy_file.Stack([0], jax.tree.map(lambda x: np.asarray(x)[None], self.params))
        path.parent.mkdir(parents=True, exist_ok=True)
        policy_file.save(path, [stack], [self._description], 0)

    def __repr__(self) -> str:
        described = description_of(self)
        return f"Policy({described['algo']} on {described['env']})"

    @property
    def _spec(self) -> EnvSpec:
        return algorithm_of(self).context.spec


def description_of(policy: Policy) -> dict[str, Any]:
    return json.loads(policy._description)


def algorithm_of(policy: Policy) -> Algorithm:
    """Returns an algorithm whose actor is the policy's."""
    return description.build(policy._description, policy._trusted.modules)


def _over_batch(policy: Policy, function: Any, seen: Seen, *others: PyTree) -> Any:
    """Applies `function(actor, seen, *others)` over the batch axes."""
    raw = algorithm_of(policy).context.spec.preprocessor.raw
    seen = seen._replace(obs=spaces.apply(lambda leaf, x: x.astype(leaf.dtype), raw, seen.obs))
    batch = seen.first.shape
    if any(x.shape[: len(batch)] != batch for x in jax.tree.leaves(others)):
        raise UsageError(f"the carry is not one of a batch of shape {batch}. Start with None.")
    mapped = functools.partial(function, PolicyStep(algorithm_of(policy), policy.params))
    for _ in batch:
        mapped = jax.vmap(mapped)
    return mapped(seen, *others)


@jax.jit
def _step(policy: Policy, seen: Seen, carry: PyTree, key: Array | None) -> tuple[Any, PyTree]:
    keys = jax.random.split(jax.random.key(0) if key is None else key, seen.first.shape)
    return _over_batch(
        policy, functools.partial(PolicyStep.step, greedy=key is None), seen, carry, keys
    )


@functools.partial(jax.jit, static_argnums=1)
def _mapped(policy: Policy, method: str, seen: Seen, *others: PyTree) -> Any:
    return _over_batch(policy, getattr(PolicyStep, method), seen, *others)
