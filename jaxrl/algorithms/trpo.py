"""Trust region policy optimisation (Schulman et al. 2015, arXiv:1502.05477)."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import NetworkActor
from jaxrl.algorithms.common.advantages import Advantages, Minibatch, forward, on_policy_actor
from jaxrl.algorithms.common.batches import Minibatches, RolloutDataset
from jaxrl.algorithms.common.epochs import Epochs
from jaxrl.algorithms.common.network_algorithm import NetworkAlgorithm
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.on_policy import OnPolicyState
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.config.fields import setting
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import forward_mode
from jaxrl.ops import trust_regions

_LINE_SEARCH_SHRINK = 0.8
_LINE_SEARCH_TRIES = 10
_SEARCH_LOG_STD = 1.2


class TRPO(NetworkAlgorithm):
    """Takes a natural-gradient step of a set KL divergence on each rollout, and fits the critic.

    It does not extend `OnPolicyAlgorithm`, whose loss, optimiser and loss terms it has no use for.
    """

    preset = "trpo"

    normalizer: Normalizer
    advantages: Advantages
    sizes: Minibatches
    rollout_length: int = declarations.rollout_length(128)
    gamma: float = declarations.gamma()
    entropy_coef: float = declarations.entropy_coef(0.0)
    max_kl: float = setting(
        0.01, "the most that a step may move the policy, as a KL divergence", gt=0, schedule=True
    )
    cg_iters: int = setting(10, "iterations of conjugate gradient", ge=1, le=2**16)
    cg_damping: float = setting(
        0.1, "added to the diagonal of the Fisher matrix", ge=0, schedule=True
    )
    vf_iters: int = setting(5, "the critic's passes over each rollout, in minibatches", ge=1)
    vf_lr: float = setting(1e-3, "the critic's learning rate, with Adam", gt=0, schedule=True)

    @property
    def actor(self) -> NetworkActor:
        return on_policy_actor(self.net)

    def default_shared_trunk(self) -> bool:
        return False

    def validate(self) -> Self:
        if self.network_settings.network:
            raise UsageError(
                "network is one module for a policy and a state's value, but trpo trains the two "
                "apart. Give your module as encoder, or use ppo or a2c."
            )
        algorithm = super().validate()
        shape = (self.context.num_envs, self.rollout_length)
        sizes = self.sizes.validate(*shape, algorithm.net.is_recurrent)
        return dataclasses.replace(algorithm, sizes=sizes)

    def init(self, key: Array) -> OnPolicyState:
        params = self.init_params(key, self.normalizer, self.advantages.normalize_value)
        params = _with_wider_search(params, self.context.spec.action)
        optimizer_state = self._critic_optimizer.init(self.net.critic_weights(params.weights))
        return OnPolicyState.first(self.context, params, optimizer_state)

    def update(
        self, state: OnPolicyState, key: Array, rollout: Rollout
    ) -> tuple[OnPolicyState, Metrics]:
        state = state._replace(params=self.with_exploration_phase(state.params))
        estimate = self.advantages.estimate(
            self.actor, state.params, state.running_return, rollout, self.gamma
        )
        dataset = estimate.dataset._replace(sequence_length=self.sizes.sequence_length or 1)
        params, metrics = self._step_policy(state.params, dataset)

        def value_loss(weights: PyTree, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            error = batch.value_loss(forward(self.net, params.with_weights(weights), carry, batch))
            return error, {"value_loss": error}

        epochs = Epochs(sizes=self.sizes, epochs=self.vf_iters)
        critic = self.net.critic_weights(params.weights)
        critic, optimizer_state, fit = epochs.run_sgd_epochs(
            value_loss, dataset, critic, self._critic_optimizer, state.optimizer, key
        )
        params = params.with_weights(critic)._replace(statistics=estimate.statistics)
        metrics["value_loss"] = fit["value_loss"]
        metrics["explained_variance"] = estimate.explained_variance
        return OnPolicyState(params, optimizer_state, estimate.running_return), metrics

    def _step_policy(self, old: Params, dataset: RolloutDataset) -> tuple[Params, Metrics]:
        """Follows appendix C of the paper, with the policy's weights as one vector."""
        net = self.net
        start, unravel = ravel_pytree(net.policy_weights(old.weights))

        def params_at(weights: Array) -> Params:
            return old.with_weights(unravel(weights))

        def surrogate(weights: Array, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            outputs = forward(net, params_at(weights), carry, batch)
            gain = jnp.exp(batch.log_ratio(outputs)) * batch.advantage
            entropy = outputs.policy.entropy()
            objective = gain + self.entropy_coef * entropy
            return objective, {"objective": objective, "entropy": entropy}

        def with_kl(weights: Array, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            before = forward(net, old, carry, batch).policy
            after = forward(net, params_at(weights), carry, batch).policy
            objective, _ = surrogate(weights, carry, batch)
            return objective, {"kl": before.kl(after)}

        def fisher_product(vector: Array) -> Array:
            # Where a = b, the Fisher matrix is minus the derivative of KL(a, b) by a and by b. That
            # takes one pass forwards and one backwards, and no second derivative of the network.
            def slope(b: Array, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
                other = forward(net, params_at(b), carry, batch).policy

                def kl(a: Array) -> Array:
                    with forward_mode():
                        return forward(net, params_at(a), carry, batch).policy.kl(other)

                _, tangent = jax.jvp(kl, (start,), (vector,))
                return -tangent, {}

            product, _ = dataset.gradient(slope, start)
            return product + self.cg_damping * vector

        gradient, metrics = dataset.gradient(surrogate, start)
        direction, curvature = trust_regions.conjugate_gradient(
            fisher_product, gradient, self.cg_iters
        )
        step = direction * jnp.sqrt(2 * self.max_kl / curvature)

        def accept_step(share: Array) -> tuple[Array, Array]:
            objective, moved = dataset.mean(with_kl, start + share * step)
            return (objective > metrics["objective"]) & (moved["kl"] <= self.max_kl), moved["kl"]

        share, kl = trust_regions.backtrack(accept_step, _LINE_SEARCH_SHRINK, _LINE_SEARCH_TRIES)
        weights = jnp.where(share > 0, start + share * step, start)  # A refused step may be NaN.
        return params_at(weights), {**metrics, "kl": kl, "step_share": share}

    @property
    def _critic_optimizer(self) -> Optimizer:
        return Optimizer(lr=self.vf_lr, max_grad_norm=None)


def _with_wider_search(params: Params, space: spaces.Space) -> Params:
    """Widens the first policy where an entry lacks a bound, since its scale has yet to be found.

    A trust region moves the mean by a share of the deviation, and can soon narrow that again.
    """
    head = dict(params.weights.get("policy", {}))
    for index, leaf in enumerate(spaces.leaves(space).values()):
        name = "log_std" if leaf is space else f"log_std{index}"
        if name in head and isinstance(leaf, spaces.Box) and leaf.scale and not leaf.version_1:
            head[name] += jnp.where(leaf.scale.bounded, 0.0, _SEARCH_LOG_STD)
    return params.with_weights({"policy": head}) if head else params
