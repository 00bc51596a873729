import dataclasses

import chex
import jax
import pytest

from jaxrl.spaces import Box
from tests.support import SQUASHED, learn, make_algorithm, random_rollout, start


@pytest.mark.slow
@pytest.mark.parametrize(("target_entropy", "sign"), [(-5.0, -1), (5.0, 1)])
def test_the_temperature_moves_the_entropy_towards_its_target(target_entropy, sign):
    algorithm = make_algorithm(SQUASHED, "sac", target_entropy=target_entropy)
    state = start(algorithm)
    _, metrics = learn(algorithm, state, random_rollout(algorithm, state))
    assert sign * (metrics["temperature"] - 1) > 1e-3


@pytest.mark.slow
def test_the_units_of_the_actions_change_nothing_and_the_targets_trail_the_critics():
    wide = dataclasses.replace(Box.bounded((2,), [0, -7], [100, 7]), squashed=True)
    results = []
    for spec, aim in ((SQUASHED, None), (dataclasses.replace(SQUASHED, action=wide), -2.0)):
        algorithm = make_algorithm(spec, "sac", target_entropy=aim, train_freq=32, tau=0.25, lr=0.1)
        state = start(algorithm)
        results.append(learn(algorithm, state, random_rollout(algorithm, state)))
    chex.assert_trees_all_close(*results, atol=1e-4)
    old, new = (x.params.weights["critics"] for x in (state, results[1][0]))
    expected = jax.tree.map(lambda a, b: 0.75 * a + 0.25 * b, old, new)
    chex.assert_trees_all_close(results[1][0].learner.target, {"critics": expected}, atol=1e-6)
