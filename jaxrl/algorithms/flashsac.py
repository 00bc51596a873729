"""FlashSAC (Kim et al. 2026, arXiv:2604.04539): SAC with residual networks of bounded norms.

It takes CrossQ's losses, and the layers of `FlashActorCritic`. Its presets turn on the categorical
critics, `value_bins`. Those for robots and for classic control also hold the noise, `noise_hold`.
"""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import SoftTarget
from jaxrl.algorithms.common.twin_critics import DelayedLearnerState
from jaxrl.algorithms.crossq import CrossQ
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import FlashActorCritic, Outputs
from jaxrl.networks.features import Features

_TARGET_DEVIATION = 0.15  # The policy's entropy is steered to that of a Gaussian as wide as this.
_NORMALIZED = ("actor_trunk", "critics")  # Any encoder and the policy's last layer stay free.


def with_unit_norms(weights: dict[str, PyTree]) -> dict[str, PyTree]:
    """Gives each unit's incoming weights a norm of 1, and each normalisation a mean gain of 1."""

    def project(layer: dict[str, PyTree]) -> dict[str, PyTree]:
        if "kernel" in layer:
            norms = jnp.sqrt(jnp.square(layer["kernel"]).sum(0, keepdims=True))
            return layer | {"kernel": layer["kernel"] * (1 / jnp.maximum(norms, 1e-8))}
        if "scale" in layer:
            size = jnp.sqrt(sum(jnp.square(x).mean() for x in layer.values()))
            return {name: x / size for name, x in layer.items()}
        return {name: project(x) for name, x in layer.items()}

    return {name: project(x) if name in _NORMALIZED else x for name, x in weights.items()}


class UnitNormOptimizer(Optimizer):
    """An optimiser that restores the norms after each step, so that its steps never fade."""

    title = "Optimiser"

    def step(
        self, weights: PyTree, state: OptimizerState, grads: PyTree
    ) -> tuple[PyTree, OptimizerState]:
        weights, state = super().step(weights, state, grads)
        if isinstance(weights, tuple):  # The policy's weights come with the temperature.
            return (with_unit_norms(weights[0]), *weights[1:]), state
        return with_unit_norms(weights), state


class FlashSAC(CrossQ):
    """Trains as CrossQ does, but with target critics, and with weights of unit norm."""

    preset = "flashsac"
    model = FlashActorCritic
    entropy_per_action = math.log(_TARGET_DEVIATION * math.sqrt(2 * math.pi * math.e))

    optimizer: UnitNormOptimizer  # type: ignore[assignment]
    target: SoftTarget
    policy_delay: int = declarations.policy_delay(2)

    def target_outputs(
        self,
        params: Params,
        learner: DelayedLearnerState,
        features: Features,
        action: PyTree,
        outputs: Outputs,
    ) -> Outputs:
        """Runs the target critics on the same batch, so that they normalise it in the same way."""
        variables = params.with_weights(learner.target).variables
        return self.net.apply_to_batch(variables, features, action)[0]

    def target_weights(self, params: Params) -> PyTree:
        return {"critics": params.weights["critics"]}

    def init_params(
        self, key: Array, normalizer: Normalizer, normalize_value: bool = False
    ) -> Params:
        params = super().init_params(key, normalizer, normalize_value)
        return params.with_weights(with_unit_norms(params.weights))

    def validate(self) -> Self:
        for name in ("layer_norm", "residual", "noisy"):
            if getattr(self.network_settings, name):
                raise UsageError(f"{name} would have no effect: flashsac has blocks of its own.")
        return super().validate()
