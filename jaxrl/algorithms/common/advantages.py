"""From a rollout to the samples of an on-policy loss: advantages and the critic's targets."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.actor import NetworkActor, carries_before
from jaxrl.algorithms.common.batches import RolloutDataset
from jaxrl.algorithms.common.normalizer import Statistics
from jaxrl.algorithms.common.params import Params
from jaxrl.config.fields import setting
from jaxrl.config.settings import Settings
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree, Scalar
from jaxrl.networks import Outputs, kernels, training_mode
from jaxrl.networks.features import Features
from jaxrl.networks.network import Network
from jaxrl.networks.network_settings import SCALAR_VALUES
from jaxrl.ops import losses, moments, returns, value_bins

_MAX_LOG_RATIO = 20.0  # A narrow Gaussian's ratio would overflow.
_MIN_VARIANCE = 1e-8  # With this, the advantages of a rollout without rewards stay small.


class Minibatch(NamedTuple):
    """The B samples that an on-policy loss is given. Every array is `[B, ...]`.

    Attributes:
        obs: The raw observations.
        action: The actions, as the policy drew them.
        reward: Their rewards, after any reward transforms and normalisation.
        next_obs: The observations that followed.
        log_prob: The log-probability of each action when it was taken.
        value: The critic's output when it was taken.
        target: The λ-return, in the units of the critic's output.
        advantage: The generalised advantage estimate, standardised unless that is turned off.
        first: Whether the observation starts an episode.
        alive: Which players are in the game, if there are several.
        features: The result of a frozen encoder, if the rollout has kept it.
        noise_key: The key of the noise that the network drew when it acted, if it draws any.
        term_key: Random bits from which a `LossTerm` gets its `key`, if one asks for it.
        label: The entries of any `labels` that a subclass has passed to `update`.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    next_obs: PyTree
    log_prob: Array
    value: Array
    target: Array
    advantage: Array
    first: Array
    alive: Array | None
    features: Features | None
    noise_key: Array | None = None
    term_key: Array | None = None
    label: PyTree = None

    def log_ratio(self, outputs: Outputs) -> Array:
        """Returns the log of each action's probability now over its probability when taken."""
        return jnp.minimum(outputs.policy.log_prob(self.action) - self.log_prob, _MAX_LOG_RATIO)

    def value_loss(self, outputs: Outputs, clip: Scalar | None = None) -> Array:
        """Returns the critic's squared error, with any clipping, or else its cross-entropy."""
        if outputs.value_logits is None:
            return losses.value_loss(outputs.value, self.value, self.target, clip)
        return value_bins.regression_loss(outputs.value_logits, self.target)


def forward(network: Network, params: Params, carry: PyTree, batch: Minibatch) -> Outputs:
    """Runs the network on a minibatch, whose sequences start at `carry`.

    Each sample gets the noise that it had in acting, so that probability ratios start at 1.
    """
    players = math.prod(network.spec.agent_shape)
    if batch.noise_key is not None:
        params = params.with_constants(**{training_mode.KEY: batch.noise_key[::players]})
    features = batch.features or params.encode(network, batch.obs)
    first = batch.first[::players]
    sequences = len(next(iter(jax.tree.leaves(carry)), first))
    first = first.reshape(sequences, -1)
    return network.apply(params.variables, carry, features, first, batch.action, batch.alive)[1]


class AdvantageEstimate(NamedTuple):
    """What `Advantages.estimate` makes of a rollout.

    Attributes:
        dataset: The samples, as a `Minibatch` of `[T, N]` arrays.
        statistics: The normaliser's statistics with this rollout counted. Use them only after the
            gradient steps. The loss must normalise observations with the statistics that were used
            to collect them, or PPO's probability ratio would differ from 1 before any weight moved.
        running_return: Each env's discounted return so far, for the reward normaliser.
        explained_variance: The share of the targets' variance that the critic has predicted.
    """

    dataset: RolloutDataset
    statistics: Statistics
    running_return: Array
    explained_variance: Array


