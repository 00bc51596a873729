"""What a saved policy does with one raw observation, as pure functions."""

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


class Seen(NamedTuple):
    obs: PyTree
    mask: Array | None  # if it comes beside the observation
    first: Any
    alive: Array | None  # which of several players are in the game


class Carry(NamedTuple):
    """What a policy keeps between the steps of an episode. Parts that it needs not are None."""

    memory: PyTree
    frames: PyTree
    action: PyTree  # the one that it is repeating
    repeats: Array | None  # how many more times
    alive: Array | None = None  # which players have given the latest of the `frames`


@dataclass(frozen=True)
class PolicyStep:
    """A carry of None starts an episode. A policy that keeps nothing has the carry `()`."""

    algorithm: Algorithm
    params: PyTree

    def step(self, seen: Seen, carry: Any, key: Array, greedy: bool) -> tuple[PyTree, Any]:
        spec = self.algorithm.context.spec
        memory, frames, row = self._row(seen, carry)
        action, memory, _ = self.algorithm.actor.act(self.params, key, memory, row, greedy=greedy)
        action = spaces.to_env(spec.action, action)
        after = Carry(memory, frames if spec.preprocessor.frame_stack > 1 else None, None, None)
        if spec.preprocessor.frame_stack > 1:
            after = after._replace(alive=seen.alive)
        if spec.preprocessor.action_repeat > 1:
            after = after._replace(
                action=action, repeats=jnp.int32(spec.preprocessor.action_repeat - 1)
            )
            if carry:
                held, goes_on = carry._replace(repeats=carry.repeats - 1), ~row.first
                goes_on &= carry.repeats > 0
                after = jax.tree.map(lambda a, b: jnp.where(goes_on, a, b), held, after)
            action = after.action
        return action, after if jax.tree.leaves(after) else ()

    def value(self, seen: Seen, carry: Any) -> Array:
        memory, _, row = self._row(seen, carry)
        return self.algorithm.actor.value(self.params, memory, row)

    def log_prob(self, seen: Seen, carry: Any, action: PyTree) -> Array:
        """Of an action as the env takes it."""
        space, (memory, _, row) = self.algorithm.context.spec.action, self._row(seen, carry)
        distribution = self.algorithm.actor.distribution(self.params, memory, row)
        rows = spaces.apply(lambda leaf, x: x.reshape(-1, *leaf.shape), space, action)
        exists = jax.vmap(functools.partial(_is_action, space))(rows)
        drawn = spaces.from_env(space, rows)
        log_prob = distribution.log_prob(drawn) - jax.vmap(functools.partial(_log_slope, space))(
            drawn
        )
        return jnp.where(exists, log_prob, -jnp.inf).reshape(
            self.algorithm.context.spec.agent_shape
        )

    def probabilities(self, seen: Seen, carry: Any) -> Array:
        space = self.algorithm.context.spec.action
        assert isinstance(space, spaces.Discrete)
        actions = jnp.broadcast_to(
            space.to_env(jnp.arange(space.n)), (*self.algorithm.context.spec.agent_shape, space.n)
        )
        return jnp.exp(jax.vmap(self.log_prob, (None, None, -1), -1)(seen, carry, actions))

    def _row(self, seen: Seen, carry: Any) -> tuple[PyTree, PyTree, TimeStep]:
        steps, first = self.algorithm.context.spec.preprocessor, seen.first | (not carry)
        enters = first if not carry or carry.alive is None else first | ~carry.alive
        frames = steps.stacked(steps.frame(seen.obs), carry.frames if carry else None, enters)
        obs = frames if seen.mask is None else with_mask(frames, seen.mask)
        absent = None if seen.alive is None else ~seen.alive
        row = first_timestep(obs, jnp.zeros((), jnp.float32), absent=absent)
        row = row._replace(first=first, episode_first=first)
        return carry.memory if carry else self.algorithm.actor.initial_carry(), frames, row


def _is_action(space: Space, action: PyTree) -> Array:
    return _of_used_parts(_exists, space, action, otherwise=True).all()


def _log_slope(space: Space, drawn: PyTree) -> Array:
    """What turns the density of the policy's action into that of the env's."""

    def of_part(leaf: Leaf, x: Array) -> Array:
        scale = leaf.scale if isinstance(leaf, Box) else None
        return scale.log_slope(x).sum() if scale else jnp.float32(0)

    return _of_used_parts(of_part, space, drawn, otherwise=0.0).sum()


def _of_used_parts(
    function: Callable[[Leaf, Array], Array], space: Space, action: PyTree, otherwise: Any
) -> Array:
    """A number for each part. Arguments that an action's function does not use hold anything."""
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
