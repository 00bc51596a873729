"""The trained policy that `jaxrl.load` returns and `Run.policy` holds."""

import functools
import json
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.config.trust import Trusted
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.policy import arguments, description
from jaxrl.policy.step import PolicyInput, PolicyStep
from jaxrl.runtime import xla
from jaxrl.spaces import Discrete
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import files, policy_file


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A trained policy, which acts on raw observations as the env gives them.

    It does the run's preprocessing and normalisation itself. It is a pytree, and its methods other
    than `save` work under `jax.jit` and `jax.vmap`.

    Every method that takes `obs` accepts one observation or a batch. Below, `batch` stands for any
    leading axes, which may be none.

    A team's policy takes a dict with an observation for each player that is alive, and returns a
    dict with the same keys. It also takes arrays whose last batch axis runs over the players.

    Attributes:
        params: The network's weights and the normalisation statistics, as a pytree.
    """

    params: PyTree
    _description: str = field(metadata={"static": True})
    _trusted: Trusted = field(default=Trusted(), metadata={"static": True})

    def act(
        self, obs: Any, key: Array | None = None, *, mask: Any = None, alive: Any = None
    ) -> Any:
        """Returns the action for an observation.

        A policy that is recurrent, stacks frames or repeats actions has state, and needs `step`.
        For such a policy `act` warns, and treats every observation as the first of an episode.

        Args:
            obs: Raw observations, `[*batch, *obs_shape]`, in the structure of the env's space.
            key: A random key with which to sample. Without one, the most likely action is taken.
            mask: Which actions are allowed, `[*batch, choices]` or `[choices]`. It is required if
                the env gave masks beside its observations during training, and refused otherwise.
            alive: Which players are alive, `[*batch]` or `[players]`, for a team's observations
                that are given as arrays. By default all are.

        Returns:
            The action as the env takes it, `[*batch, *action_shape]`. It is in NumPy arrays, unless
                `obs` holds JAX arrays.
        """
        action, carry = self.step(obs, None, key, mask=mask, alive=alive)
        if carry:
            warnings.warn(
                "this policy depends on earlier steps, and act() takes each as an episode's "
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
        """Returns the action for an observation, and the state to pass to the next call.

        Args:
            obs: Raw observations, `[*batch, *obs_shape]`.
            carry: The carry that the previous call returned. None starts an episode in every env.
            key: A random key with which to sample. Without one, the most likely action is taken.
            mask: Which actions are allowed, as in `act`.
            first: Whether each env starts an episode with this observation: one bool, or `[*batch]`
                without a team's player axis. The carry of those envs is reset.
            alive: Which players are alive, as in `act`.

        Returns:
            The action, as in `act`, and the next carry. The carry of a policy without state is
                `()`.
        """
        spec, on_host = self.spec, arguments.is_on_host(obs)
        method = _step_for_host if on_host else _step
        action, carry = self._call(method, obs, mask, alive, first, carry, key)
        action = arguments.for_env(spec.action, action, on_host)
        return arguments.by_player(spec, obs, action), carry

    def value(self, obs: Any, carry: PyTree = None, *, mask: Any = None, alive: Any = None) -> Any:
        """Returns the critic's estimate of the discounted return.

        Args:
            obs: Raw observations, `[*batch, *obs_shape]`, with any parts that only the critic sees.
            carry: The carry that `step` would be given with `obs`. None starts an episode.
            mask: Which actions are allowed, as in `act`, but optional. Without it, DQN and ACER
                allow every action.
            alive: Which players are alive, as in `act`.

        Returns:
            The values, `[*batch]`, in the units of the env's rewards, clipped if they were clipped
                in training. GAIL's values are in the units of its own rewards.

        Raises:
            UsageError: If the algorithm has no critic.
        """
        if not algorithm_of(self).has_critic:
            raise UsageError("this policy's algorithm has learnt no values.")
        result = self._call(_value, obs, mask, alive, False, carry)
        return arguments.by_player(self.spec, obs, result)

    def probabilities(
        self, obs: Any, carry: PyTree = None, *, mask: Any = None, alive: Any = None
    ) -> Any:
        """Returns the probability of each action of a `Discrete` action space.

        Args:
            obs: Raw observations, `[*batch, *obs_shape]`.
            carry: The carry that `step` would be given with `obs`. None starts an episode.
            mask: Which actions are allowed, as in `act`.
            alive: Which players are alive, as in `act`.

        Returns:
            The probabilities, `[*batch, n]`, from the lowest action to the highest.

        Raises:
            UsageError: If the action space is of another kind. Use `log_prob` then.
        """
        space = self.spec.action
        if not isinstance(space, Discrete):
            kind = "continuous" if spaces.boxes(space) else "in several parts"
            raise UsageError(f"the actions are {kind}. log_prob(obs, action) gives a density.")
        result = self._call(_probabilities, obs, mask, alive, False, carry)
        return arguments.by_player(self.spec, obs, result)

    def log_prob(
        self, obs: Any, action: Any, carry: PyTree = None, *, mask: Any = None, alive: Any = None
    ) -> Any:
        """Returns the log-probability of an action, or its log-density if it is continuous.

        Args:
            obs: Raw observations, `[*batch, *obs_shape]`.
            action: Actions as the env takes them, `[*batch, *action_shape]`.
            carry: The carry that `step` would be given with `obs`. None starts an episode.
            mask: Which actions are allowed, as in `act`.
            alive: Which players are alive, as in `act`.

        Returns:
            An array `[*batch]`. A density is that of the action before any clipping to the env's
                bounds. An action that the policy cannot produce has minus infinity.
        """
        action = arguments.read_action(self.spec, action, obs)
        result = self._call(_log_prob, obs, mask, alive, False, carry, action)
        return arguments.by_player(self.spec, obs, result)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the policy to a file that `jaxrl.load` reads.

        Args:
            path: The file, whose name must end in `.safetensors`. Missing folders are created.

        Raises:
            UsageError: If the path is not such a file's, or this is a batch of stacked policies.
        """
        path = Path(path)
        like = files.named(policy_shapes(algorithm_of(self)))
        files.check_target("path", path, (".safetensors",))
        if any(np.shape(x) != like[name].shape for name, x in files.named(self.params).items()):
            raise UsageError("this is a batch of policies. Pick one with jax.tree.map first.")
        stack = policy_file.Stack([0], jax.tree.map(lambda x: np.asarray(x)[None], self.params))
        path.parent.mkdir(parents=True, exist_ok=True)
        policy_file.save(path, [stack], [self._description], 0)

    def __repr__(self) -> str:
        described = description_of(self)
        return f"Policy({described['algo']} on {described['env']})"

    @functools.cached_property
    def spec(self) -> EnvSpec:
        """The spaces that the policy was trained on, after its preprocessing."""
        return algorithm_of(self).context.spec

    def _call(
        self, method: "_Method", obs: Any, mask: Any, alive: Any, first: Any, *others: PyTree
    ) -> Any:
        reader, compiled = _compiled(self._description, self._trusted.modules, method)
        given = reader.read(obs, mask, alive, first)
        result = compiled(self.params, given, *others)
        reader.check_values(given)
        return result


