"""What PPO, A2C and TRPO share: from a rollout to advantages and the critic's targets."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.actor import Actor, carries_before
from jaxrl.algorithms.common.batches import RolloutDataset
from jaxrl.algorithms.common.normalizer import Statistics
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.config import schedules
from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import Metrics, PyTree, Scalar
from jaxrl.networks.models import Outputs
from jaxrl.networks.network import Network
from jaxrl.ops import losses, moments, returns

_LOG_RATIO_LIMIT = 20.0  # a narrow Gaussian's ratio would overflow
_LEAST_VARIANCE = 1e-8  # of advantages, so that those of a rollout without rewards stay small


class State(NamedTuple):
    params: Params
    optimizer: OptimizerState
    running_return: Array  # [N] or [N, P], for the reward normaliser

    @classmethod
    def first(cls, context: AlgorithmContext, params: Params, optimizer: OptimizerState) -> "State":
        return cls(
            params, optimizer, jnp.zeros((context.num_envs, *context.spec.agent_shape), "float32")
        )


class Minibatch(NamedTuple):
    seen: PyTree  # observations, or a frozen encoder's features
    first: Array
    alive: Array | None  # which players are in the game
    action: PyTree
    log_prob: Array
    value: Array  # this and `target` are in the units of the critic's output
    target: Array
    advantage: Array

    def outputs(self, network: Network, params: Params, carry: PyTree) -> Outputs:
        """Those of sequences that start at `carry`."""
        features = self.seen if network.stores_features else params.encode(network, self.seen)
        first = self.first[:: math.prod(network.spec.agent_shape)]
        first = first.reshape(len(next(iter(jax.tree.leaves(carry)), first)), -1)
        return network.apply(params.variables, carry, features, first, self.action, self.alive)[1]

    def log_ratio(self, outputs: Outputs) -> Array:
        """Of each action's chance now to its chance when it was taken."""
        return jnp.minimum(outputs.policy.log_prob(self.action) - self.log_prob, _LOG_RATIO_LIMIT)


class AdvantageEstimate(NamedTuple):
    """What a rollout teaches."""

    rows: RolloutDataset  # of `Minibatch`; with a memory, each env's are one sequence
    statistics: Statistics
    running_return: Array
    explained_variance: Array

    def state(self, params: Params, optimizer: OptimizerState) -> State:
        """Only now do the statistics change, so learning has seen observations as acting did."""
        return State(params._replace(statistics=self.statistics), optimizer, self.running_return)


@pytree
@dataclass(frozen=True)
class Advantages:
    """Generalised advantage estimation."""

    title = "Advantages"
    gae_lambda: float = setting(
        0.95, "GAE's lambda: 0 is one-step, and 1 the return to the rollout's end", ge=0, le=1
    )
    gae_lambda_schedule: str = schedules.of("gae_lambda")
    normalize_value: bool = setting(
        False, "have the critic predict standardised returns", shapes_policy=True
    )
    normalize_advantage: bool = setting(True, "standardise advantages over each rollout")

    def estimate(
        self, actor: Actor, state: State, rollout: Rollout, gamma: Scalar
    ) -> AdvantageEstimate:
        network, steps, old = actor.network, rollout.steps, state.params.statistics
        transitions, first = returns.transitions(steps.per_agent, gamma), steps.first
        if steps.players:
            first = jnp.broadcast_to(first[..., None], steps.players.reward.shape)
        statistics, running = old.update_reward_stats(steps, gamma, state.running_return)
        transitions = statistics.scaled(transitions)

        values, valid = _values(actor, state.params, rollout), transitions.valid
        advantage = returns.gae(transitions, values, self.gae_lambda)
        target = values[:-1] + advantage
        statistics = statistics.update_value_stats(target, valid)
        explained = losses.explained_variance(target, advantage, valid)
        if self.normalize_advantage:
            spread = moments.of(advantage, valid)
            advantage = spread._replace(var=spread.var + _LEAST_VARIANCE).standardize(advantage)

        taken = rollout.action, rollout.extras.log_prob
        judged = old.to_output(values[:-1]), statistics.to_output(target), advantage
        seen = rollout.extras.features or steps.obs
        blanked = returns.zero_reset_steps((*taken, *judged), valid)
        samples = Minibatch(seen, first, steps.alive, *blanked)
        span = len(valid) if network.is_recurrent else 1
        return AdvantageEstimate(
            RolloutDataset(carries_before(rollout), samples, valid, span, network.batch_limit),
            statistics.update_obs_stats(network.spec.observation, steps.obs, valid),
            running,
            explained,
        )


def total_loss(
    algorithm: Any, outputs: Outputs, policy_loss: Array, value_loss: Array
) -> tuple[Array, Metrics]:
    """Those two with the entropy bonus and the loss of any messages, and each of them by name."""
    terms = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": outputs.policy.entropy(),
    }
    loss = (
        policy_loss + algorithm.value_coef * value_loss - algorithm.entropy_coef * terms["entropy"]
    )
    if outputs.reconstruction is None:
        return loss, terms
    loss += algorithm.network.team.reconstruction_coef * outputs.reconstruction
    return loss, terms | {"reconstruction_loss": outputs.reconstruction}


def _values(actor: Actor, params: Params, rollout: Rollout) -> Array:
    """Those of all T + 1 rows, in scaled rewards."""

    def of(carry: PyTree, step: TimeStep) -> Array:
        output = actor.step(params, carry, step)[2].value
        return params.statistics.from_output(output).reshape(step.per_agent.reward.shape)

    if rollout.extras.value is None:
        return jax.vmap(of)((), rollout.steps)
    last = jax.tree.map(lambda x: x[-1], (rollout.extras.carry, rollout.steps))
    return jnp.concatenate([rollout.extras.value, of(*last)[None]])
