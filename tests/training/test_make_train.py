import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.support import SMALL, train


@pytest.mark.slow
def test_vmapped_keys_train_what_lone_runs_with_those_seeds_train():
    keys = jnp.stack([jax.random.key(3), jax.random.key(4)])
    trained = jax.vmap(jaxrl.make_train("ppo", "CartPole-v1", 256, **SMALL))(keys)
    assert trained.curve.shape == (2, 4)
    assert not trained.diverged.any()
    second, lone = jax.tree.map(lambda x: x[1], trained), train(seed=4)
    chex.assert_trees_all_close(second.policy.params, lone.policy.params, atol=1e-5, rtol=1e-4)
    assert second.mean_return == pytest.approx(lone.summary["members"][0]["mean_return"])
    assert jaxrl.evaluate(second.policy, episodes=2).mean > 0


@pytest.mark.slow
def test_float_settings_can_be_swept_and_a_diverged_member_spares_the_rest():
    def with_rate(lr):
        values = {**SMALL, "lr": lr, "entropy_coef": lr}
        return jaxrl.make_train("ppo", "Pendulum-v1", 128, **values)(jax.random.PRNGKey(0))

    trained = jax.vmap(with_rate)(jnp.array([1e-4, 1e-2, jnp.inf]))
    assert trained.diverged.tolist() == [False, False, True]
    values = jax.vmap(lambda policy: policy.value(jnp.ones(3)))(trained.policy)
    assert np.isfinite(values).all()
    assert len(set(values.tolist())) == 3


@pytest.mark.parametrize(
    ("env", "values", "message"),
    [
        ("Pong-v5", {}, "needs jaxrl.train"),
        ("CartPole-v1", {"seed": 1}, "seed would have no effect"),
    ],
)
def test_what_it_cannot_do_is_refused(env, values, message):
    with pytest.raises(jaxrl.UsageError, match=message):
        jaxrl.make_train("ppo", env, 1000, **values)
