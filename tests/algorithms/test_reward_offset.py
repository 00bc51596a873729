import jax
import numpy as np
import pytest

from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.core.convention import first_timestep, next_timestep
from jaxrl.ops.returns import transitions
from tests.support import DISCRETE, train
from tests.units import Coins, Unit


def steps_of(rewards, lengths, terminates=True):
    """Each env's episodes have one of the `lengths`."""
    zero = np.zeros(len(lengths), np.float32)
    rows = [first_timestep(zero, zero)]
    for reward in np.float32(rewards):
        over = rows[-1].length + 1 == lengths
        ends = over & terminates, over & (not terminates)
        rows.append(
            next_timestep(
                rows[-1], zero, zero + reward, *ends, episode_over=True, clip_rewards=False
            )
        )
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def statistics_of(*rollouts):
    statistics = Normalizer(normalize_reward=True, center_rewards=True).init(DISCRETE, bool, False)
    for steps in rollouts:
        statistics, _ = statistics.update_reward_stats(steps, 0.5, np.zeros(2, np.float32))
    return statistics


@pytest.mark.parametrize(
    ("rewards", "lengths", "terminates", "offset"),
    [
        ([1000, 1002, 0], [2, 2], True, 1001),
        ([-1000, -1002, -1001], [3, 99], False, -1001),
        ([1000, 1002, 1001], [2, 3], True, 0),  # it is a reward for staying alive
        ([1000.1, 1000.1, 1000.1], [3, 3], True, 0),
        ([0, 2, 1], [3, 3], True, 0),
    ],
)
def test_only_a_large_and_harmless_offset_is_subtracted(rewards, lengths, terminates, offset):
    assert statistics_of(steps_of(rewards, lengths, terminates)).offset.per_step == offset


def test_an_early_termination_puts_it_back_with_the_scale_that_goes_with_it():
    even, uneven = steps_of([1000, 1002], [2, 2]), steps_of([1000, 1002], [1, 2])
    moves = transitions(uneven, 0.5)
    assert statistics_of(even, uneven, even).offset.per_step == 0
    np.testing.assert_array_equal(
        *(x.scaled(moves).reward for x in (statistics_of(even, uneven), statistics_of(uneven)))
    )


@pytest.mark.parametrize(("terminates", "horizon"), [(False, 2), (True, (1 + 1.5) / 2)])
def test_a_value_gets_it_back_for_the_steps_that_are_left(terminates, horizon):
    statistics = statistics_of(steps_of([1000, 1002], [2, 2], terminates))
    assert statistics.unscaled(0.0) == pytest.approx(1001 * horizon)


@pytest.mark.slow
def test_each_reward_of_an_n_step_target_loses_it():
    env = Coins(False, reward=Unit(1000.0))
    sizes = {"steps": 6000, "hidden": 32, "target_period": 100, "train_freq": 2}
    policy = train(env, "dqn", n_step=3, gamma=0.5, **sizes).policy
    assert policy.value({"coin": [1.0], "owed": [1.0]}) == pytest.approx(2002, abs=0.5)
