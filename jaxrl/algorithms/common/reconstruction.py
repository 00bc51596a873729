"""The loss that trains a team's messages to give back their senders' observations."""

from typing import Any

from jax import Array

from jaxrl.config.fields import setting
from jaxrl.core.extensions import LossTerm
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import Outputs
from jaxrl.networks.team_settings import RECONSTRUCTS


class Reconstruction(LossTerm):
    """Weighs the error of the decoder that the setting `reconstruction` adds to `ActorCritic`."""

    title = "Reconstruction of a team's messages"
    reconstruction_coef: float = setting(
        1.0,
        "weight of the mean squared error of reconstruction",
        ge=0,
        schedule=True,
        condition=RECONSTRUCTS,
    )

    def __call__(
        self, params: PyTree, state: PyTree, outputs: Outputs, batch: Any
    ) -> tuple[Array, Metrics]:
        error = outputs.extras["reconstruction"]
        return self.reconstruction_coef * error, {"reconstruction_loss": error}
