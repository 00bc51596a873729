import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.networks import recurrent
from tests.support import DISCRETE, ROOT, learn, make_algorithm, random_rollout, start

KINDS = ["lstm", "ln-lstm", "gru"]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def standard(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def by_hand(kind, weights, rows, firsts):
    outputs = []
    for x, first in zip(rows, firsts, strict=True):
        if first:
            h = c = np.zeros(3)
        given, recalled = x @ weights["input"]["kernel"], h @ weights["kernel"]
        if kind == "gru":
            (z, r, n), (hz, hr, hn) = given.reshape(3, -1), recalled.reshape(3, -1)
            h = sigmoid(z + hz + 1) * h + sigmoid(-z - hz - 1) * np.tanh(n + sigmoid(r + hr) * hn)
        else:
            norm = standard if kind == "ln-lstm" else np.asarray
            i, f, o, g = (norm(given) + norm(recalled)).reshape(4, -1)
            c = sigmoid(f + 1) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(norm(c))
        outputs.append(h)
    return outputs


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_core_follows_its_equations_and_its_fast_gradient_is_the_plain_one(kind):
    x = jax.random.normal(jax.random.key(0), (12, 2))
    first = jnp.array([[1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 0, 1]], bool)
    carry = jax.tree.map(lambda x: jnp.ones((2, 3)), recurrent.initial_carry(kind, 3))
    plain, fast = (recurrent.Core(kind, 3, own_gradient) for own_gradient in (False, True))
    variables = plain.init(jax.random.key(1), carry, x, first)
    expected = by_hand(kind, variables["params"], x, first.ravel())
    np.testing.assert_allclose(plain.apply(variables, carry, x, first)[1], expected, atol=1e-4)

    def gradient(core):
        def loss(variables, x):
            return jnp.sin(3 * core.apply(variables, carry, x, first.at[0, 0].set(False))[1]).sum()

        return jax.jit(jax.grad(loss, (0, 1)))(variables, x)

    chex.assert_trees_all_close(gradient(fast), gradient(plain), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("core", "length"), [("lstm", 8), ("ln-lstm", 4), ("gru", 2)])
def test_learning_replays_the_carries_that_acting_saw(core, length):
    sizes = {"core_size": 8, "sequence_length": length, "minibatches": 2}
    agent = make_algorithm(DISCRETE, core=core, lr=1e-20, **sizes)
    state = start(agent)
    state = state._replace(params=jax.tree.map(lambda x: 5 * x, state.params))  # a sharp policy
    rollout = random_rollout(agent, state)
    assert rollout.steps.first[1:-1].any()
    assert learn(agent, state, rollout)[1]["approx_kl"] < 1e-8
    forgetful = rollout._replace(steps=rollout.steps._replace(first=rollout.steps.first | True))
    assert learn(agent, state, forgetful)[1]["approx_kl"] > 1e-5


def test_a_sequence_length_that_does_not_fit_is_named():
    assert make_algorithm(DISCRETE, core="gru", minibatches=8).epochs.sizes.sequence_length == 4
    with pytest.raises(jaxrl.UsageError, match=r"sequence_length = 3 .* Set it to 8"):
        make_algorithm(DISCRETE, core="gru", sequence_length=3)


@pytest.mark.exhaustive
def test_first_starts_single_envs_of_a_batch_anew():
    policy = jaxrl.train("ppo", "CartPole-v1", core="gru", steps=512, quiet=True).policy
    obs = np.ones((2, 4))
    fresh = policy.step(obs)[1]
    later = policy.step(obs, fresh, first=np.array([True, False]))[1]
    same = jax.tree.map(
        lambda a, b: np.isclose(a, b).all(1).tolist(), fresh.recurrent, later.recurrent
    )
    assert same["actor"] == ([True, False],)
    with pytest.raises(jaxrl.UsageError, match="carry is not one of a batch"):
        policy.step(np.ones((3, 4)), later)


@pytest.mark.exhaustive
@pytest.mark.parametrize("core", [*KINDS, None])
def test_a_core_recalls_a_cue_that_a_feed_forward_network_cannot(core):
    env = f"{ROOT / 'benchmarks/tasks.py'}:Recall"
    # PPO can lose a cue again as it trains on, and rounding decides whether it does.
    until = {"steps": 60_000, "stop_return": 0.95, "eval_episodes": 200}
    run = jaxrl.train("ppo", env, core=core, seed=5, quiet=True, **until)
    mean = jaxrl.evaluate(run, episodes=200).mean
    assert mean > 0.9 if core else mean < 0.35
