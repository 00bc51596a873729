"""Actor-critic with experience replay (Wang et al. 2017, arXiv:1611.01224)."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.lax import stop_gradient

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor, carries_before, refuse_whole_network
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.off_policy import State
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.updates import repeat, updates_due
from jaxrl.config import schedules
from jaxrl.config.fields import Condition, pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import recurrent
from jaxrl.networks.blueprint import Kind
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops import losses, minibatches, returns, trust_regions
from jaxrl.replay.circular import BufferState, Indices
from jaxrl.replay.storage import Storage

_TRUST = Condition("trust_region", lambda s: s["trust_region"])


class Learner(NamedTuple):
    average: PyTree  # weights, or None without the trust region
    optimizer: OptimizerState


class Acted(NamedTuple):
    """What the buffer keeps beside an action."""

    logits: Array
    carry: PyTree  # before it


@pytree
@dataclass(frozen=True)
class ACER:
    """A step on each rollout, and more on replayed sequences of the same size."""

    title = "ACER"
    takes = declarations.ONE_CHOICE
    context: AlgorithmContext
    network: NetworkSettings
    optimizer: Optimizer
    normalizer: Normalizer
    storage: Storage
    rollout_length: int = declarations.rollout_length(20)
    gamma: float = declarations.gamma()
    gamma_schedule: str = schedules.of("gamma")
    entropy_coef: float = declarations.entropy_coef()
    entropy_coef_schedule: str = schedules.of("entropy_coef")
    value_coef: float = declarations.value_coef()
    value_coef_schedule: str = schedules.of("value_coef")
    replay_ratio: int = setting(4, "replayed gradient steps per rollout", ge=0, le=2**10)
    importance_clip: float = setting(10.0, "where importance weights are truncated", gt=0)
    trust_region: bool = setting(True, "keep the policy near a running average of itself")
    trust_delta: float = setting(
        1.0, "how fast a step may raise the KL divergence from that average", ge=0, needs=_TRUST
    )
    average_decay: float = setting(
        0.99, "what each gradient step keeps of the average", ge=0, le=1, needs=_TRUST
    )

    @property
    def actor(self) -> Actor:
        return Actor.of(self.network, self.context, Kind.ACTION_VALUES)

    def validate(self) -> "ACER":
        self.optimizer.refuse_adaptive()
        refuse_whole_network(self.network, "acer's critic values each action")
        algorithm = dataclasses.replace(self, network=self.network.validate(self.context))
        algorithm.actor.network.check()
        own = self.storage
        if not self.replay_ratio:  # room for the latest rollout, and for its earlier frames
            own = Storage(self.context.num_envs * (self.rollout_length + 1), 0, save_replay=True)
        own.check(self.context, self.rollout_length)
        return dataclasses.replace(algorithm, storage=own)

    def init(self, key: Array) -> State:
        params = self.actor.init(key, self.normalizer)
        optimizer = self.optimizer.init(self.actor.network.trained(params.weights))
        learner = Learner(self._of_policy(params), optimizer)
        experience = self.storage.init(self.context, self._one_row())
        return State(params, learner, jnp.zeros(self.context.num_envs, "float32"), experience)

    def policy_params(self, state: State) -> Params:
        return state.params

    def load_params(self, state: State, params: Params) -> State:
        learner = state.learner._replace(average=self._of_policy(params))
        return state._replace(params=params, learner=learner)

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        state, ring = (
            state.seeing(self.context.spec, rollout, self.gamma),
            self.storage.ring(self.context),
        )
        contents, num_envs, length = state.replay_state.contents, ring.num_envs, self.rollout_length
        acted = Acted(rollout.extras.logits, carries_before(rollout))
        stored = ring.add(contents.buffer, rollout, acted)
        replays, pending_steps = updates_due(
            contents.pending_steps, num_envs * length, num_envs * length
        )
        newest = Indices(jnp.full(num_envs, stored.head - length), jnp.arange(num_envs))

        def step(number: Array, now: tuple[Params, Learner]) -> tuple[PyTree, Metrics]:
            drawn = ring.draw(stored, jax.random.fold_in(key, number), (num_envs,), length)
            starts = jax.tree.map(functools.partial(jnp.where, number == 0), newest, drawn)
            return self._update(*now, stored, starts)

        (params, learner), metrics = repeat(1 + replays * self.replay_ratio, step, state[:2])
        contents = contents._replace(buffer=stored, pending_steps=pending_steps)
        experience = dataclasses.replace(state.replay_state, contents=contents)
        metrics["lr"] = self.optimizer.rate(learner.optimizer)
        return State(params, learner, state.running_return, experience), metrics

    def _update(
        self, params: Params, learner: Learner, stored: BufferState, starts: Indices
    ) -> tuple[tuple[Params, Learner], Metrics]:
        network, ring = self.actor.network, self.storage.ring(self.context)
        usable = ring.usable(stored, starts.spans(jnp.arange(self.rollout_length)))
        shares = usable / jnp.maximum(usable.sum(dtype=jnp.float32), 1)

        def share_of_mean(weights: PyTree, piece: Array) -> tuple[Array, Metrics]:
            own = Indices(*(x[piece[0]] for x in starts))
            per_row = self._loss(params.with_weights(weights), learner.average, stored, own)
            return jax.tree.map(lambda x: (x * shares[:, piece[0]]).sum(), per_row)

        weights, sequences = network.trained(params.weights), jnp.arange(len(starts.row))[None]
        gradient = functools.partial(jax.grad(share_of_mean, has_aux=True), weights)
        most = network.batch_limit and max(1, network.batch_limit // (self.rollout_length + 1))
        grads, metrics = minibatches.sum_in_microbatches(gradient, sequences, most)
        weights, optimizer = self.optimizer.step(weights, learner.optimizer, grads)
        params = params.with_weights(weights)
        rate = 1 - self.average_decay
        average = optax.incremental_update(self._of_policy(params), learner.average, rate)
        return (params, Learner(average, optimizer)), metrics

    def _loss(
        self, params: Params, average: PyTree, stored: BufferState, starts: Indices
    ) -> tuple[Array, Metrics]:
        """That of each row of some sequences, `[T, B]`: algorithm 2 of the paper."""
        ring = self.storage.ring(self.context)
        indices = starts.spans(jnp.arange(self.rollout_length + 1))
        steps = ring.signals(stored, indices)._replace(obs=ring.observations(stored, indices))
        rows = ring.take((stored.action, stored.extras.logits), indices)
        action, behaviour = jax.tree.map(lambda x: x[:-1], rows)
        carry = ring.take(stored.extras.carry, starts)

        log_chances, q = self._unroll(params, carry, steps)
        chances, fixed_q = jnp.exp(stop_gradient(log_chances)), stop_gradient(q)
        values = (chances * fixed_q).sum(-1)
        log_chances, chances, q, fixed_q = log_chances[:-1], chances[:-1], q[:-1], fixed_q[:-1]
        old_chances = jax.nn.softmax(behaviour)
        ratio = losses.chosen(chances / jnp.maximum(old_chances, 1e-20), action)

        transitions = params.statistics.scaled(returns.transitions(steps, self.gamma))
        target = returns.retrace(transitions, losses.chosen(fixed_q, action), values, ratio)
        value_loss = jnp.square(losses.chosen(q, action) - target)

        # The objective's gradient by the log of each chance: eq. 9, and the entropy's.
        taken = jnp.minimum(ratio, self.importance_clip) * (target - values[:-1])
        missed = jnp.maximum(chances - self.importance_clip * old_chances, 0)
        gains = jax.nn.one_hot(action, q.shape[-1], dtype=jnp.float32) * taken[..., None]
        gains += missed * (fixed_q - values[:-1, :, None])
        surprises = -chances * stop_gradient(log_chances)
        gains += self.entropy_coef * (surprises - chances)
        if self.trust_region:
            near = stop_gradient(self._unroll(params.with_weights(average), carry, steps)[0][:-1])
            gains = trust_regions.held_near(gains, chances, jnp.exp(near), self.trust_delta)
        return -(gains * log_chances).sum(-1) + self.value_coef * value_loss, {
            "policy_loss": -taken * losses.chosen(log_chances, action),
            "value_loss": value_loss,
            "entropy": surprises.sum(-1),
        }

    def _unroll(self, params: Params, carry: PyTree, steps: TimeStep) -> tuple[Array, Array]:
        """The log of each action's chance, and its value: both `[T + 1, B, actions]`."""
        network, first = self.actor.network.for_loss(), steps.first.T
        features = params.encode(network, recurrent.by_sequence(steps.obs))
        policy, _, q, *_ = network.apply(params.variables, carry, features, first)[1]
        return recurrent.by_time((jax.nn.log_softmax(policy.logits), q), first)

    def _of_policy(self, params: Params) -> PyTree:
        return self.actor.network.by_owner(params.weights)[0] if self.trust_region else None

    def _one_row(self) -> Acted:
        logits = jax.ShapeDtypeStruct((spaces.choices(self.context.spec.action),), jnp.float32)
        return Acted(logits, jax.eval_shape(self.actor.initial_carry))  # type: ignore[arg-type]
