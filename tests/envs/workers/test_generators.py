"""Envs that draw from Python's and NumPy's global generators."""

import random

import numpy as np
import pytest

import jaxrl
from jaxrl.envs.workers import generators
from tests import toys, trivial
from tests.envs.stepping import running, timesteps_of
from tests.support import sha

as_built_in = trivial.as_built_in


class Lottery(toys.Global):
    def __init__(self):
        super().__init__()
        self.prize = random.random()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.prize + np.random.normal(), *rest  # noqa: NPY002


def draws():
    return random.gauss(), np.random.normal()  # noqa: NPY002


@pytest.mark.slow
def test_one_seed_gives_one_run_and_the_caller_keeps_its_generators():
    generators.seed(1)
    expected = [draws(), draws()]
    generators.seed(1)
    assert draws() == expected[0]  # both now hold half of a pair of normal values
    run = trivial.train(Lottery, seeds="0:2")
    returns = jaxrl.evaluate(run, episodes=2).returns
    assert draws() == expected[1]

    evaluated = trivial.train(Lottery, seeds="0:2", eval_every=64, eval_episodes=2)
    assert [sha(evaluated, n) for n in (0, 1)] == [sha(run, n) for n in (0, 1)]
    assert jaxrl.evaluate(run, episodes=2).returns == returns
    assert jaxrl.evaluate(run, episodes=2, seed=1).returns != returns


def test_one_worker_draws_what_the_main_process_does():
    here, there = (timesteps_of(toys.Global, [0] * 3, 2, workers=n).obs for n in (0, 1))
    np.testing.assert_array_equal(here, there)


@pytest.mark.parametrize("groups", [1, 2])
def test_consecutive_steps_copy_no_state(groups, monkeypatch):
    copies = []
    getstate = random.getstate
    monkeypatch.setattr(random, "getstate", lambda: copies.append(1) or getstate())
    with running(Lottery, 2, env_groups=groups) as (started, _, _):
        copies.clear()
        for group in list(range(groups)) * 5:
            started.send(group, np.zeros(2 // groups, int))
            started.recv(group)
        assert len(copies) <= 1
