"""The base class of on-policy algorithms, which learn from each rollout once and then drop it."""

import abc
from dataclasses import field
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common import declarations, loss_terms
from jaxrl.algorithms.common.actor import NetworkActor
from jaxrl.algorithms.common.advantages import (
    Advantages,
    LambdaReturns,
    Minibatch,
    forward,
    on_policy_actor,
)
from jaxrl.algorithms.common.batches import Loss, RolloutDataset
from jaxrl.algorithms.common.loss_terms import Reconstruction
from jaxrl.algorithms.common.network_algorithm import NetworkAlgorithm
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.core import contract
from jaxrl.core.algorithm import ANY_ACTIONS
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.extensions import LossTerm
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import Outputs


class OnPolicyState(NamedTuple):
    """The state of an `OnPolicyAlgorithm`, which its `update` takes and returns.

    Attributes:
        params: The network's parameters.
        optimizer: What `Optimizer.init` and `Optimizer.step` return.
        running_return: Each env's discounted return so far, `[N]` or `[N, P]`, for the reward
            normaliser.
    """

    params: Params
    optimizer: OptimizerState
    running_return: Array

    @classmethod
    def first(
        cls, context: AlgorithmContext, params: Params, optimizer: OptimizerState
    ) -> "OnPolicyState":
        shape = (context.num_envs, *context.spec.agent_shape)
        return cls(params, optimizer, jnp.zeros(shape, jnp.float32))


class OnPolicyAlgorithm(NetworkAlgorithm):
    """An algorithm that estimates advantages from each rollout, and then lowers a loss on it.

    A subclass implements `loss`. It takes one gradient step on each rollout, unless it overrides
    `optimize` as PPO does. It has the settings of the network, `rollout_length`, `gamma`, and the
    groups below. Its state is an `OnPolicyState`.

    Attributes:
        optimizer: The `Optimizer`, with `lr` and the other settings of a gradient step.
        normalizer: The `Normalizer`, which `init_params` takes. Its statistics are in the `Params`.
        advantages: The settings of the advantages, such as `advantages.gae_lambda`.
    """

    supported_actions = ANY_ACTIONS
    uses_loss_terms = True

    optimizer: Optimizer
    normalizer: Normalizer
    advantages: LambdaReturns = field(default_factory=Advantages)
    reconstruction: Reconstruction
    rollout_length: int = declarations.rollout_length(32)
    gamma: float = declarations.gamma()

    @abc.abstractmethod
    def loss(self, outputs: Outputs, batch: Minibatch) -> tuple[Array, Metrics]:
        """Computes the loss of each of the B samples of a minibatch.

        Args:
            outputs: The network's `policy` and `value` for the samples, under the current weights.
            batch: The samples, with their `action`, `advantage` and `target`.

        Returns:
            The loss, `[B]`, and a dict of metrics, each `[B]`. jaxrl masks out the steps that an
            env spent on resetting, and averages the rest.
        """

    def optimize(
        self,
        loss: Loss,
        dataset: RolloutDataset,
        weights: PyTree,
        optimizer_state: OptimizerState,
        key: Array,
    ) -> tuple[PyTree, OptimizerState, Metrics]:
        """Takes the gradient steps on one rollout. By default that is one step on all of it.

        Returns:
            The new weights, the optimiser's new state, and the means of the loss's metrics.
        """
        grads, metrics = dataset.gradient(loss, weights)
        weights, optimizer_state = self.optimizer.step(weights, optimizer_state, grads)
        return weights, optimizer_state, metrics

    @property
    def actor(self) -> NetworkActor:
        return on_policy_actor(self.net)

    @property
    def loss_terms(self) -> tuple[LossTerm, ...]:
        team = self.network_settings.team
        built_in = (self.reconstruction,) if team.communication and team.reconstruction else ()
        return built_in + super().loss_terms

    def init(self, key: Array) -> OnPolicyState:
        params = self.init_params(key, self.normalizer, self.advantages.normalize_value)
        optimizer_state = self.optimizer.init(self.net.trained(params.weights))
        return OnPolicyState.first(self.context, params, optimizer_state)

    def update(
        self, state: OnPolicyState, key: Array, rollout: Rollout, labels: PyTree = None
    ) -> tuple[OnPolicyState, Metrics]:
        """Learns from one rollout. Any `labels`, `[T, N, ...]`, reach the loss as `batch.label`."""
        params = loss_terms.update_states(self.loss_terms, state.params, rollout)
        params = self.with_exploration_phase(params)
        estimate = self.advantages.estimate(
            self.actor, params, state.running_return, rollout, self.gamma
        )

        def total_loss(weights: PyTree, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            current = params.with_weights(weights)

            def apply(obs: PyTree, action: PyTree = batch.action) -> Outputs:
                changed = batch._replace(obs=obs, action=action, features=None)
                return forward(self.net, current, carry, changed)

            outputs = forward(self.net, current, carry, batch)
            result = self.loss(outputs, batch)
            loss, metrics = contract.per_sample(self, "loss", result, len(batch.target))
            return loss_terms.added(self.loss_terms, current, outputs, batch, apply, loss, metrics)

        dataset = estimate.dataset
        samples = loss_terms.with_keys(self.loss_terms, key, dataset.samples, dataset.valid.shape)
        # A user's loss may take statistics of its minibatch.
        is_built_in = self.loss.__module__.startswith("jaxrl.") and not self.loss_terms
        dataset = dataset._replace(samples=samples._replace(label=labels), is_separable=is_built_in)
        weights, optimizer_state, metrics = self.optimize(
            total_loss, dataset, self.net.trained(params.weights), state.optimizer, key
        )
        params = params.with_weights(weights)._replace(statistics=estimate.statistics)
        metrics |= self.optimizer.metrics(optimizer_state)
        metrics["explained_variance"] = estimate.explained_variance
        return OnPolicyState(params, optimizer_state, estimate.running_return), metrics
