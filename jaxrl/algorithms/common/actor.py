"""Acting with a network, which every algorithm does alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.params import Params
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.networks.blueprint import Kind
from jaxrl.networks.features import Features
from jaxrl.networks.models import Outputs
from jaxrl.networks.network import Network
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops.distributions import Distribution
from jaxrl.ops.minibatches import flatten_agents


class Extras(NamedTuple):
    log_prob: Array
    value: Array | None  # in scaled rewards; None where `learn` works it out
    carry: PyTree  # after the action
    features: Features | None  # those of a frozen encoder
    logits: Array | None  # of all actions, for a critic that values them all, or to be distilled


@dataclass(frozen=True)
class Actor:
    """Draws actions from the network's policy, and takes values from its critic."""

    network: Network

    @classmethod
    def of(
        cls, settings: NetworkSettings, context: AlgorithmContext, kind: Kind = Kind.STATE_VALUE
    ) -> "Actor":
        return cls(Network(settings, context.spec, context.platform, kind, side=context.side))

    def init(self, key: Array, normalizer: Normalizer, normalize_value: bool = False) -> Params:
        statistics = normalizer.init(self.network.spec, self.network.takes_raw, normalize_value)
        return Params.of(self.network.init(key), statistics)

    def pretrained(self, params: Params) -> Params:
        return Params.of(self.network.with_pretrained(params.variables), params.statistics)

    def initial_carry(self) -> PyTree:
        return self.network.initial_carry()

    def act(
        self, params: Params, key: Array, carry: PyTree, step: TimeStep, *, greedy: bool = False
    ) -> tuple[PyTree, PyTree, Extras]:
        network = self.network
        carry, features, (policy, value, *_) = self._one(params, carry, step)
        action = policy.mode() if greedy else policy.sample(key)
        extras = Extras(
            policy.log_prob(action),
            None if network.values_later else params.statistics.from_output(value),
            None,
            features if network.stores_features else None,
            policy.logits if network.kind is Kind.ACTION_VALUES or network.side else None,
        )
        action, extras = self._of_one((action, extras))
        carry = jax.tree.map(lambda x: x[0], carry)
        return action, carry, extras._replace(carry=carry)

    def value(self, params: Params, carry: PyTree, step: TimeStep) -> Array:
        output = self._of_one(self._one(params, carry, step)[2].value)
        return params.statistics.unscaled(params.statistics.from_output(output))

    def distribution(self, params: Params, carry: PyTree, step: TimeStep) -> Distribution:
        return self._one(params, carry, step)[2].policy

    def step(self, params: Params, carry: PyTree, step: TimeStep) -> tuple[Any, Features, Outputs]:
        """The network on one row of each of a batch of envs. Its outputs are by env and player."""
        network = self.network
        obs, alive = flatten_agents((step.obs, step.alive), len(network.spec.agent_shape))
        features, first = params.encode(network, obs), step.first[:, None]
        carry, outputs = network.apply(params.variables, carry, features, first, alive=alive)
        return carry, features, outputs

    def _of_one(self, rows: PyTree) -> PyTree:
        return rows if self.network.spec.players else jax.tree.map(lambda x: x[0], rows)

    def _one(self, params: Params, carry: PyTree, step: TimeStep) -> tuple[Any, Features, Outputs]:
        return self.step(params, *jax.tree.map(lambda x: jnp.asarray(x)[None], (carry, step)))


def carries_before(rollout: Rollout) -> PyTree:
    """Those that acting had before each action, `[T, N]`."""
    return jax.tree.map(lambda a, b: jnp.r_[a[None], b[:-1]], rollout.carry, rollout.extras.carry)


def refuse_whole_network(settings: NetworkSettings, why: str) -> None:
    if settings.network:
        raise UsageError(
            f"network is one module for a policy and a state's value, but {why}. Give your module "
            "as encoder, or use ppo or a2c."
        )
