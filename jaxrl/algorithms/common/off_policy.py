"""What DQN and SAC share: storing a rollout, and the gradient steps that it pays for."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.common.normalizer import Normalizer, Statistics
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.updates import repeat, updates_due
from jaxrl.config.fields import pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree, Scalar
from jaxrl.errors import UsageError
from jaxrl.networks.features import Features
from jaxrl.networks.models import Outputs
from jaxrl.networks.network import Network
from jaxrl.replay.replay_state import ReplayState
from jaxrl.replay.sampling import Batch, Buffer
from jaxrl.spaces.env_spec import ACHIEVED, DESIRED, EnvSpec

# One gradient step: from the parameters, what else the algorithm learns, a key and a batch in
# scaled rewards, to the first two, each transition's error, and metrics.
Update = Callable[[Params, PyTree, Array, Batch], tuple[Params, PyTree, Array, Metrics]]


class State(NamedTuple):
    params: Params
    learner: PyTree  # the algorithm's own: optimiser, targets
    running_return: Array  # [N], for the reward normaliser
    replay_state: ReplayState

    def seeing(self, spec: EnvSpec, rollout: Rollout, gamma: Scalar) -> "State":
        """With statistics that count the rollout."""
        steps, old = rollout.steps, self.params.statistics
        statistics, running = old.update_reward_stats(steps, gamma, self.running_return)
        statistics = statistics.update_obs_stats(spec.observation, steps.obs, ~steps.last[:-1])
        params = self.params._replace(statistics=statistics)
        return self._replace(params=params, running_return=running)


@pytree
@dataclass(frozen=True)
class Replay:
    """Gradient steps on a buffer, at a rate that does not depend on the number of envs."""

    title = "Replay"
    buffer: Buffer
    train_freq: int = setting(
        4, "steps, of all envs together, for each round of gradient steps", ge=1, le=2**20
    )
    gradient_steps: int = setting(1, "gradient steps in each such round", ge=1, le=2**10)

    def check(
        self,
        context: AlgorithmContext,
        rollout_length: int,
        network: Network,
        normalizer: Normalizer,
    ) -> None:
        network.check()
        if network.is_recurrent:
            raise UsageError(
                "a network with a memory needs sequences, and this algorithm replays single "
                "transitions. Use frame_stack in place of core, or one of: ppo, a2c, trpo, acer."
            )
        if self.buffer.hindsight.hindsight:
            self.buffer.hindsight.check(context)
            if normalizer.normalize_reward or normalizer.center_rewards:
                raise UsageError(
                    "normalize_reward and center_rewards know only the rewards of real goals, "
                    "which may never vary. With hindsight, leave them off."
                )
        self.buffer.storage.check(context, rollout_length)

    def init(self, context: AlgorithmContext, params: Params, learner: PyTree) -> State:
        return State(
            params, learner, jnp.zeros(context.num_envs, "float32"), self.buffer.init(context)
        )

    def update(
        self,
        context: AlgorithmContext,
        state: State,
        key: Array,
        rollout: Rollout,
        gamma: Scalar,
        update: Update,
    ) -> tuple[State, Metrics]:
        state, buffer = state.seeing(context.spec, rollout, gamma), self.buffer
        statistics = state.params.statistics
        if buffer.hindsight.hindsight:
            statistics = _with_hindsight(statistics, context.spec, rollout)
        contents = buffer.add(context, state.replay_state.contents, rollout)
        rounds, pending_steps = updates_due(
            contents.pending_steps, rollout.steps.reward[1:].size, self.train_freq
        )

        def step(number: Array, now: PyTree) -> tuple[PyTree, Metrics]:
            params, learner, priority_state = now
            draw_key, own_key = jax.random.split(jax.random.fold_in(key, number))
            ranking = contents._replace(priority_state=priority_state)
            batch = buffer.sample(context, ranking, draw_key, gamma, statistics.scaled)
            params, learner, errors, metrics = update(params, learner, own_key, batch)
            return (
                params,
                learner,
                buffer.set_priorities(context, priority_state, batch, errors),
            ), metrics

        start = state.params._replace(statistics=statistics), state.learner, contents.priority_state
        (params, learner, priority_state), metrics = repeat(
            rounds * self.gradient_steps, step, start
        )
        contents = contents._replace(priority_state=priority_state, pending_steps=pending_steps)
        experience = dataclasses.replace(state.replay_state, contents=contents)
        return State(params, learner, state.running_return, experience), metrics


def outputs(network: Network, params: Params, features: Features, action: PyTree = None) -> Outputs:
    """Those of a network without a memory."""
    first = jnp.ones((len(jax.tree.leaves(features)[0]), 1), bool)
    return network.apply(params.variables, (), features, first, action)[1]


def _with_hindsight(statistics: Statistics, spec: EnvSpec, rollout: Rollout) -> Statistics:
    """Counts achieved goals as desired ones too, which may otherwise never vary."""
    obs = rollout.steps.obs | {DESIRED: rollout.steps.obs[ACHIEVED]}
    return statistics.update_obs_stats(spec.observation, obs, ~rollout.steps.last[:-1])
