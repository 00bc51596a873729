"""The base class of algorithms whose policy is a `Model` that the user's settings shape."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import loss_terms
from jaxrl.algorithms.common.actor import NetworkActor
from jaxrl.algorithms.common.largest_return import LargestReturn
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.reward_offset import RewardOffset
from jaxrl.core import combinations
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.extensions import LossTerm
from jaxrl.core.types import PyTree, Scalar
from jaxrl.errors import UsageError
from jaxrl.networks import ActorCritic, Model, NetworkConfig, hidden_matrices
from jaxrl.networks.network import Network
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.storage import files

_LOSS_TERMS = 2**31  # This number derives the loss terms' key from the network's.
_EXPLORING_SHARE = 1 / 3  # For this share of the budget, a learner may explore by a step cost.


class NetworkAlgorithm(Algorithm):
    """An algorithm that acts with a network, and so has the settings `encoder`, `hidden` and so on.

    It implements the acting half of `Algorithm`. A subclass implements `init` and `update`, and
    its state is a named tuple whose field `params` is what `init_params` returns.
    """

    model: ClassVar[Any] = ActorCritic
    combines_actions = True

    network_settings: NetworkSettings

    def make_model(self, config: NetworkConfig) -> Model:
        """Returns the model. Override it to pass settings on, as in `QNetwork(config, True)`.

        A float that is passed here is compiled in, so it must have no schedule, and each of its
        values in a sweep gets a program of its own.
        """
        return self.model(config)

    def exploration(self) -> dict[str, Scalar]:
        """Returns the numbers that the model reads with `Model.exploration`, such as "epsilon".

        They reach the actor with the parameters, so they may be swept and follow schedules.
        """
        return {}

    def default_shared_trunk(self) -> bool | None:
        """Returns the default of the setting `shared_trunk`, or None to choose by the encoder."""
        return None

    @property
    def net(self) -> Network:
        """The model with its encoders."""
        learner = combinations.as_learner(self)
        context = learner.context
        config = NetworkConfig(
            self.network_settings, context.spec, context.platform, context.extra_features
        )
        model = learner.make_model(config)
        if not isinstance(model, Model):
            raise UsageError(
                f"{type(self).__name__}.make_model must return a jaxrl.networks.Model, and not a "
                f"{type(model).__name__}."
            )
        return Network(model)

    @property
    def actor(self) -> NetworkActor:
        return NetworkActor(self.net)

    @property
    def loss_terms(self) -> tuple[LossTerm, ...]:
        """The terms that are added to the algorithm's own loss."""
        return self.context.loss_terms

    def validate(self) -> Self:
        for group in vars(self).values():
            if isinstance(group, Optimizer):
                group.validate()
        settings = self.network_settings.validate(self.context, self.default_shared_trunk())
        algorithm = dataclasses.replace(self, network_settings=settings)
        model = algorithm.net.model
        if settings.network and not model.takes_user_network:
            raise UsageError(
                "network is one module for a policy and a state's value, but this algorithm needs "
                f"a {type(model).__name__}. Give your module as encoder, or use ppo or a2c."
            )
        algorithm.net.check()
        for name, group in vars(self).items():
            is_muon = isinstance(group, Optimizer) and group.optimizer == "muon"
            if is_muon and group.muon_matrices is None:
                muon = dataclasses.replace(group, muon_matrices=hidden_matrices.find(algorithm.net))
                algorithm = dataclasses.replace(algorithm, **{name: muon})
        return algorithm

    def init_params(
        self, key: Array, normalizer: Normalizer, normalize_value: bool = False
    ) -> Params:
        """Returns the first parameters of the network and of the loss terms.

        Args:
            key: A PRNG key.
            normalizer: Says which of observations and rewards get running statistics.
            normalize_value: Whether the critic's targets get them too.
        """
        net = self.net
        statistics = normalizer.init(net.spec, net.takes_raw, normalize_value)
        if net.settings.value_bins:
            statistics = statistics._replace(returns=None, value=None, largest=LargestReturn.none())
        params = Params.of(net.init(key), statistics)
        return loss_terms.init(self.loss_terms, jax.random.fold_in(key, _LOSS_TERMS), net, params)

    def with_exploration_phase(self, params: Params) -> Params:
        """Tells `center_rewards` whether a learner of discrete actions still needs a step cost."""
        statistics, context = params.statistics, self.context
        if spaces.boxes(context.spec.action) or not isinstance(statistics.offset, RewardOffset):
            return params
        envs = context.num_envs * math.prod(context.spec.agent_shape)
        budget = context.iterations * envs * self.rollout_length
        offset = statistics.offset.exploring_for(_EXPLORING_SHARE * budget)
        return params._replace(statistics=statistics._replace(offset=offset))

    def policy_params(self, state: PyTree) -> Params:
        params = loss_terms.removed(state.params)
        read_by_model = params.constants.get("exploration", {})
        numbers = self.exploration()
        if numbers.keys() != read_by_model.keys():
            raise UsageError(
                f"{type(self).__name__}.exploration must return a dict with the keys "
                f"{sorted(read_by_model)}, which its model reads, but it has {sorted(numbers)}."
            )
        if not numbers:
            return params
        return params.with_constants(exploration={n: jnp.float32(x) for n, x in numbers.items()})

    def load_params(self, state: PyTree, params: Params) -> PyTree:
        constants = {name: x for name, x in params.constants.items() if name != "exploration"}
        merged = state.params.with_weights(params.weights).with_constants(**constants)
        return state._replace(params=merged._replace(statistics=params.statistics))

    def initial_params(self, has_start: bool) -> dict[str, np.ndarray]:
        if has_start or not self.network_settings.pretrained:
            return {}
        return files.named(Params.of(self.net.pretrained_variables(), None))  # type: ignore[arg-type]
