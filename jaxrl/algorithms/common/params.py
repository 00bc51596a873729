"""What an actor and critic need to act, and so what their saved policy holds."""

from typing import NamedTuple

from jaxrl.algorithms.common.normalizer import Statistics
from jaxrl.core.types import PyTree
from jaxrl.networks.features import Features
from jaxrl.networks.network import Network, Variables


class Params(NamedTuple):
    weights: PyTree
    statistics: Statistics
    constants: Variables  # Flax's other collections, such as batch_stats

    @classmethod
    def of(cls, variables: Variables, statistics: Statistics) -> "Params":
        constants = {name: x for name, x in variables.items() if name != "params"}
        return cls(variables.get("params", {}), statistics, constants)

    @property
    def variables(self) -> Variables:
        return {"params": self.weights, **self.constants}

    def with_weights(self, some: PyTree) -> "Params":
        return self._replace(weights={**self.weights, **some})

    def with_constants(self, **collections: PyTree) -> "Params":
        return self._replace(constants={**self.constants, **collections})

    def encode(self, network: Network, obs: PyTree) -> Features:
        """The features of a batch of raw observations."""
        return network.encode(self.variables, self.statistics.inputs(network.spec, obs))
