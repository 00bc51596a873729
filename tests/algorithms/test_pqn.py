import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import DISCRETE, learn, make_algorithm, random_rollout, start


# Q is always (1, 4, 0, 0), gamma and lambda are 1/2, and the rewards are 2, 6 and 2. So a return is
# R[t] = r[t] + (4 + R[t+1]) / 4, and the last is 2 + 4 / 2, or 2 if the episode terminates.
@pytest.mark.parametrize(
    ("ending", "returns"),
    [("first", [5, 8, 4]), ("truncated", [5, 8, 4]), ("terminated", [4.875, 7.5, 2])],
)
def test_the_loss_is_that_of_returns_worked_out_by_hand(ending, returns):
    sizes = {"num_envs": 1, "rollout_length": 3, "epochs": 1, "minibatches": 1}
    algorithm = make_algorithm(DISCRETE, "pqn", gamma=0.5, gae_lambda=0.5, **sizes)
    state = start(algorithm)
    weights = jax.tree.map(jnp.zeros_like, state.params.weights)
    weights["policy"]["logits"]["bias"] = jnp.array([1.0, 4.0, 0.0, 0.0])
    state = state._replace(params=state.params.with_weights(weights))

    rollout = random_rollout(algorithm, state, ends=0.0)
    flag = {ending: jnp.array([[False], [False], [False], [ending != "first"]])}
    steps = rollout.steps._replace(reward=jnp.array([[0.0], [2.0], [6.0], [2.0]]), **flag)
    rollout = rollout._replace(steps=steps, action=jnp.array([[0], [1], [2]]))
    _, metrics = learn(algorithm, state, rollout)
    errors = np.subtract([1, 4, 0], returns)
    assert metrics["value_loss"] == pytest.approx(np.mean(errors**2) / 2)
