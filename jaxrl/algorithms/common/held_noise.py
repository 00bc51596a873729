"""Exploration whose random numbers stay the same for several steps in a row.

Independent noise averages out, and so seldom leads far. The durations here have the heavy tail of
εz-greedy (Dabney et al. 2021, arXiv:2006.01782): k steps have a probability proportional to 1 / k².
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config.fields import Condition, setting
from jaxrl.config.settings import Settings
from jaxrl.core.algorithm import Actor, Explorer, has_memory
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.networks import training_mode


class HeldKey(NamedTuple):
    """One env's raw key, and the number of further steps for which it is used."""

    key: Array
    steps_left: Array


@dataclass(frozen=True)
class HeldNoiseExplorer:
    """Gives an actor without memory the same key for up to `longest` steps of an episode.

    So a Gaussian policy keeps its offset from the mean, and an ε-greedy one its random action. Each
    action on its own is distributed as it was.
    """

    actor: Actor
    longest: int

    def initial_carry(self) -> HeldKey:
        return HeldKey(jnp.zeros(2, jnp.uint32), jnp.zeros((), jnp.int32))

    def act(
        self, params: PyTree, key: Array, carry: HeldKey, step: TimeStep
    ) -> tuple[PyTree, HeldKey, PyTree]:
        bits = jax.random.bits(key, (3,), jnp.uint32)
        weights = np.cumsum(np.arange(1, self.longest + 1) ** -2.0)
        thresholds = (2**32 * weights[:-1] / weights[-1]).astype(np.uint32)
        new = HeldKey(bits[:2], (bits[2] >= thresholds).sum(dtype=jnp.int32))
        kept = carry._replace(steps_left=carry.steps_left - 1)
        is_over = step.first | (carry.steps_left == 0)
        held = jax.tree.map(lambda x, y: jnp.where(is_over, x, y), new, kept)
        action, _, extras = self.actor.act(params, training_mode.as_key(held.key), (), step)
        return action, held, extras


class HeldNoise(Settings):
    """For how long exploration keeps its random numbers."""

    title = "Held noise"
    noise_hold: int = setting(
        1,
        "the most steps for which exploration keeps its random numbers. k steps have a "
        "probability proportional to 1/k²",
        ge=1,
        le=1000,
        condition=Condition(
            "a network that is not recurrent",
            lambda s: s["noise_hold"] == 1 or not s["is_recurrent"],
        ),
    )

    def explorer(self, actor: Actor) -> Explorer:
        """Returns what acts in training."""
        if self.noise_hold == 1 or has_memory(actor):
            return actor
        return HeldNoiseExplorer(actor, self.noise_hold)
