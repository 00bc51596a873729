import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from jaxrl.algorithms.common.advantages import forward
from jaxrl.ops import trust_regions
from tests.support import CONTINUOUS, DISCRETE, learn, make_algorithm, random_rollout, start


def policy_weights(algorithm, state):
    return algorithm.actor.network.policy_weights(state.params.weights)


@pytest.mark.parametrize("spec", [DISCRETE, CONTINUOUS], ids=["discrete", "continuous"])
def test_the_step_is_the_natural_gradient_within_max_kl(spec):
    algorithm = make_algorithm(
        spec, "trpo", hidden=(3,), cg_iters=50, max_kl=0.003, entropy_coef=0.1
    )
    state = start(algorithm)
    rollout = random_rollout(algorithm, state)
    samples = algorithm.advantages.estimate(
        algorithm.actor, state.params, state.running_return, rollout, algorithm.gamma
    ).dataset.samples
    valid = np.array(~rollout.steps.last[:-1])
    batch = jax.tree.map(lambda x: x[: len(valid)][valid], samples)
    old, unravel = ravel_pytree(policy_weights(algorithm, state))

    def policy(weights):
        params = state.params.with_weights(unravel(weights))
        return forward(algorithm.net, params, (), batch).policy

    def objective(weights):
        ratio = jnp.exp(policy(weights).log_prob(batch.action) - batch.log_prob)
        return (ratio * batch.advantage + 0.1 * policy(weights).entropy()).mean()

    def kl(weights):
        return policy(old).kl(policy(weights)).mean()

    fisher = np.array(jax.jit(jax.hessian(kl))(old)) + 0.1 * np.eye(len(old))
    direction = np.linalg.solve(fisher, jax.jit(jax.grad(objective))(old))
    full = direction * np.sqrt(2 * 0.003 / (direction @ fisher @ direction))

    learnt, metrics = learn(algorithm, state, rollout)
    new = ravel_pytree(policy_weights(algorithm, learnt))[0]
    assert metrics["step_share"] > 0.5
    np.testing.assert_allclose(new - old, metrics["step_share"] * full, atol=1e-4)
    assert 0 < metrics["kl"] == pytest.approx(float(jax.jit(kl)(new)), rel=1e-3)
    assert metrics["kl"] <= 0.003


@pytest.mark.parametrize("step", [-1.0, np.nan], ids=["downhill", "nan"])
def test_the_old_policy_stays_if_the_line_search_finds_no_step(step, monkeypatch):
    monkeypatch.setattr(trust_regions, "conjugate_gradient", lambda _, b, __: (step * b, b @ b))
    algorithm = make_algorithm(DISCRETE, "trpo")
    state = start(algorithm)
    learnt, metrics = jax.jit(algorithm.update)(
        state, jax.random.key(0), random_rollout(algorithm, state)
    )
    chex.assert_trees_all_equal(policy_weights(algorithm, learnt), policy_weights(algorithm, state))
    assert metrics["step_share"] == metrics["kl"] == 0
    assert learnt.params.weights["value"]["bias"] != 0  # the critic learns all the same
