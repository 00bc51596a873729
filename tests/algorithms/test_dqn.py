import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms.dqn import DQN
from jaxrl.ops.distributions import RULED_OUT, EpsilonGreedy
from jaxrl.replay.sampling import ReplayBatch
from jaxrl.spaces import Box, Dict, Discrete, MultiBinary
from jaxrl.spaces.env_spec import EnvSpec
from tests.support import DISCRETE, make_algorithm, random_rollout, start


@pytest.mark.slow
@pytest.mark.parametrize(("num_envs", "gradient_steps"), [(1, 1), (7, 1), (64, 2)])
def test_the_target_changes_every_500_steps_with_any_number_of_envs(
    num_envs, gradient_steps, monkeypatch
):
    changes, update = [], DQN.gradient_step

    def noted(self, params, learner, *rest):
        result = update(self, params, learner, *rest)
        old, new = (x.target["policy"]["logits"]["bias"] for x in (learner, result[1]))
        jax.debug.callback(lambda x: changes.append(bool(x)), (old != new).any(), ordered=True)
        return result

    monkeypatch.setattr(DQN, "gradient_step", noted)
    values = {"target_period": 500, "train_freq": 4, "learning_starts": 100, "rollout_length": 3}
    algorithm = make_algorithm(
        DISCRETE, "dqn", num_envs=num_envs, gradient_steps=gradient_steps, **values
    )
    state, iterations = start(algorithm), -(-1700 // (3 * num_envs))
    rollout, learn = random_rollout(algorithm, state), jax.jit(algorithm.update)
    for _ in range(iterations):
        state = learn(state, jax.random.key(0), rollout)[0]
    jax.effects_barrier()
    assert len(changes) == (iterations * 3 * num_envs - 100) // 4 * gradient_steps
    assert list((np.flatnonzero(changes) + 1) * 4 / gradient_steps) == [500, 1000, 1500]


@pytest.mark.parametrize(("double", "later"), [(False, 7.0), (True, 5.0)])
def test_the_target_networks_value_is_that_of_its_own_best_action_or_the_networks(double, later):
    algorithm = make_algorithm(DISCRETE, "dqn", hidden=(), double=double)
    state = start(algorithm)

    def valuing(*q):
        return {
            "policy": {"logits": {"kernel": jnp.zeros((3, 4)), "bias": jnp.array(q, "float32")}}
        }

    params = state.params.with_weights(valuing(1, 2, 0, 0))
    learner = state.learner._replace(target=valuing(0, 5, 7, 0))
    one, obs = jnp.ones(1), jnp.ones((1, 3))
    batch = ReplayBatch(obs, jnp.zeros(1, int), 3 * one, one / 2, obs, one, None)
    errors = jax.jit(algorithm.gradient_step)(params, learner, None, batch)[2]
    assert errors == 3 + later / 2 - 1


def test_dueling_and_exploration_pass_over_actions_that_are_ruled_out():
    observation = Dict.of({"action_mask": MultiBinary((3,)), "x": Box((1,))})
    spec = EnvSpec(observation, Discrete(3), mask="inside")
    algorithm = make_algorithm(spec, "dqn", hidden=(), dueling=True)

    def constant(*bias):
        return {"kernel": jnp.zeros((1, len(bias))), "bias": jnp.array(bias, "float32")}

    weights = {"policy": {"logits": constant(1, 50, 3)}, "value": constant(10)}
    obs = {"action_mask": jnp.array([[1, 0, 1]]), "x": jnp.zeros((1, 1))}
    q = algorithm.apply(start(algorithm).params.with_weights(weights), obs).q
    np.testing.assert_allclose(q, [[9, RULED_OUT, 11]])
    for epsilon, probabilities in ((0.0, [0, 0, 1]), (0.2, [0.1, 0, 0.9]), (1.0, [0.5, 0, 0.5])):
        policy = EpsilonGreedy.of(q, jnp.float32(epsilon))
        np.testing.assert_allclose(jax.nn.softmax(policy.logits)[0], probabilities, atol=1e-6)
        assert policy.mode() == 2