class LambdaReturns(Settings):
    """The λ-returns that a critic learns, by generalised advantage estimation.

    See Schulman et al. 2016, arXiv:1506.02438.
    """

    title = "Returns"
    gae_lambda: float = setting(
        0.95,
        "GAE's lambda: 0 is one-step, and 1 the return to the rollout's end",
        ge=0,
        le=1,
        schedule=True,
    )
    normalize_value: bool = setting(
        False,
        "have the critic predict standardised returns",
        shapes_policy=True,
        condition=SCALAR_VALUES,
    )

    def estimate(
        self,
        actor: NetworkActor,
        params: Params,
        running_return: Array,
        rollout: Rollout,
        gamma: Scalar,
    ) -> AdvantageEstimate:
        """Computes the advantages and the targets of a rollout that `params` has collected."""
        network = actor.network
        steps = rollout.steps
        old = params.statistics
        statistics, running_return = old.update_reward_stats(
            network.spec, steps, gamma, running_return
        )
        transitions = statistics.scaled(returns.transitions(steps.per_agent, gamma))
        valid = transitions.valid

        values = statistics.unless_outdated(_values(actor, params, rollout), old)  # [T + 1, N]
        advantage = returns.gae(transitions, values, self.gae_lambda)  # [T, N]
        target = values[:-1] + advantage
        statistics = statistics.update_value_stats(target, valid)
        explained_variance = losses.explained_variance(target, advantage, valid)
        advantage = self._for_policy(advantage, valid)

        of_actions = {
            "action": rollout.action,
            "reward": transitions.reward,
            "log_prob": rollout.extras.log_prob,
            "value": old.to_output(values[:-1]),
            "target": statistics.to_output(target),
            "advantage": advantage,
        }
        first, noise_key = steps.first, rollout.extras.noise_key
        if steps.players:
            first = jnp.broadcast_to(first[..., None], steps.players.reward.shape)
            if noise_key is not None:
                noise_key = jnp.broadcast_to(noise_key[:, :, None], (*valid.shape, 2))
        # XLA removes the work for any field that the loss does not read.
        samples = Minibatch(
            obs=steps.obs,
            next_obs=rollout.next_obs,
            first=first,
            alive=steps.alive,
            features=rollout.extras.features,
            noise_key=noise_key,
            **returns.zero_reset_steps(of_actions, valid),
        )
        length = len(valid) if network.is_recurrent else 1
        return AdvantageEstimate(
            RolloutDataset(carries_before(rollout), samples, valid, length, network.batch_limit),
            statistics.update_obs_stats(network.spec.observation, steps.obs, valid),
            running_return,
            explained_variance,
        )

    def _for_policy(self, advantage: Array, valid: Array) -> Array:
        return advantage


class Advantages(LambdaReturns):
    """The λ-returns, and the advantages that weigh a policy gradient."""

    normalize_advantage: bool = setting(True, "standardise advantages over each rollout")

    def _for_policy(self, advantage: Array, valid: Array) -> Array:
        if not self.normalize_advantage:
            return advantage
        spread = moments.of(advantage, valid)
        return spread._replace(var=spread.var + _MIN_VARIANCE).standardize(advantage)


def on_policy_actor(network: Network) -> NetworkActor:
    """Returns the actor that records what `Advantages.estimate` reads."""
    return NetworkActor(
        network,
        stores_values=not network.has_separate_critic,
        stores_features=network.has_reusable_features,
        stores_noise_keys=True,
    )


def _values(actor: NetworkActor, params: Params, rollout: Rollout) -> Array:
    """Returns the values of all T + 1 timesteps, in scaled rewards."""

    def value_of(carry: PyTree, step: TimeStep) -> Array:
        with kernels.plain():
            output = actor.forward(params, carry, step).outputs.value
        return params.statistics.from_output(output).reshape(step.per_agent.reward.shape)

    if rollout.extras.value is None:
        return jax.vmap(value_of)((), rollout.steps)
    last = jax.tree.map(lambda x: x[-1], (rollout.extras.carry, rollout.steps))
    return jnp.concatenate([rollout.extras.value, value_of(*last)[None]])
