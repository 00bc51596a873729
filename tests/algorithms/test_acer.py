import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.algorithms.acer import BehaviourPolicy
from jaxrl.algorithms.common.actor import carries_before
from jaxrl.ops import returns
from jaxrl.replay.circular import Indices
from tests.support import DISCRETE, make_algorithm, random_rollout, start


def stored_rollout(algorithm, state):
    rollout, buffer = (
        random_rollout(algorithm, state, ends=0.3),
        algorithm.storage.buffer(algorithm.context),
    )
    acted = BehaviourPolicy(rollout.extras.logits, carries_before(rollout))
    return rollout, buffer.add(state.replay_state.contents.buffer, rollout, acted)


def test_the_gradient_is_the_papers_with_truncation_and_bias_correction():
    algorithm = make_algorithm(
        DISCRETE, "acer", trust_region=False, importance_clip=1.2, entropy_coef=0.3
    )
    state = start(algorithm)
    rollout, stored = stored_rollout(algorithm, state)
    transitions, action = (
        returns.transitions(rollout.steps, algorithm.gamma),
        rollout.action[..., None],
    )
    weights = state.params.weights
    weights = weights | {"policy": jax.tree.map(lambda x: 100 * x, weights["policy"])}

    def papers(weights):
        log_pi, q = algorithm._unroll(state.params.with_weights(weights), (), rollout.steps)
        pi, fixed_q = jax.lax.stop_gradient((jnp.exp(log_pi), q))
        v = (pi * fixed_q).sum(-1)
        rho = pi[:-1] / jax.nn.softmax(rollout.extras.logits)

        def taken(x):
            return jnp.take_along_axis(x[: len(action)], action, -1)[..., 0]

        q_ret = returns.retrace(transitions, taken(fixed_q), v, taken(rho))
        gain = jnp.minimum(1.2, taken(rho)) * taken(log_pi) * (q_ret - v[:-1])
        advantages = (fixed_q - v[..., None])[:-1]
        gain += (jnp.maximum(0, 1 - 1.2 / rho) * pi[:-1] * log_pi[:-1] * advantages).sum(-1)
        entropy = -(jnp.exp(log_pi) * log_pi).sum(-1)[:-1]
        loss = -gain - 0.3 * entropy + algorithm.value_coef * jnp.square(taken(q) - q_ret)
        return (loss * transitions.valid).sum(), rho

    def ours(weights):
        starts = Indices(jnp.zeros(4, int), jnp.arange(4))
        loss = algorithm._loss(state.params.with_weights(weights), None, stored, starts)[0]
        return (loss * transitions.valid).sum()

    expected, rho = jax.jit(jax.grad(papers, has_aux=True))(weights)
    assert 0.1 < (rho > 1.2).mean() < 0.9
    chex.assert_trees_all_close(jax.jit(jax.grad(ours))(weights), expected, atol=1e-4, rtol=1e-4)


def test_a_replayed_sequence_starts_from_the_carry_that_acting_had():
    algorithm = make_algorithm(DISCRETE, "acer", core="gru", core_size=4)
    state = start(algorithm)
    rollout, stored = stored_rollout(algorithm, state)
    buffer, starts = (
        algorithm.storage.buffer(algorithm.context),
        Indices(jnp.full(4, 3), jnp.arange(4)),
    )
    later = jax.tree.map(lambda x: x[3:], rollout.steps)
    log_pi, _ = jax.jit(algorithm._unroll)(
        state.params, buffer.take(stored.extras.carry, starts), later
    )
    valid = np.array(~later.last[:-1]) & np.array(~rollout.steps.last[3])
    acted = jax.nn.log_softmax(rollout.extras.logits[3:])
    np.testing.assert_allclose(log_pi[:-1][valid], acted[valid], atol=1e-6)
