"""On any drawn task, the defaults do as well as the unscaled algorithm does in clean units."""

import numpy as np
import pytest

import jaxrl
from tests.drawn_tasks import Task
from tests.support import TWIN_CRITICS, twin_sizes

UNSCALED = {"normalize_obs": False, "normalize_reward": False, "center_rewards": False}
# The budget of each, and whether its actions are continuous.
BUDGETS = {
    ("ppo", False): 60_000,
    ("ppo", True): 100_000,
    ("a2c", False): 60_000,
    ("a2c", True): 150_000,
    ("trpo", False): 60_000,
    ("trpo", True): 100_000,
    ("acer", False): 30_000,
    ("dqn", False): 30_000,
    ("pqn", False): 200_000,
    ("sac", True): 10_000,
    ("td3", True): 10_000,
    ("crossq", True): 10_000,
    ("rainbow", False): 30_000,
    ("flashsac", True): 10_000,
}
TOLERANCE = 0.1
KNOWN_FAULTS = {
    (("trpo", True), 1): "TRPO reaches 0.6 of the best return, and 0.94 if it is told the bounds.",
    (("flashsac", True), 3): "So narrow a FlashSAC takes two rare cues for one, in any units.",
}


def shares_of_best(algo, task, seeds, **settings):
    if algo in TWIN_CRITICS:
        settings |= twin_sizes(algo, 32, 64)
    # A missing bound gives no scale, and finding one of up to 1,000 takes steps of its own.
    steps = BUDGETS[algo, task.continuous] * (3 if task.open_bounds else 1)
    run = jaxrl.train(algo, task.__call__, steps=steps, seeds=seeds, quiet=True, **settings)
    return [task.share_of_best(jaxrl.load(run.path, member=n)) for n in range(len(seeds))]


def assert_scaling_costs_nothing(algo, task, seed):
    """A first run near the best return settles it. Otherwise 3 seeds are compared, or else 9."""
    if shares_of_best(algo, task, [seed])[0] >= 1 - TOLERANCE:
        return
    ours, clean = [], []
    unscaled = UNSCALED.copy()
    if algo in ("rainbow", "flashsac"):  # Their bins have a scale of rewards in any case.
        del unscaled["normalize_reward"]
    for seeds in (range(seed, seed + 3), range(seed + 3, seed + 9)):
        ours += shares_of_best(algo, task, seeds)
        clean += shares_of_best(algo, task.in_clean_units(), seeds, **unscaled)
        if np.mean(ours) >= np.mean(clean) - TOLERANCE:
            return
    pytest.fail(f"{np.round(ours, 2)} against {np.round(clean, 2)} on {task}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "continuous", "seed"), [("pqn", False, 2), ("ppo", False, 1), ("td3", True, 7)]
)
def test_a_few_tasks(algo, continuous, seed):
    assert_scaling_costs_nothing(algo, Task.drawn(seed, continuous), seed)


@pytest.mark.exhaustive(minutes=1)
@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("case", BUDGETS, ids=lambda x: f"{x[0]}-{'box' if x[1] else 'discrete'}")
def test_every_kind_of_task_with_every_algorithm(case, number, request):
    if reason := KNOWN_FAULTS.get((case, number)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=pytest.fail.Exception))
    seed = 6 * (2 + list(BUDGETS).index(case)) + number
    assert_scaling_costs_nothing(case[0], Task.drawn(seed, case[1]), seed)
