"""What SAC and its relatives share: two critics of squashed actions, and a delayed policy step."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl import spaces
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.core.types import Metrics, PyTree, Scalar
from jaxrl.errors import UsageError
from jaxrl.networks import Outputs
from jaxrl.networks.heads import output_sizes
from jaxrl.networks.inputs import flattened
from jaxrl.networks.network import Network
from jaxrl.ops import value_bins
from jaxrl.ops.batching import largest_of_all
from jaxrl.ops.distributions import Distribution
from jaxrl.replay.sampling import ReplayBatch
from jaxrl.spaces import Space

if TYPE_CHECKING:
    from jaxrl.algorithms import TD3, CrossQ

# Distributions start uniform, and a backup narrows them only by the discount. The mean of a wide
# one is too noisy for the policy's gradient, so targets are limited to this standard deviation.
_WIDEST = value_bins.LIMIT / 4


def require_tanh(algorithm_name: str, space: Space) -> None:
    """Refuses actions that are clipped to their bounds, since the critics value squashed ones."""
    if not all(box.squashed for box in spaces.boxes(space)):
        raise UsageError(f"{algorithm_name} needs action_bound = 'tanh'. Leave that setting out.")


def clip_to_batch(space: Space, action: PyTree, batch: ReplayBatch) -> tuple[PyTree, Scalar]:
    """Clips the entries that lack a bound to the range of the batch's actions.

    Beyond it the critics only extrapolate, and such an entry grows exponentially. A policy that
    followed them would overshoot by orders of magnitude.

    Returns:
        The actions for the critics to value, and a loss, `[B]`, that draws the policy back.
    """

    def clipped(box: spaces.Box, u: Array, tried: Array) -> Array:
        if box.unsquashed is None:
            return u
        inside = jnp.clip(u, tried.min(0, keepdims=True), tried.max(0, keepdims=True))
        return jnp.where(box.unsquashed[None], inside, u)

    if all(box.unsquashed is None for box in spaces.boxes(space)):
        return action, 0.0
    inside = spaces.apply(clipped, space, action, batch.action)
    excess = flattened(jax.tree.leaves(jax.tree.map(jnp.subtract, action, inside)))
    return inside, jnp.square(excess).sum(1)


class CriticErrors(NamedTuple):
    """How far both critics are from their targets.

    Attributes:
        errors: Their values minus the target, `[2, B]`.
        metrics: Scalar metrics.
        constants: Any new constants of the network.
        cross_entropy: With `value_bins`, their losses, `[2, B]`.
    """

    errors: Array
    metrics: Metrics
    constants: dict[str, PyTree] | None = None
    cross_entropy: Array | None = None

    def loss(self, batch: ReplayBatch) -> Array:
        """Returns the scalar loss of both critics, which importance weights correct."""
        if self.cross_entropy is None:
            return (batch.weight * (0.5 * jnp.square(self.errors).sum(0))).sum()
        return (batch.weight * self.cross_entropy.sum(0)).sum()


def compare(
    outputs: Outputs, following: Outputs, batch: ReplayBatch, bonus: Scalar = 0.0
) -> CriticErrors:
    """Compares both critics with the reward plus the lower critic's value of the next step.

    Args:
        outputs: The critics' outputs for the batch's observations and actions.
        following: The outputs for the next observations and actions, which get no gradient.
        batch: The transitions.
        bonus: What is added to the next values, such as the weighted entropy, `[B]`.
    """
    q = outputs.q
    target = stop_gradient(batch.reward + batch.discount * (following.value + bonus))
    result = CriticErrors(q - target[None], {"value": batch.mean(q.min(0))})
    if outputs.value_logits is None:
        return result
    first, second = following.value_logits
    lower = jnp.where((following.q[0] <= following.q[1])[:, None], first, second)
    reward = batch.reward + batch.discount * bonus
    returns = value_bins.backup(lower, reward, batch.discount, _WIDEST)
    losses = value_bins.cross_entropy(outputs.value_logits, returns[None])
    return result._replace(cross_entropy=losses)


def sample_with_entropy(policy: Distribution, key: Array) -> tuple[PyTree, Array]:
    """Returns actions, and minus their log-densities in [-1, 1], which estimate the entropy."""
    action = policy.sample(key)
    return action, -policy.log_prob(action)


def temperature_loss(
    log_temperature: Array,
    entropy: Array,
    target: float | None,
    space: Space,
    batch: ReplayBatch,
    per_action: float = -1.0,
) -> Array:
    """Returns a loss that lowers the temperature while the entropy is above its `target`.

    Without a target, it aims at `per_action` for each entry of an action.
    """
    target = per_action * sum(output_sizes(space)) if target is None else target
    return log_temperature * batch.mean(stop_gradient(entropy) - target)


class DelayedLearnerState(NamedTuple):
    """What is learnt beside the network.

    Attributes:
        target: The weights of any target network.
        optimizer: The state of the critics' optimiser.
        policy_optimizer: The state of the optimiser of the policy and the temperature.
        log_temperature: The log of the entropy's weight, or None if the policy's loss has none.
        waited: The critics' steps since the policy's last one.
    """

    target: PyTree
    optimizer: OptimizerState
    policy_optimizer: OptimizerState
    log_temperature: PyTree
    waited: Array


def init_delayed(
    algorithm: "TD3 | CrossQ", params: Params, log_temperature: Array | None
) -> DelayedLearnerState:
    """Returns the first state, with one optimiser for the critics and one for the policy."""
    policy, critics = _policy_and_critics(algorithm.net, params)
    return DelayedLearnerState(
        target=algorithm.target_weights(params),
        optimizer=algorithm.optimizer.init(critics, small_batches=True),
        policy_optimizer=algorithm.optimizer.init((policy, log_temperature), small_batches=True),
        log_temperature=log_temperature,
        waited=jnp.zeros((), jnp.int32),
    )


def delayed_step(
    algorithm: "TD3 | CrossQ",
    params: Params,
    learner: DelayedLearnerState,
    key: Array,
    batch: ReplayBatch,
) -> tuple[Params, DelayedLearnerState, Array, Metrics]:
    """Steps the critics, and on each `policy_delay`-th call also the policy and the target."""
    critic_key, policy_key = jax.random.split(key)

    def critic_loss(weights: PyTree) -> tuple[Array, CriticErrors]:
        current = params.with_weights(weights)
        result = algorithm.critic_errors(current, learner, batch, critic_key)
        loss = result.loss(batch)
        metrics = {"value_loss": loss} | result.metrics
        loss, metrics = algorithm.add_loss_terms(current, batch, loss, metrics)
        return loss, result._replace(metrics=metrics)

    policy, critics = _policy_and_critics(algorithm.net, params)
    grads, result = jax.grad(critic_loss, has_aux=True)(critics)
    critics, optimizer_state = algorithm.optimizer.step(critics, learner.optimizer, grads)
    stepped = params.with_weights(critics).with_constants(**result.constants or {})

    def policy_loss(trained: tuple[PyTree, PyTree]) -> Array:
        weights, log_temperature = trained
        current = stepped.with_weights(weights)
        loss = algorithm.policy_loss(current, log_temperature, batch, policy_key)
        return algorithm.add_loss_terms(current, batch, loss, {})[0]

    def step_policy(trained: PyTree, state: OptimizerState, target: PyTree) -> PyTree:
        trained, state = algorithm.optimizer.step(trained, state, jax.grad(policy_loss)(trained))
        weights = algorithm.target_weights(stepped.with_weights(trained[0]))
        return trained, state, algorithm.target(target, weights, None, algorithm.replay)[0]

    waited = (learner.waited + 1) % algorithm.policy_delay
    delayed = (policy, learner.log_temperature), learner.policy_optimizer, learner.target
    (policy, log_temperature), policy_state, target = jax.lax.cond(
        largest_of_all(waited == 0), step_policy, lambda *unchanged: unchanged, *delayed
    )
    learner = DelayedLearnerState(target, optimizer_state, policy_state, log_temperature, waited)
    return stepped.with_weights(policy), learner, jnp.abs(result.errors).mean(0), result.metrics


def _policy_and_critics(net: Network, params: Params) -> tuple[PyTree, PyTree]:
    """Returns the weights that only the policy has, and all others that are trained."""
    trained = net.trained(params.weights)
    policy = net.actor_weights(trained)
    return policy, {name: x for name, x in trained.items() if name not in policy}
