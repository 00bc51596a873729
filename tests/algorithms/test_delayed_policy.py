"""TD3 and CrossQ, on networks that are small enough to work out by hand."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms import ReplayBatch
from jaxrl.networks.batch_norm import BatchRenorm
from jaxrl.ops.distributions import NoisyTanh
from jaxrl.spaces import Box
from jaxrl.spaces.env_spec import EnvSpec
from tests.support import make_algorithm, start

SPEC = EnvSpec(Box((1,)), Box((1,), low=(-1.0,), high=(1.0,), squashed=True))
KEY = jax.random.key(0)
BATCH = ReplayBatch(
    obs=jnp.array([[0.0], [0.0]]),
    action=jnp.arctanh(jnp.array([[0.5], [-0.5]])),
    reward=jnp.array([1.0, 2.0]),
    discount=jnp.array([0.5, 0.0]),
    next_obs=jnp.array([[4.0], [4.0]]),
    weight=jnp.array([0.5, 0.5]),
    indices=None,
)


def linear(params, first, second, action=0.0):
    """Gives critics without hidden layers these weights of s and a, and the policy one action."""
    weights = jax.tree.map(jnp.array, params.weights)
    for name, kernel in (("value0", first), ("value1", second)):
        weights["critics"][name]["kernel"] = jnp.array(kernel, float)[:, None]
    weights["policy"]["mean"] = {
        "kernel": jnp.zeros((1, 1)),
        "bias": jnp.arctanh(jnp.full(1, action)),
    }
    return params.with_weights(weights)


def test_td3_takes_the_lower_target_critic_at_the_target_policys_action():
    algorithm = make_algorithm(SPEC, "td3", hidden=(), target_noise=0.0)
    state = start(algorithm)
    params = linear(state.params, [0, 2], [0, -4], action=-0.25)
    target = linear(state.params, [1, 2], [2, -8], action=0.75)  # They give 5.5 and 2 at s = 4.
    learner = state.learner._replace(target=target.weights)
    errors = algorithm.critic_errors(params, learner, BATCH, KEY).errors
    np.testing.assert_allclose(errors, [[1 - 2, -1 - 2], [-2 - 2, 2 - 2]], atol=1e-5)
    assert algorithm.policy_loss(params, None, BATCH, KEY) == pytest.approx(0.5)


def test_td3_clips_the_noise_on_a_target_and_then_the_action():
    algorithm = make_algorithm(SPEC, "td3", hidden=(), target_noise=1e6, target_noise_clip=0.5)
    state = start(algorithm)
    params = linear(state.params, [0, 1], [0, 1], action=0.75)
    learner = state.learner._replace(target=params.weights)

    def next_action(key):
        return (0.5 - 1 - algorithm.critic_errors(params, learner, BATCH, key).errors[0, 0]) / 0.5

    found = jax.vmap(next_action)(jax.random.split(KEY, 16))
    assert set(np.round(np.float64(found), 3)) == {0.25, 1.0}


def test_exploration_is_gaussian_after_tanh():
    policy = NoisyTanh(jnp.full((4000, 1), jnp.arctanh(0.5)), jnp.log(jnp.array([0.1])))
    actions = np.tanh(policy.sample(KEY))
    assert (actions.mean(), actions.std()) == pytest.approx((0.5, 0.1), abs=0.005)
    expected = -0.5 - np.log(0.1 * np.sqrt(2 * np.pi))
    assert policy.log_prob(jnp.full((4000, 1), jnp.arctanh(0.6)))[0] == pytest.approx(
        expected, 1e-4
    )


def test_crossq_normalises_this_step_and_the_next_as_one_batch():
    """The observations 0, 0, 4 and 4 become -1, -1, 1 and 1. Apart, each pair would become 0."""
    algorithm = make_algorithm(SPEC, "crossq", hidden=(), temperature=1e-12)
    state = start(algorithm)
    params = linear(state.params, [3, 0], [2, 0])
    found = algorithm.critic_errors(params, state.learner, BATCH, KEY)
    np.testing.assert_allclose(found.errors, [[-3 - 2, -3 - 2], [-2 - 2, -2 - 2]], atol=1e-3)
    running = found.constants["batch_stats"]["critics"]["input_norm0"]
    assert (running["mean"][0, 0], running["var"][0, 0]) == pytest.approx((0.02, 1.03))


def test_during_its_warm_up_the_gradient_is_that_of_batch_normalisation():
    x, weights = 3 + jax.random.normal(KEY, (2, 8, 3))
    variables = BatchRenorm().init(KEY, x)

    def gradient(normalize):
        return jax.grad(lambda x: (weights * jnp.sin(normalize(x))).sum())(x)

    ours = gradient(lambda x: BatchRenorm().apply(variables, x, mutable=True)[0])
    plain = gradient(lambda x: jax.nn.standardize(x, 0, epsilon=1e-3))
    np.testing.assert_allclose(ours, plain, atol=1e-4)


def test_after_its_warm_up_a_batch_is_corrected_towards_the_running_statistics():
    x = jnp.array([[0.0], [4.0]])

    def normalized(mean, var):
        running = {"mean": jnp.full((1, 1), mean), "var": jnp.full((1, 1), var), "count": 10**6}
        variables = BatchRenorm().init(KEY, x) | {"batch_stats": running}
        return BatchRenorm().apply(variables, x, mutable=True)[0].ravel()

    np.testing.assert_allclose(normalized(1.0, 1.0), [-1, 3], atol=0.01)
    np.testing.assert_allclose(normalized(0.0, 0.01), [5 - 3, 5 + 3], atol=0.01)  # Both clip.


@pytest.mark.parametrize("algo", ["td3", "crossq"])
def test_the_policy_and_the_target_move_on_every_third_batch(algo):
    algorithm = make_algorithm(SPEC, algo, policy_delay=3, tau=0.25, lr=0.1)
    params, learner, *_ = start(algorithm)
    step = jax.jit(algorithm.gradient_step)
    for number in range(1, 7):
        before, target = params.weights, learner.target
        params, learner, _, _ = step(params, learner, KEY, BATCH._replace(obs=BATCH.next_obs / 4))
        same = jax.tree.map(np.array_equal, before, params.weights)
        assert not all(jax.tree.leaves(same["critics"]))
        assert all(jax.tree.leaves(same["policy"])) == (number % 3 != 0)
        share = 0.25 * (number % 3 == 0)
        moved = algorithm.target_weights(params)
        expected = jax.tree.map(lambda a, b, share=share: a + share * (b - a), target, moved)
        chex.assert_trees_all_close(learner.target, expected, atol=1e-6)
