"""The pure functions behind `Policy`, for one env's raw observation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.convention import first_timestep
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.spaces import FUNCTION, Box, Leaf, Space, StructuredAction
from jaxrl.spaces.env_spec import with_mask


class PolicyInput(NamedTuple):
    """The checked arguments of a call to a policy."""

    obs: PyTree
    mask: Array | None  # if it comes beside the observation
    first: Any
    alive: Array | None  # which of a team's players are alive


class Carry(NamedTuple):
    """The state that a policy keeps between the steps of an episode. Unused parts are None."""

    recurrent: PyTree  # the network's state
    frames: PyTree  # the stack of the latest observations
    action: PyTree  # the action that is being repeated
    repeats: Array | None  # how many more times it is repeated
    alive: Array | None = None  # which players were alive at the newest frame


@dataclass(frozen=True)
class PolicyStep:
    """Applies an algorithm's actor to one env's observation.

    A carry of None starts an episode. A policy without state has the carry `()`.
    """

    algorithm: Algorithm
    params: PyTree

    def step(self, inputs: PolicyInput, carry: Any, key: Array, greedy: bool) -> tuple[PyTree, Any]:
        """Returns the action as the env takes it, and the next carry."""
        spec = self.algorithm.context.spec
        recurrent, frames, timestep = self._prepare(inputs, carry)
        action, recurrent, _ = self.algorithm.actor.act(
            self.params, key, recurrent, timestep, greedy=greedy
        )
        action = spaces.to_env(spec.action, action)
        after = Carry(recurrent, frames=None, action=None, repeats=None)
        if spec.preprocessor.frame_stack > 1:
            after = after._replace(frames=frames, alive=inputs.alive)
        if spec.preprocessor.action_repeat > 1:
            repeats = jnp.int32(spec.preprocessor.action_repeat - 1)
            after = after._replace(action=action, repeats=repeats)
            if carry:
                held = carry._replace(repeats=carry.repeats - 1)
                is_repeating = ~timestep.first & (carry.repeats > 0)
                after = jax.tree.map(lambda a, b: jnp.where(is_repeating, a, b), held, after)
            action = after.action
        has_state = bool(jax.tree.leaves(after))
        return action, (after if has_state else ())

    def value(self, inputs: PolicyInput, carry: Any) -> Array:
        recurrent, _, timestep = self._prepare(inputs, carry)
        return self.algorithm.actor.value(self.params, recurrent, timestep)

    def log_prob(self, inputs: PolicyInput, carry: Any, action: PyTree) -> Array:
        """Returns the log-probability of an action that is given as the env takes it."""
        spec = self.algorithm.context.spec
        space = spec.action
        recurrent, _, timestep = self._prepare(inputs, carry)
        distribution = self.algorithm.actor.distribution(self.params, recurrent, timestep)
        actions = spaces.apply(lambda leaf, x: x.reshape(-1, *leaf.shape), space, action)
        exists = jax.vmap(functools.partial(_is_action, space))(actions)
        policy_action = spaces.from_env(space, actions)
        log_slope = jax.vmap(functools.partial(_log_slope, space))(policy_action)
        log_prob = distribution.log_prob(policy_action) - log_slope
        return jnp.where(exists, log_prob, -jnp.inf).reshape(spec.agent_shape)

    def probabilities(self, inputs: PolicyInput, carry: Any) -> Array:
        space = self.algorithm.context.spec.action
        assert isinstance(space, spaces.Discrete)
        actions = jnp.broadcast_to(
            space.to_env(jnp.arange(space.n)), (*self.algorithm.context.spec.agent_shape, space.n)
        )
        return jnp.exp(jax.vmap(self.log_prob, (None, None, -1), -1)(inputs, carry, actions))

    def _prepare(self, inputs: PolicyInput, carry: Any) -> tuple[PyTree, PyTree, TimeStep]:
        """Returns the network's state, the stacked frames, and the timestep that the actor sees."""
        preprocessor = self.algorithm.context.spec.preprocessor
        first = inputs.first | (not carry)
        new_stack = first
        if carry and carry.alive is not None:
            new_stack = first | ~carry.alive  # a player that has just entered has no earlier frames
        earlier = carry.frames if carry else None
        frames = preprocessor.stacked(preprocessor.frame(inputs.obs), earlier, new_stack)
        obs = frames if inputs.mask is None else with_mask(frames, inputs.mask)
        absent = None if inputs.alive is None else ~inputs.alive
        timestep = first_timestep(obs, jnp.zeros((), jnp.float32), absent=absent)
        timestep = timestep._replace(first=first, episode_first=first)
        recurrent = carry.recurrent if carry else self.algorithm.actor.initial_carry()
        return recurrent, frames, timestep


def _is_action(space: Space, action: PyTree) -> Array:
    return _of_used_parts(_exists, space, action, otherwise=True).all()


def _log_slope(space: Space, policy_action: PyTree) -> Array:
    """Returns the log-Jacobian of the map from the policy's action to the env's."""

    def of_part(leaf: Leaf, x: Array) -> Array:
        scale = leaf.scale if isinstance(leaf, Box) else None
        return scale.log_slope(x).sum() if scale else jnp.float32(0)

    return _of_used_parts(of_part, space, policy_action, otherwise=0.0).sum()


def _of_used_parts(
    function: Callable[[Leaf, Array], Array], space: Space, action: PyTree, otherwise: Any
) -> Array:
    """Stacks `function` of each part, with `otherwise` for a structured action's unused parts."""
    results = spaces.apply(function, space, action)
    if not isinstance(space, StructuredAction):
        return jnp.stack(jax.tree.leaves(results))
    used = jnp.asarray(space.table)[action[FUNCTION].astype(int)]
    return jnp.where(used, jnp.stack([results[name] for name in space.order]), otherwise)


def _exists(leaf: Leaf, action: Array) -> Array:
    if isinstance(leaf, Box):
        low, high = leaf.bounds(leaf.shape)
        return ((action >= low) & (action <= high)).all() | (not leaf.squashed)
    index = (action - leaf.lowest).ravel()
    return ((index >= 0) & (index < jnp.array(leaf.counts)) & (index % 1 == 0)).all()
