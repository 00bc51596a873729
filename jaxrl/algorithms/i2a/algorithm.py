"""Imagination-augmented agents (Weber et al. 2017, arXiv:1707.06203)."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.a2c import A2C
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.actor import Actor, refuse_whole_network
from jaxrl.algorithms.common.batches import Minibatches, RolloutDataset
from jaxrl.algorithms.common.epochs import Epochs
from jaxrl.algorithms.common.optimizer import Optimizer, OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.i2a import imagination
from jaxrl.algorithms.i2a.imagination import COLLECTION, MODEL, Imagination, Prediction
from jaxrl.algorithms.ppo import PPO
from jaxrl.config import schedules
from jaxrl.config.fields import one_of, pytree, setting
from jaxrl.core.context import AlgorithmContext
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import inputs
from jaxrl.ops import minibatches, returns
from jaxrl.ops.distributions import Categorical


class State(NamedTuple):
    learner: PyTree  # its parameters hold the model and the rollout policy, as constants
    optimizer: OptimizerState  # of those two


class Minibatch(NamedTuple):
    obs: PyTree
    next_obs: PyTree
    action: Array
    reward: Array
    logits: Array  # the agent's


@pytree
@dataclass(frozen=True)
class I2A:
    """An on-policy agent whose network also reads rollouts in a learnt model of the env."""

    title = "I2A, which also takes the settings of its learner"
    takes = declarations.ONE_CHOICE
    context: AlgorithmContext
    imagination: Imagination
    inner: A2C | PPO = one_of("learner", {"a2c": A2C, "ppo": PPO})
    learner: Literal["a2c", "ppo"] = setting("a2c", "the algorithm that it wraps")
    model_from: str | None = setting(
        None,
        "take the model of this I2A run or policy file, and keep it frozen",
        metavar="PATH",
        borrows=MODEL,
    )
    model_lr: float = setting(
        1e-3, "the learning rate of the model and the rollout policy, with Adam", gt=0
    )
    model_lr_schedule: str = schedules.of("model_lr")
    model_batch_size: int = setting(
        64, "the fewest rows in each of their gradient steps, in one pass over a rollout", ge=1
    )

    @property
    def rollout_length(self) -> int:
        return self.inner.rollout_length

    @property
    def actor(self) -> Actor:
        return self._inner.actor

    def validate(self) -> "I2A":
        refuse_whole_network(self.inner.network, "i2a joins its imagination to the hidden layers")
        self.imagination.check(self.context.spec)
        return dataclasses.replace(self, inner=self._inner.validate())

    def init(self, key: Array) -> State:
        learner = self._inner.init(key)
        return State(learner, self._optimizer.init(self._trained(learner.params)))

    def policy_params(self, state: State) -> Params:
        return self._inner.policy_params(state.learner)

    def load_params(self, state: State, params: Params) -> State:
        return state._replace(learner=self._inner.load_params(state.learner, params))

    def update(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        """The learner goes first, so that it imagines what acting did."""
        (key, own_key), steps = jax.random.split(key), rollout.steps
        learner, metrics = self._inner.update(state.learner, key, rollout)
        params, transitions = self._inner.policy_params(learner), returns.transitions(steps, 1.0)
        taken = rollout.action, transitions.reward, rollout.extras.logits
        after = jax.tree.map(lambda x: x[1:], steps.obs)
        samples = Minibatch(steps.obs, after, *returns.zero_reset_steps(taken, transitions.valid))
        count = minibatches.divisor(
            transitions.valid.size, transitions.valid.size // self.model_batch_size
        )
        fixed = _weights(params)
        (weights, optimizer, _), own = Epochs(Minibatches(count), epochs=1).run_sgd_epochs(
            lambda weights, _, batch: self._loss(fixed | weights, batch),
            RolloutDataset((), samples, transitions.valid, 1, self.actor.network.batch_limit),
            self._trained(params),
            self._optimizer,
            state.optimizer,
            own_key,
        )
        del own["minibatches"]
        params = params.with_constants(**{COLLECTION: {"side": {"weights": fixed | weights}}})
        return State(self._inner.load_params(learner, params), optimizer), metrics | own

    def _loss(self, weights: PyTree, batch: Minibatch) -> tuple[Array, Metrics]:
        """Each row is trained on once, so these errors are those of rows that are new."""
        config, spec = self.actor.network.for_loss(), self.context.spec
        frame, after = (imagination.as_frame(spec, inputs.as_inputs(spec, x)) for x in batch[:2])
        model, policy = self.imagination.model(config), self.imagination.rollout_policy(config)
        with config.at_precision():
            guess: Prediction = model.apply({"params": weights["model"]}, frame, batch.action)  # type: ignore[assignment]
            logits: Array = policy.apply({"params": weights["policy"]}, frame)  # type: ignore[assignment]

        frame_error, copy_error = (
            jnp.square(x - after).mean((1, 2, 3)) for x in (guess.frame, frame)
        )
        reward_error = jnp.square(guess.reward - imagination.squashed(batch.reward))
        distillation = Categorical(batch.logits).kl(Categorical(logits))
        return after[0].size * frame_error + reward_error + distillation, {
            "model_frame_error": frame_error,
            "copy_frame_error": copy_error,
            "model_reward_error": reward_error,
            "distillation_kl": distillation,
        }

    def _trained(self, params: Params) -> PyTree:
        return {n: x for n, x in _weights(params).items() if n != "model" or not self.model_from}

    @property
    def _inner(self) -> A2C | PPO:
        context = dataclasses.replace(self.inner.context, side=self.imagination)
        return dataclasses.replace(self.inner, context=context)

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(lr=self.model_lr, max_grad_norm=None)


def _weights(params: Params) -> PyTree:
    return params.constants[COLLECTION]["side"]["weights"]
