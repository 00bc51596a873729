"""Imagination-augmented agents (Weber et al. 2017, arXiv:1707.06203)."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.agents import declarations
from jaxrl.agents.a2c import A2C
from jaxrl.agents.batches import Minibatches, Rows
from jaxrl.agents.behavior import NetworkBehavior, refuse_whole_network
from jaxrl.agents.epochs import Epochs
from jaxrl.agents.optimizer import Optimizer, OptimizerState
from jaxrl.agents.params import Params
from jaxrl.agents.ppo import PPO
from jaxrl.networks import imagination, inputs
from jaxrl.networks.imagination import COLLECTION, MODEL, Imagination, Prediction
from jaxrl.ops import minibatches, returns, schedules
from jaxrl.ops.distributions import Categorical
from jaxrl.settings import one_of, pytree, setting
from jaxrl.types import Job, Metrics, PyTree, Rollout


class State(NamedTuple):
    learner: PyTree  # its parameters hold the model and the rollout policy, as constants
    optimizer: OptimizerState  # of those two


class Samples(NamedTuple):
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
    job: Job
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
        1e-3, "the learning rate of the model and the rollout policy, with Adam", above=0
    )
    model_lr_schedule: str = schedules.of("model_lr")
    model_batch_size: int = setting(
        64, "the fewest rows in each of their gradient steps, in one pass over a rollout", least=1
    )

    @property
    def rollout_length(self) -> int:
        return self.inner.rollout_length

    @property
    def behavior(self) -> NetworkBehavior:
        return self._inner.behavior

    def checked(self) -> "I2A":
        refuse_whole_network(self.inner.network, "i2a joins its imagination to the hidden layers")
        self.imagination.check(self.job.spec)
        return dataclasses.replace(self, inner=self._inner.checked())

    def init(self, key: Array) -> State:
        learner = self._inner.init(key)
        return State(learner, self._optimizer.init(self._trained(learner.params)))

    def acting(self, state: State) -> Params:
        return self._inner.acting(state.learner)

    def adopt(self, state: State, params: Params) -> State:
        return state._replace(learner=self._inner.adopt(state.learner, params))

    def learn(self, state: State, key: Array, rollout: Rollout) -> tuple[State, Metrics]:
        """The learner goes first, so that it imagines what acting did."""
        (key, own_key), steps = jax.random.split(key), rollout.steps
        learner, metrics = self._inner.learn(state.learner, key, rollout)
        params, moves = self._inner.acting(learner), returns.transitions(steps, 1.0)
        taken = rollout.action, moves.reward, rollout.extras.logits
        after = jax.tree.map(lambda x: x[1:], steps.obs)
        samples = Samples(steps.obs, after, *returns.blank_fillers(taken, moves.valid))
        count = minibatches.divisor(
            moves.valid.size, most=moves.valid.size // self.model_batch_size
        )
        fixed = _weights(params)
        (weights, optimizer, _), own = Epochs(Minibatches(count), epochs=1).minimize(
            lambda weights, _, batch: self._loss(fixed | weights, batch),
            Rows((), samples, moves.valid, 1, self.behavior.network.batch_limit),
            self._trained(params),
            self._optimizer,
            state.optimizer,
            own_key,
        )
        del own["minibatches"]
        params = params.with_constants(**{COLLECTION: {"side": {"weights": fixed | weights}}})
        return State(self._inner.adopt(learner, params), optimizer), metrics | own

    def _loss(self, weights: PyTree, batch: Samples) -> tuple[Array, Metrics]:
        """Each row is trained on once, so these errors are those of rows that are new."""
        plan, spec = self.behavior.network.for_loss(), self.job.spec
        frame, after = (imagination.as_frame(spec, inputs.as_inputs(spec, x)) for x in batch[:2])
        model, policy = self.imagination.model(plan), self.imagination.rollout_policy(plan)
        with plan.at_precision():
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
        job = dataclasses.replace(self.inner.job, side=self.imagination)
        return dataclasses.replace(self.inner, job=job)

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(lr=self.model_lr, max_grad_norm=None)


def _weights(params: Params) -> PyTree:
    return params.constants[COLLECTION]["side"]["weights"]
