"""With default settings, the units of an env's actions, observations and rewards do not matter."""

import dataclasses

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.support import TWIN_CRITICS, experiment_for, twin_sizes, write_expert
from tests.units import Coins, Unit

# The steps in which each learns the task in plain units, and whether its actions are continuous.
BUDGETS = {
    ("ppo", True): 16_000,
    ("a2c", True): 150_000,
    ("trpo", True): 24_000,
    ("acer", False): 6000,
    ("dqn", False): 4000,
    ("sac", True): 2000,
    ("pqn", False): 16_000,
    ("td3", True): 3000,
    ("crossq", True): 2000,
    ("rainbow", False): 4000,
    ("flashsac", True): 2000,
}
DISCRETE = {("ppo", False): 16_000, ("a2c", False): 10_000, ("trpo", False): 24_000}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "case"),
    [
        pytest.param(seed, case, marks=pytest.mark.exhaustive if case[0] == "flashsac" else ())
        for seed, case in enumerate(BUDGETS)
    ],
    ids=str,
)
def test_each_algorithm_learns_in_random_units(seed, case):
    algo, continuous = case
    smaller = twin_sizes(algo, 64, 128) if algo in TWIN_CRITICS else {}
    assert Coins.drawn(seed, continuous).share_of_best(algo, BUDGETS[case], **smaller) >= 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", [None, 10, 11, 12])
@pytest.mark.parametrize("case", BUDGETS | DISCRETE, ids=str)
def test_any_units_take_the_steps_that_plain_ones_do(case, seed):
    algo, continuous = case
    env = Coins(continuous) if seed is None else Coins.drawn(seed, continuous)
    assert env.share_of_best(algo, (BUDGETS | DISCRETE)[case], seed or 0) >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_the_ends_of_the_range_are_learnt_and_values_are_in_the_envs_units(scale):
    unit = Unit(0.0, scale)
    env = Coins(True, False, unit, unit, unit, Unit(100 * scale, scale))
    run = jaxrl.train("ppo", env, steps=30_000, gamma=0.5, quiet=True)
    policy = jaxrl.load(run)
    obs = {"coin": np.float32([[0], [scale]]), "owed": np.float32([[scale], [scale]])}
    np.testing.assert_allclose(policy.act(obs).ravel() / scale, [0.25, 0.75], atol=0.1)
    np.testing.assert_allclose(policy.value(obs) / scale, 101 / (1 - 0.5), atol=0.5)
    assert run.summary["members"][0]["mean_return"] / scale == pytest.approx(1008, abs=2)


@dataclasses.dataclass(frozen=True)
class Targets(Coins):
    """The best action is the first of `targets` for one side of the coin, and else the second."""

    space: gymnasium.Space = None
    targets: tuple = ()

    def action_space(self, params):
        return self.space

    def step(self, key, state, action, params):
        action = action["heat"] if isinstance(action, dict) else action
        assert action.dtype == ("float32" if self.bounds.dtype.kind == "f" else "int32")
        low, high = self.targets
        within = 0.25 + 0.5 * (action - low) / (high - low)
        obs, state, _, *rest = super().step(key, state, jnp.clip(within, -1, 2), params)
        return obs, state, state[2], *rest

    def __hash__(self):
        return id(self)

    @property
    def bounds(self):
        return self.space["heat"] if isinstance(self.space, gymnasium.spaces.Dict) else self.space


def box(low, high, dtype=np.float32):
    return gymnasium.spaces.Box(low, high, (1,), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "space", "targets"),
    [
        ("ppo", gymnasium.spaces.Dict(heat=box(5, 35)), (12, 28)),
        ("ppo", box(0, 1000, np.int16), (250, 750)),
        pytest.param("ppo", box(0, np.inf), (12, 28), marks=pytest.mark.exhaustive),
        pytest.param("ppo", box(-np.inf, -5), (-28, -12), marks=pytest.mark.exhaustive),
        pytest.param("ppo", box(-1e9, 1e9), (-2, 6), marks=pytest.mark.exhaustive),
        pytest.param("sac", box(5, np.inf), (12, 28), marks=pytest.mark.exhaustive),
        pytest.param("sac", box(0, 10, np.uint8), (2, 8), marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_every_kind_of_bound_is_learnt(algo, space, targets):
    env = Targets(True, space=space, targets=targets)
    is_open = float(env.bounds.high[0]) - float(env.bounds.low[0]) > 1e6  # its scale must be found
    steps = 3000 if algo == "sac" else 200_000 if is_open else 60_000
    run = jaxrl.train(algo, env, steps=steps, quiet=True)
    for coin, target in enumerate(targets):
        action = run.policy.act({"coin": np.float32([coin]), "owed": np.float32([1])})
        assert space.contains(action)
        action = action["heat"] if isinstance(action, dict) else action
        assert action[0] == pytest.approx(target, abs=0.2 * (targets[1] - targets[0]))


@pytest.mark.slow
def test_a_clone_takes_the_experts_actions_in_the_envs_units():
    class Heater(gymnasium.Env):
        observation_space, action_space = box(0, 1e6), box(500, 3500)

        def reset(self, *, seed=None, options=None):
            return np.float32([3e4]), {}

        def step(self, action):
            return np.float32([3e4]), 0.0, False, False, {}

    coins = np.arange(200)[:, None] % 2
    expert = write_expert("expert.npz", 3e4 + 1e3 * coins, 1200.0 + 1600 * coins, 10)
    run = jaxrl.train("bc", Heater, expert=expert, steps=1024, quiet=True)
    np.testing.assert_allclose(run.policy.act([[3e4], [3.1e4]]), [[1200], [2800]], atol=60)
    tuned = jaxrl.train(
        "ppo", Heater, init_from=run, steps=8, num_envs=1, rollout_length=8, lr=1e-9, quiet=True
    )
    np.testing.assert_allclose(tuned.policy.act([[3e4]]), [[1200]], atol=200)


def test_a_wrapper_turns_the_scaling_on_and_a_tuned_env_goes_without():
    scaled = experiment_for(
        "Pendulum-v1",
        wrapper=("RescaleAction", {"min_action": np.float32(5), "max_action": np.float32(35)}),
    )
    assert scaled.env.spec.action.to_env(np.zeros(1)) == 20
    assert scaled.config.settings["normalize_reward"]
    assert not experiment_for("Pendulum-v1").env.spec.action.scaled
