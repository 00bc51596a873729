"""Trust region policy optimisation (Schulman et al. 2015, arXiv:1502.05477)."""

import dataclasses
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor, refuse_whole_network
from jaxrl.algorithms.common.batches import Minibatches, RolloutDataset
from jaxrl.algorithms.common.epochs import Epochs
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.on_policy import Advantages, Minibatch, State
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.config import schedules
from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops import trust_regions

_SHRINK, _TRIES = 0.8, 10  # of the line search


@pytree
@dataclass(frozen=True)
class TRPO:
    """A natural-gradient step of a set KL divergence on each rollout, and then the critic's fit."""

    title = "TRPO"
    takes = declarations.PLAIN_ACTIONS
    context: AlgorithmContext
    network: NetworkSettings
    normalizer: Normalizer
    advantages: Advantages
    sizes: Minibatches
    rollout_length: int = declarations.rollout_length(128)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    entropy_coef: float = declarations.entropy_coef(0.0)
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    max_kl: float = setting(0.01, "the most that a step may move the policy, as a KL", gt=0)
    max_kl_schedule: str = schedules.of("max_kl")
    cg_iters: int = setting(10, "iterations of conjugate gradient", ge=1, le=2**16)
    cg_damping: float = setting(0.1, "added to the diagonal of the Fisher matrix", ge=0)
    cg_damping_schedule: str = schedules.of("cg_damping")
    vf_iters: int = setting(5, "the critic's passes over each rollout, in minibatches", ge=1)
    vf_lr: float = setting(1e-3, "the critic's learning rate, with Adam", gt=0)
    vf_lr_schedule: str = schedules.of("vf_lr")

    @property
    def actor(self) -> Actor:
        return Actor.of(self.network, self.context)

    def validate(self) -> "TRPO":
        refuse_whole_network(self.network, "trpo trains the two apart")
        algorithm = dataclasses.replace(
            self, network=self.network.validate(self.context, shared=False)
        )
        network = algorithm.actor.network
        network.check()
        sizes = self.sizes.validate(
            self.context.num_envs, self.rollout_length, network.is_recurrent
        )
        return dataclasses.replace(algorithm, sizes=sizes)

    def init(self, key: Array) -> State:
        params = self.actor.init(key, self.normalizer, self.advantages.normalize_value)
        optimizer = self._optimizer.init(self.actor.network.by_owner(params.weights)[1])
        return State.first(self.context, params, optimizer)

    def policy_params(self, state: State) -> Params:
        return state.params

    def load_params(self, state: State, params: Params) -> State:
        return state._replace(params=params)

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        estimate = self.advantages.estimate(self.actor, state, rollout, self.gamma)
        rows = estimate.rows._replace(span=self.sizes.sequence_length or 1)
        params, metrics = self._step_policy(state.params, rows)
        network = self.actor.network.for_loss()

        def value_loss(weights: PyTree, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            value = batch.outputs(network, params.with_weights(weights), carry).value
            error = jnp.square(value - batch.target)
            return error, {"value_loss": error}

        critic = network.by_owner(params.weights)[1]
        (critic, optimizer, _), fit = Epochs(self.sizes, epochs=self.vf_iters).run_sgd_epochs(
            value_loss, rows, critic, self._optimizer, state.optimizer, key
        )
        metrics["value_loss"] = fit["value_loss"]
        metrics["explained_variance"] = estimate.explained_variance
        return estimate.state(params.with_weights(critic), optimizer), metrics

    def _step_policy(self, old: Params, rows: RolloutDataset) -> tuple[Params, Metrics]:
        """Appendix C of the paper, on the policy's weights as one vector."""
        network = self.actor.network.for_loss()
        start, unravel = ravel_pytree(network.by_owner(old.weights)[0])

        def at(weights: Array) -> Params:
            return old.with_weights(unravel(weights))

        def surrogate(weights: Array, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            outputs = batch.outputs(network, at(weights), carry)
            gain = jnp.exp(batch.log_ratio(outputs)) * batch.advantage
            entropy = outputs.policy.entropy()
            objective = gain + self.entropy_coef * entropy
            return objective, {"objective": objective, "entropy": entropy}

        def with_kl(weights: Array, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
            before, after = (batch.outputs(network, p, carry).policy for p in (old, at(weights)))
            return surrogate(weights, carry, batch)[0], {"kl": before.kl(after)}

        def fisher_product(vector: Array) -> Array:
            # Where a = b, the Fisher matrix is minus the derivative of KL(a, b) by a and by b. That
            # takes one pass forwards and one backwards, and no second derivative of the network.
            def slope(b: Array, carry: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
                other = batch.outputs(network, at(b), carry).policy

                def kl(a: Array) -> Array:
                    return batch.outputs(network.for_tangents(), at(a), carry).policy.kl(other)

                return -jax.jvp(kl, (start,), (vector,))[1], {}

            return rows.gradient(slope, start)[0] + self.cg_damping * vector

        gradient, metrics = rows.gradient(surrogate, start)
        direction, curvature = trust_regions.conjugate_gradient(
            fisher_product, gradient, self.cg_iters
        )
        step = direction * jnp.sqrt(2 * self.max_kl / curvature)

        def judge(share: Array) -> tuple[Array, Array]:
            objective, moved = rows.mean(with_kl, start + share * step)
            return (objective > metrics["objective"]) & (moved["kl"] <= self.max_kl), moved["kl"]

        share, kl = trust_regions.backtrack(judge, _SHRINK, _TRIES)
        new = at(jnp.where(share > 0, start + share * step, start))  # a refused step may be NaN
        return new, {**metrics, "kl": kl, "step_share": share}

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(lr=self.vf_lr, max_grad_norm=None)
