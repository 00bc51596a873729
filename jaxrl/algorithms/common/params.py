"""What a network needs in order to act, and so what a saved policy holds."""

from typing import NamedTuple

from jaxrl.algorithms.common.normalizer import Statistics
from jaxrl.core.types import PyTree
from jaxrl.networks.features import Features
from jaxrl.networks.network import Network, Variables


class Params(NamedTuple):
    """A network's variables, with the statistics that normalise its inputs and outputs.

    Attributes:
        weights: What the optimiser trains, as a dict by the name of each top-level layer.
        statistics: The running statistics of observations, rewards and values.
        constants: Flax's other collections, such as "batch_stats".
    """

    weights: PyTree
    statistics: Statistics
    constants: Variables

    @classmethod
    def of(cls, variables: Variables, statistics: Statistics) -> "Params":
        """Splits Flax's variables into weights and constants."""
        constants = {name: x for name, x in variables.items() if name != "params"}
        return cls(variables.get("params", {}), statistics, constants)

    @property
    def variables(self) -> Variables:
        """The weights and the constants, as Flax takes them."""
        return {"params": self.weights, **self.constants}

    def with_weights(self, weights: PyTree) -> "Params":
        """Returns these parameters with some or all of the top-level layers replaced."""
        return self._replace(weights={**self.weights, **weights})

    def with_constants(self, **collections: PyTree) -> "Params":
        """Returns these parameters with some collections of constants replaced."""
        return self._replace(constants={**self.constants, **collections})

    def encode(self, network: Network, obs: PyTree) -> Features:
        """Normalises a batch of raw observations, and returns the encoders' features."""
        return network.encode(self.variables, self.statistics.inputs(network.spec, obs))
