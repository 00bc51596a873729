"""The mirror symmetry loss of Yu et al. 2018, arXiv:1801.08093."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config.fields import setting
from jaxrl.core.extensions import LossTerm
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import Outputs
from jaxrl.networks.inputs import flattened


class MirrorSymmetry(LossTerm):
    """Asks a policy of continuous actions to act in a mirrored state as its mirror image would.

        loss = coef * mean((π(mirror(s)) - mirror(π(s)))²),  over the entries of an action

    A subclass says how observations and actions are mirrored.
    """

    coef: float = setting(1.0, "weight of the mirror symmetry loss", ge=0, schedule=True)

    @abc.abstractmethod
    def mirror_observation(self, obs: PyTree) -> PyTree:
        """Returns the mirror images of a batch of raw observations, `[B, ...]`."""

    @abc.abstractmethod
    def mirror_action(self, action: PyTree) -> PyTree:
        """Returns the mirror images of a batch of actions, `[B, ...]`.

        The actions are the policy's, before any squashing and scaling. So this may swap entries
        and change their signs, and must do nothing else.
        """

    def __call__(  # type: ignore[override]
        self,
        params: PyTree,
        state: PyTree,
        outputs: Outputs,
        batch: Any,
        apply: Callable[..., Outputs],
    ) -> tuple[Array, Metrics]:
        if spaces.choices(self.context.spec.action):
            raise UsageError(f"{type(self).__name__} needs actions that are all continuous.")
        in_mirror = apply(self.mirror_observation(batch.obs)).policy.mode()
        gaps = jax.tree.map(jnp.subtract, in_mirror, self.mirror_action(outputs.policy.mode()))
        asymmetry = jnp.square(flattened(jax.tree.leaves(gaps))).mean(1)
        return self.coef * asymmetry, {"asymmetry": asymmetry}
