"""Generative adversarial imitation learning (Ho and Ermon 2016, arXiv:1606.03476)."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.a2c import A2C
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor
from jaxrl.algorithms.common.normalizer import Normalizer, Statistics
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.updates import repeat, updates_due
from jaxrl.algorithms.imitation import absorbing
from jaxrl.algorithms.imitation.absorbing import Endings
from jaxrl.algorithms.imitation.discriminator import Discriminator, Pairs
from jaxrl.algorithms.imitation.expert import Expert, draw, require_episodes
from jaxrl.algorithms.ppo import PPO
from jaxrl.algorithms.trpo import TRPO
from jaxrl.config import schedules
from jaxrl.config.fields import one_of, pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks.inputs import action_features
from jaxrl.ops import minibatches, moments, returns

_REWARDS = {
    "positive": jax.nn.softplus,  # -log(1 - D), where D is the chance that a step is the expert's
    "negative": jax.nn.log_sigmoid,  # log D
    "logit": lambda logit: logit,  # their sum
}


class State(NamedTuple):
    generator: PyTree
    weights: PyTree  # this and the next two are the discriminator's
    optimizer: OptimizerState
    statistics: Statistics  # of the expert's observations
    pending_steps: Array  # rollouts since its latest round; the first iteration has one
    endings: Endings | None


@pytree
@dataclass(frozen=True)
class GAIL:
    """An on-policy agent, rewarded for steps that a discriminator takes for the expert's."""

    title = "GAIL, which also takes the settings of its generator"
    takes = declarations.PLAIN_ACTIONS
    context: AlgorithmContext
    expert: Expert
    inner: PPO | TRPO | A2C = one_of("generator", {"ppo": PPO, "trpo": TRPO, "a2c": A2C})
    generator: Literal["ppo", "trpo", "a2c"] = setting("trpo", "the algorithm that it wraps")
    generator_steps: int = setting(
        1, "iterations of that for each round of the discriminator", ge=1, le=2**20
    )
    discriminator_steps: int = setting(
        8,
        "the discriminator's gradient steps in a round, on the latest rollout",
        ge=1,
        le=2**16,
    )
    discriminator_batch_size: int = setting(
        256, "steps of the expert, and as many of the policy, in each", ge=1, le=2**20
    )
    discriminator_hidden: tuple[int, ...] = setting((64, 64), "the widths of its tanh layers")
    discriminator_lr: float = setting(3e-4, "its learning rate, with Adam", gt=0)
    discriminator_lr_schedule: str = schedules.of("discriminator_lr")
    discriminator_entropy: float = setting(1e-3, "weight of a bonus for its entropy", ge=0)
    discriminator_penalty: float | None = setting(
        None, "weight of its squared gradient between the expert's steps and the policy's", gt=0
    )
    discriminator_reward: Literal["positive", "negative", "logit"] = setting(
        "positive", "-log(1 - D), log D or their sum, where D is its belief in the expert"
    )
    absorbing: bool = setting(
        True, "a termination leads to a state with a reward of its own, in place of none"
    )

    @property
    def rollout_length(self) -> int:
        return self.inner.rollout_length

    @property
    def actor(self) -> Actor:
        return self.inner.actor

    def validate(self) -> "GAIL":
        if self.absorbing:
            require_episodes(self.context.expert, "absorbing, which is on by default,")
        return dataclasses.replace(self, inner=self.inner.validate())

    def init(self, key: Array) -> State:
        (key, own_key), spec, expert = jax.random.split(key), self.context.spec, self.context.expert
        leaves = spaces.leaves(spec.observation)
        statistics = Normalizer(True).init(spec, lambda x: bool(spaces.images(leaves[x])), False)
        if expert.obs is not None:
            rows = jax.tree.map(lambda x: x[:, None], (expert.obs, ~expert.last))
            statistics = statistics.update_obs_stats(spec.observation, *rows)
        blank = (spaces.zeros(space, jnp, 1) for space in (spec.observation, spec.action))
        weights = self._discriminator.init(own_key, self._pairs(statistics, *blank))
        endings = Endings.none(self.context.num_envs) if self.absorbing else None
        optimizer, pending_steps = (
            self._optimizer.init(weights),
            jnp.int32(self.generator_steps - 1),
        )
        return State(self.inner.init(key), weights, optimizer, statistics, pending_steps, endings)

    def policy_params(self, state: State) -> Params:
        return self.inner.policy_params(state.generator)

    def load_params(self, state: State, params: Params) -> State:
        return state._replace(generator=self.inner.load_params(state.generator, params))

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        (key, own_key), steps, gamma = jax.random.split(key), rollout.steps, self.inner.gamma
        valid, obs = ~steps.last[:-1], jax.tree.map(lambda x: x[:-1], steps.obs)
        action = spaces.to_env(
            self.context.spec.action, returns.zero_reset_steps(rollout.action, valid)
        )
        state, judged = self._train_discriminator(state, own_key, (obs, action), valid)

        def judge(row: PyTree) -> PyTree:
            return self._logits(state.weights, self._pairs(state.statistics, *row))

        heavy = spaces.images(self.context.spec.observation)  # a rollout of them is large in floats
        logits = jax.lax.map(judge, (obs, action)) if heavy else jax.vmap(judge)((obs, action))
        reward_of, endings = _REWARDS[self.discriminator_reward], state.endings
        reward = reward_of(logits)
        judged["imitation_reward"] = moments.of(reward, valid).mean
        if endings:
            endings = endings.seeing(steps, gamma)
            judged["absorbing_reward"] = reward_of(endings.logit(self.context.expert, gamma))
            after = absorbing.horizon(gamma) * judged["absorbing_reward"]
            reward += jnp.where(steps.terminated[1:], after, 0.0)
        steps = steps._replace(reward=jnp.pad(reward, [(1, 0), (0, 0)]))
        generator, metrics = self.inner.update(state.generator, key, rollout._replace(steps=steps))
        return state._replace(generator=generator, endings=endings), metrics | judged

    def _train_discriminator(
        self, state: State, key: Array, ours: PyTree, valid: Array
    ) -> tuple[State, Metrics]:
        """`ours` is the policy's observations and actions, `[T, N]`."""
        expert, steps, size = (
            self.context.expert,
            self.discriminator_steps,
            self.discriminator_batch_size,
        )
        key, expert_key, own_key = jax.random.split(key, 3)
        its_rows = draw(expert_key, ~expert.last, (steps, size))
        # Each block of envs gives its share, so a rollout that is spread need not be gathered.
        blocks = math.gcd(self.context.num_envs, size)
        allowed = valid.reshape(len(valid), blocks, -1).swapaxes(0, 1).reshape(blocks, -1)
        within = functools.partial(draw, shape=(steps, size // blocks))
        our_rows = jax.vmap(within, out_axes=1)(jax.random.split(own_key, blocks), allowed)

        def step(number: Array, now: tuple[PyTree, OptimizerState]) -> tuple[PyTree, Metrics]:
            its = jax.tree.map(lambda x: x[its_rows[number]], (expert.obs, expert.action))
            real = self._pairs(state.statistics, *its)
            fake = self._pairs(state.statistics, *minibatches.take(ours, our_rows[number]))
            own_key = jax.random.fold_in(key, number)
            grads, metrics = jax.grad(self._loss, has_aux=True)(now[0], real, fake, own_key)
            return self._optimizer.step(*now, grads), metrics

        rounds, pending_steps = updates_due(state.pending_steps, 1, self.generator_steps)
        start = state.weights, state.optimizer
        (weights, optimizer), metrics = repeat(rounds * self.discriminator_steps, step, start)
        del metrics["gradient_steps"]
        return state._replace(
            weights=weights, optimizer=optimizer, pending_steps=pending_steps
        ), metrics

    def _loss(self, weights: PyTree, real: Pairs, fake: Pairs, key: Array) -> tuple[Array, Metrics]:
        logits = functools.partial(self._logits, weights)
        margins = jnp.concatenate([logits(real), -logits(fake)])
        error = jax.nn.softplus(-margins)
        entropy = error + margins * jax.nn.sigmoid(-margins)
        loss = 2 * error.mean() - self.discriminator_entropy * entropy.mean()
        if self.discriminator_penalty is not None:
            share = jax.random.uniform(key, (len(real.action),))
            between = jax.tree.map(
                lambda a, b: a + jnp.expand_dims(share, range(1, a.ndim)) * (b - a), real, fake
            )
            slopes = jax.tree.leaves(jax.grad(lambda x: logits(x).sum())(between))
            loss += (
                self.discriminator_penalty * sum(jnp.square(x).sum() for x in slopes) / len(share)
            )
        accuracy = (margins > 0).mean(dtype=jnp.float32)
        return loss, {"discriminator_loss": 2 * error.mean(), "discriminator_accuracy": accuracy}

    def _logits(self, weights: PyTree, pairs: Pairs) -> PyTree:
        with self.actor.network.at_precision():
            return self._discriminator.apply(weights, pairs)

    def _pairs(self, statistics: Statistics, obs: PyTree, action: PyTree) -> Pairs:
        spec = self.context.spec
        return Pairs(statistics.inputs(spec, obs).parts, action_features(spec.action, action))

    @property
    def _discriminator(self) -> Discriminator:
        return Discriminator(self.context.spec, self.discriminator_hidden, self.context.platform)

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(lr=self.discriminator_lr, max_grad_norm=None)
