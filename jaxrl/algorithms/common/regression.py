"""The base class of on-policy algorithms whose loss has no probability ratio."""

import dataclasses
from typing import Self

from jax import Array

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.advantages import LambdaReturns
from jaxrl.algorithms.common.batches import Loss, Minibatches, RolloutDataset
from jaxrl.algorithms.common.epochs import Epochs
from jaxrl.algorithms.common.on_policy import OnPolicyAlgorithm
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.core.types import Metrics, PyTree


class OnPolicyRegression(OnPolicyAlgorithm):
    """Fits targets on each rollout for several epochs. It has no advantages and no `target_kl`."""

    advantages: LambdaReturns
    sizes: Minibatches
    epochs: int = declarations.epochs()

    def optimize(
        self,
        loss: Loss,
        dataset: RolloutDataset,
        weights: PyTree,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[PyTree, OptimizerState, Metrics]:
        epochs = Epochs(sizes=self.sizes, epochs=self.epochs)
        return epochs.run_sgd_epochs(loss, dataset, weights, self.optimizer, optimizer_state, key)

    def validate(self) -> Self:
        algorithm = super().validate()
        shape = (self.context.num_envs, self.rollout_length)
        sizes = self.sizes.validate(*shape, algorithm.net.is_recurrent)
        return dataclasses.replace(algorithm, sizes=sizes)
