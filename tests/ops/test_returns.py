import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.core.convention import first_timestep
from jaxrl.ops import returns
from tests.support import random_steps

SEEDS, RATES = st.integers(0, 2**31), st.floats(0, 1, width=32)


@given(SEEDS, RATES, RATES)
def test_gae_is_the_discounted_sum_of_errors_within_an_episode(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    steps, values = random_steps(rng, 12, 3, ends=0.4), rng.normal(size=(13, 3)).astype("float32")
    expected = np.zeros((12, 3))
    for t, n in np.ndindex(12, 3):
        for k in range(t, 12):
            if steps.last[k, n]:
                break
            future = 0 if steps.terminated[k + 1, n] else gamma * values[k + 1, n]
            expected[t, n] += (gamma * lam) ** (k - t) * (
                steps.reward[k + 1, n] + future - values[k, n]
            )
    actual = returns.gae(returns.transitions(steps, gamma), values, lam)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_time_limit_bootstraps_from_the_final_observation_and_a_terminal_does_not():
    no, yes = False, True  # envs: truncated, terminated, both
    steps = first_timestep(None, np.zeros((3, 3), np.float32))._replace(
        truncated=np.array([[no] * 3, [yes, no, yes], [no] * 3]),
        terminated=np.array([[no] * 3, [no, yes, yes], [no] * 3]),
    )
    values = np.array([[0.0] * 3, [10.0] * 3, [0.0] * 3], np.float32)
    advantage = returns.gae(returns.transitions(steps, 0.9), values, 0.95)
    np.testing.assert_allclose(advantage, [[9, 0, 0], [0, 0, 0]], atol=1e-6)


@pytest.mark.slow
@given(SEEDS, RATES)
def test_past_returns_restart_with_each_episode_and_carry_over_rollouts(seed, gamma):
    steps = random_steps(np.random.default_rng(seed), 12, 3, ends=0.4)
    transitions = returns.transitions(steps, gamma)
    carried, early = returns.past_returns(
        transitions._make(x[:6] for x in transitions), np.zeros(3, "float32")
    )
    actual = np.concatenate(
        [early, returns.past_returns(transitions._make(x[6:] for x in transitions), carried)[1]]
    )
    for n in range(3):
        total = 0.0
        for t in range(12):
            total = 0.0 if steps.last[t, n] else gamma * total + steps.reward[t + 1, n]
            assert abs(actual[t, n] - total) < 1e-5


@given(SEEDS, RATES)
def test_retrace_is_the_recursion_of_acers_algorithm_2(seed, gamma):
    rng = np.random.default_rng(seed)
    steps, values = random_steps(rng, 12, 3, ends=0.4), rng.normal(size=(13, 3)).astype("float32")
    q, ratio = rng.normal(size=(12, 3)), rng.exponential(size=(12, 3))
    expected = q.copy()
    for n in range(3):
        next_return = values[12, n]
        for t in reversed(range(12)):
            if steps.last[t + 1, n]:
                next_return = 0 if steps.terminated[t + 1, n] else values[t + 1, n]
            if not steps.last[t, n]:
                expected[t, n] = steps.reward[t + 1, n] + gamma * next_return
                next_return = min(1, ratio[t, n]) * (expected[t, n] - q[t, n]) + values[t, n]
    actual = returns.retrace(returns.transitions(steps, gamma), q, values, ratio)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(SEEDS, RATES, st.integers(1, 5))
def test_n_step_returns_stop_at_an_episodes_end(seed, gamma, length):
    steps = random_steps(np.random.default_rng(seed), length, 8, ends=0.4)
    actual = np.transpose(returns.n_step(returns.transitions(steps, gamma)))
    for n in range(8):
        end = next(t for t in range(length + 1) if t == length or steps.last[t, n])
        reward = sum(gamma**t * steps.reward[t + 1, n] for t in range(end))
        discount = 0 if steps.terminated[end, n] else gamma**end
        np.testing.assert_allclose(actual[n], [reward, discount, end], atol=1e-5)
