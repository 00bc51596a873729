"""Tasks that a scaling can spoil in silence, each with its right result under default settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.spaces import Box, Discrete
from tests.support import TWIN_CRITICS, rows, twin_sizes

pytestmark = pytest.mark.slow
EXHAUSTIVE = pytest.mark.exhaustive
QUICK = {("td3", 500), ("ppo", 3)}


def members(run, count):
    return [jaxrl.load(run.path, member=number) for number in range(count)]


class Corridor(jaxrl.JaxEnv):
    """Each step costs 1, and a little more for moving. Chance hardly ever reaches the end."""

    observation_space, action_space, time_limit = Discrete(17), Discrete(3), 24

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, place, action):
        place = jnp.maximum(place + action - 1, 0)
        cost = 1 + 0.01 * (action != 1)
        return place, jaxrl.EnvStep(place, reward=-cost, terminated=place == 16)


def test_a_step_cost_drives_a_q_learner_to_the_end():
    run = jaxrl.train(
        "pqn", Corridor, steps=200_000, hidden=(32, 32), seeds=range(8, 12), quiet=True
    )
    for policy in members(run, 4):
        assert policy.act(np.arange(16)).tolist() == [2] * 16


class Quiz(jaxrl.JaxEnv):
    """It pays an offset, and 1 more for the right answer. After `until` steps both change."""

    observation_space, action_space = Discrete(4), Discrete(4)

    def __init__(self, offset, shift=0, until=None):
        self.offset, self.shift, self.until = offset, shift, until
        self.time_limit = None if until else 50

    def reset(self, key):
        question = jax.random.randint(key, (), 0, 4)
        return (jnp.int32(0), question), question

    def step(self, key, state, action):
        time, question = state
        is_late = time >= (self.until or 2**30)
        reward = self.offset * ~is_late + 1.0 * (action == (question + self.shift + is_late) % 4)
        _, question = self.reset(key)
        return (time + 1, question), jaxrl.EnvStep(question, reward=reward, terminated=False)


@pytest.mark.parametrize("algo", ["ppo", pytest.param("dqn", marks=EXHAUSTIVE)])
def test_a_warm_start_drops_the_old_envs_offset(algo):
    first = jaxrl.train(algo, Quiz(1000), steps=4096, quiet=True)
    run = jaxrl.train(algo, Quiz(0, 1), init_from=first.path, steps=30_000, quiet=True)
    assert run.policy.act(np.arange(4)).tolist() == [1, 2, 3, 0]
    assert float(rows(run.path / "metrics.csv")[-1]["episode_return"]) > 44


@pytest.mark.parametrize("algo", ["ppo", pytest.param("pqn", marks=EXHAUSTIVE)])
def test_an_offset_that_goes_away_during_a_run_is_dropped(algo):
    run = jaxrl.train(algo, Quiz(1000, until=300), steps=100_000, quiet=True)
    assert run.policy.act(np.arange(4)).tolist() == [1, 2, 3, 0]


class Shift(jaxrl.JaxEnv):
    """It lasts 50 steps, shows the step, and pays an offset and the action."""

    observation_space, action_space = Box((1,)), Discrete(2)

    def __init__(self, offset):
        self.offset = offset

    def reset(self, key):
        return jnp.float32(0), jnp.zeros(1)

    def step(self, key, time, action):
        time += 1
        return time, jaxrl.EnvStep(time[None], reward=self.offset + action, terminated=time == 50)


@pytest.mark.parametrize(
    ("algo", "offset"), [("ppo", 10.0), pytest.param("dqn", -1000.0, marks=EXHAUSTIVE)]
)
def test_values_in_episodes_of_one_length_are_the_true_ones(algo, offset):
    policy = jaxrl.train(algo, Shift(offset), steps=40_000, quiet=True).policy
    times = np.float32([0, 25, 49])
    expected = (offset + 1) * (1 - 0.99 ** (50 - times)) / (1 - 0.99)
    np.testing.assert_allclose(policy.value(times[:, None]), expected, rtol=0.01, atol=3)


class Orders(jaxrl.JaxEnv):
    """An order of 5 or 10 comes in 1% of the steps, and only the larger is worth taking."""

    observation_space, action_space = Box((2,)), Discrete(2)

    def reset(self, key):
        size = jax.random.choice(key, jnp.float32([0, 5, 10]), p=jnp.array([0.99, 0.005, 0.005]))
        return size, jnp.array([size, 9.81])

    def step(self, key, size, action):
        gain = jnp.where(size > 0, size - 7.5, 0)
        return size, jaxrl.EnvStep(jnp.array([size, 9.81]), reward=action * gain, terminated=True)


def test_rare_values_differ_and_a_constant_that_moves_changes_nothing():
    run = jaxrl.train("ppo", Orders, steps=60_000, seeds=range(8, 12), quiet=True)
    obs = np.float32([[5, 9.81], [10, 9.81]])
    for policy in members(run, 4):
        assert policy.act(obs).tolist() == [0, 1]
        moved = policy.probabilities(obs * [1, 1.001])
        np.testing.assert_allclose(moved, policy.probabilities(obs), atol=1e-4)


class Target(jaxrl.JaxEnv):
    observation_space = Box((1,))

    def __init__(self, low, high, best):
        self.action_space, self.best = Box.bounded((1,), low, high), best

    def reset(self, key):
        return (), jax.random.uniform(key, (1,))

    def step(self, key, state, action):
        error = abs(action[0] - self.best)
        return state, jaxrl.EnvStep(jnp.zeros(1), reward=-error, terminated=True)


@pytest.mark.parametrize(
    ("algo", "bounds", "best"),
    [
        pytest.param(algo, bounds, best, marks=() if (algo, best) in QUICK else EXHAUSTIVE)
        for algo in ("ppo", *TWIN_CRITICS)
        for bounds, best in [
            ((0, np.inf), 500),
            ((1e-6, np.inf), 3),
            ((0, 1e9), 3e8),
            ((-np.inf, np.inf), -200),
        ]
    ],
)
def test_the_best_action_is_found_whatever_the_bounds(algo, bounds, best):
    sizes = {"steps": 20_000, **twin_sizes(algo, 32, 64)}
    sizes = sizes if algo in TWIN_CRITICS else {"steps": 100_000}
    policy = jaxrl.train(algo, Target(*bounds, best), seed=8, quiet=True, **sizes).policy
    assert policy.act(np.float32([0.5]))[0] == pytest.approx(best, rel=0.2)
