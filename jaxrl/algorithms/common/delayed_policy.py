"""Several steps of the critics for each step of the policy, as in TD3 and CrossQ."""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.twin_critics import TwinCriticAlgorithm
from jaxrl.config.fields import setting
from jaxrl.core.types import Metrics, PyTree
from jaxrl.ops.batching import largest_of_all
from jaxrl.replay.sampling import ReplayBatch


class DelayedLearnerState(NamedTuple):
    """What is learnt beside the network.

    Attributes:
        target: The weights of any target network.
        optimizer: The state of the critics' optimiser.
        policy_optimizer: The state of the optimiser of the policy and of `own`.
        own: What else the policy's loss trains, such as a temperature.
        waited: The critics' steps since the policy's last one.
    """

    target: PyTree
    optimizer: OptimizerState
    policy_optimizer: OptimizerState
    own: PyTree
    waited: Array


class CriticErrors(NamedTuple):
    """Both critics' errors, `[2, B]`, with scalar metrics and any new constants of the network."""

    errors: Array
    metrics: Metrics
    constants: dict[str, PyTree] | None = None


class DelayedPolicyAlgorithm(TwinCriticAlgorithm):
    """Steps the critics on each batch, and the policy and target on each `policy_delay`-th."""

    policy_delay: int = setting(2, "steps of the critics for each step of the policy", ge=1)

    @abc.abstractmethod
    def critic_errors(
        self, params: Params, learner: DelayedLearnerState, batch: ReplayBatch, key: Array
    ) -> CriticErrors:
        """Compares the critics' values with their targets, through which no gradient may flow."""

    @abc.abstractmethod
    def policy_loss(self, params: Params, own: PyTree, batch: ReplayBatch, key: Array) -> Array:
        """Returns the scalar loss of the policy's weights and of `own`."""

    def init_own(self) -> PyTree:
        """Returns the first value of what the policy's loss trains beside the policy."""
        return ()

    def init_learner(self, params: Params) -> DelayedLearnerState:
        of_policy, others = self._split(params)
        own = self.init_own()
        return DelayedLearnerState(
            target=self.target_weights(params),
            optimizer=self.optimizer.init(others, small_batches=True),
            policy_optimizer=self.optimizer.init((of_policy, own), small_batches=True),
            own=own,
            waited=jnp.zeros((), jnp.int32),
        )

    def gradient_step(
        self, params: Params, learner: DelayedLearnerState, key: Array, batch: ReplayBatch
    ) -> tuple[Params, DelayedLearnerState, Array, Metrics]:
        critic_key, policy_key = jax.random.split(key)

        def critic_loss(weights: PyTree) -> tuple[Array, CriticErrors]:
            current = params.with_weights(weights)
            found = self.critic_errors(current, learner, batch, critic_key)
            loss = self.value_loss(found.errors, batch)
            metrics = {"value_loss": loss} | found.metrics
            loss, metrics = self.add_loss_terms(current, batch, loss, metrics)
            return loss, found._replace(metrics=metrics)

        _, weights = self._split(params)
        grads, found = jax.grad(critic_loss, has_aux=True)(weights)
        weights, optimizer_state = self.optimizer.step(weights, learner.optimizer, grads)
        stepped = params.with_weights(weights).with_constants(**found.constants or {})
        waited = (learner.waited + 1) % self.policy_delay
        after = learner._replace(optimizer=optimizer_state, waited=waited)
        delayed = (self._split(params)[0], after.own), after.policy_optimizer, after.target
        (weights, own), policy_optimizer, target = jax.lax.cond(
            largest_of_all(waited == 0),
            lambda *now: self._policy_step(stepped, batch, policy_key, *now),
            lambda *now: now,
            *delayed,
        )
        after = after._replace(target=target, policy_optimizer=policy_optimizer, own=own)
        return stepped.with_weights(weights), after, jnp.abs(found.errors).mean(0), found.metrics

    def _policy_step(
        self,
        params: Params,
        batch: ReplayBatch,
        key: Array,
        trained: tuple[PyTree, PyTree],
        optimizer_state: OptimizerState,
        target: PyTree,
    ) -> tuple[tuple[PyTree, PyTree], OptimizerState, PyTree]:
        def loss(trained: tuple[PyTree, PyTree]) -> Array:
            weights, own = trained
            current = params.with_weights(weights)
            own_loss = self.policy_loss(current, own, batch, key)
            return self.add_loss_terms(current, batch, own_loss, {})[0]

        trained, optimizer_state = self.optimizer.step(
            trained, optimizer_state, jax.grad(loss)(trained)
        )
        weights = self.target_weights(params.with_weights(trained[0]))
        return trained, optimizer_state, self.target(target, weights, None, self.replay)[0]  # type: ignore[arg-type]

    def _split(self, params: Params) -> tuple[PyTree, PyTree]:
        """Returns the policy's own weights, and all others that are trained."""
        trained = self.net.trained(params.weights)
        of_policy = self.net.actor_weights(trained)
        return of_policy, {name: x for name, x in trained.items() if name not in of_policy}