def description_of(policy: Policy) -> dict[str, Any]:
    """Returns the policy's stored description: its algorithm, env, settings and spaces."""
    return json.loads(policy._description)


def algorithm_of(policy: Policy) -> Algorithm:
    """Returns an algorithm whose actor is the policy's."""
    return description.build(policy._description, policy._trusted.modules)


_Method = Callable[..., Any]  # It takes a `PolicyStep`, a batch's `PolicyInput`, and a carry.


@functools.lru_cache(maxsize=128)
def _compiled(
    described: str, modules: tuple[ObjectRef, ...], method: _Method
) -> tuple[arguments.Reader, Callable[..., Any]]:
    """Returns what reads a method's arguments, and the method as a jitted function of those.

    All policies with one description share them, whatever their weights.
    """
    algorithm = description.build(described, modules)
    reader = arguments.Reader(algorithm.context.spec, for_critic=method is _value)

    def call(params: PyTree, given: arguments.Given, *others: PyTree) -> Any:
        return method(PolicyStep(algorithm, params), reader.inputs(given), *others)

    return reader, jax.jit(call)


def _step(policy: PolicyStep, inputs: PolicyInput, carry: PyTree, key: Array | None) -> Any:
    keys = jax.random.split(jax.random.key(0) if key is None else key, inputs.first.shape)
    return _over_batch(functools.partial(policy.step, greedy=key is None), inputs, carry, keys)


def _step_for_host(*step_arguments: Any) -> Any:
    return xla.in_calling_thread(_step(*step_arguments))


def _value(policy: PolicyStep, inputs: PolicyInput, carry: PyTree) -> Array:
    return _over_batch(policy.value, inputs, carry)


def _probabilities(policy: PolicyStep, inputs: PolicyInput, carry: PyTree) -> Array:
    return _over_batch(policy.probabilities, inputs, carry)


def _log_prob(policy: PolicyStep, inputs: PolicyInput, carry: PyTree, parts: list[Any]) -> Array:
    action = arguments.checked_action(policy.algorithm.context.spec, parts, inputs)
    return _over_batch(policy.log_prob, inputs, carry, action)


def _over_batch(function: Callable[..., Any], inputs: PolicyInput, *others: PyTree) -> Any:
    """Maps `function(inputs, *others)` over the batch axes."""
    batch = inputs.first.shape
    if any(x.shape[: len(batch)] != batch for x in jax.tree.leaves(others)):
        raise UsageError(f"the carry is not one of a batch of shape {batch}. Start with None.")
    for _ in batch:
        function = jax.vmap(function)
    return function(inputs, *others)
