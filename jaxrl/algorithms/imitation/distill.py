"""Distillation on the student's own rollouts, as in DAgger (Ross et al. 2011, arXiv:1011.0686)."""

import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.algorithms.common import declarations
from jaxrl.algorithms.common.advantages import Minibatch
from jaxrl.algorithms.common.optimizer import OptimizerState
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.regression import OnPolicyRegression
from jaxrl.algorithms.imitation import likelihood
from jaxrl.algorithms.imitation.teacher import Teacher, advise
from jaxrl.core.algorithm import PLAIN_ACTIONS
from jaxrl.core.convention import first_timestep
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks import Outputs
from jaxrl.ops import returns


class DistillState(NamedTuple):
    """An `OnPolicyState`, and the teacher's carry for each env, which outlasts a rollout."""

    params: Params
    optimizer: OptimizerState
    running_return: Array
    teacher_carry: PyTree


class Distill(OnPolicyRegression):
    """Makes the teacher's actions likely in the states that the student reaches.

        loss = -log π(teacher's action | s) + value_coef * the critic's error

    The critic learns the student's own returns, so that PPO can carry on from it.
    """

    title = "Distillation"
    preset = "ppo"
    defaults: ClassVar = {"lr_schedule": "linear"}  # It has no KL divergence to adapt the rate to.
    supported_actions = PLAIN_ACTIONS

    teacher: Teacher
    value_coef: float = declarations.value_coef()
    least_std: float = likelihood.least_std()

    def loss(self, outputs: Outputs, batch: Minibatch) -> tuple[Array, Metrics]:
        policy_loss = -outputs.policy.log_prob(batch.label)
        value_loss = batch.value_loss(outputs)
        return policy_loss + self.value_coef * value_loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": outputs.policy.entropy(),
        }

    def init(self, key: Array) -> DistillState:  # type: ignore[override]
        teacher, spec = self.context.data, self.context.spec
        carry = ()
        if teacher is not None:  # The first step starts an episode, so only the shapes matter.
            envs = self.context.num_envs
            step = first_timestep(spaces.zeros(spec.observation, jnp, envs), jnp.zeros(envs))
            carry, _ = advise(teacher, spec, None, step)
        return DistillState(*super().init(key), jax.tree.map(jnp.zeros_like, carry))

    def update(  # type: ignore[override]
        self, state: DistillState, key: Array, rollout: Rollout
    ) -> tuple[DistillState, Metrics]:
        spec = self.context.spec
        steps = jax.tree.map(lambda x: x[:-1], rollout.steps)
        ask = functools.partial(advise, self.context.data, spec)
        with self.net.config.at_precision():
            if jax.tree.leaves(state.teacher_carry):
                carry, actions = jax.lax.scan(ask, state.teacher_carry, steps)
            else:
                carry, actions = jax.vmap(ask)((), steps)
        labels = spaces.from_env(spec.action, actions, likelihood.MARGIN)
        labels = returns.zero_reset_steps(labels, rollout.valid)
        student, metrics = super().update(state, key, rollout, labels)  # type: ignore[arg-type]
        weights = likelihood.with_least_std(student.params.weights, self.least_std)
        student = student._replace(params=student.params.with_weights(weights))
        return DistillState(*student, carry), metrics
