import jax
import numpy as np
import pytest

from jaxrl.reports import random_policy
from jaxrl.spaces import Box, Dict, Discrete, MultiDiscrete, StructuredAction
from jaxrl.spaces.env_spec import EnvSpec
from tests import probes


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 5 * (1 - 1 / 2)),
        ({"continuous": True}, 5 * (1 - (1 / 3 + 1 / 4))),  # E (a - 0.5)² for a in [-1, 1]
    ],
)
def test_the_return_is_that_of_uniform_actions_in_the_env_of_evaluations(
    backend, options, expected
):
    config = {"env": probes.ID, "backend": backend, "env_kwargs": options}
    config |= {"eval_env_kwargs": {"cost": 1.0}, "action_bound": "tanh"}
    assert random_policy.mean_return(config, False) == pytest.approx(expected, abs=0.35)


def draw(action, mask, **more):
    spec = EnvSpec(Box((1,)), action, mask="inside", **more)
    keys = jax.random.split(jax.random.key(0), 200)
    obs = {"action_mask": np.array(mask)}
    return jax.jit(jax.vmap(lambda key: random_policy.random_action(spec, key, obs)))(keys)


def test_each_player_and_each_part_keeps_to_its_mask():
    space = Dict.of({"a": Discrete(3), "b": MultiDiscrete.of([2, 2])})
    found = draw(space, [[1, 0, 1, 0, 1, 1, 1], [0, 1, 0, 1, 0, 1, 0]], players=("x", "y"))
    by_player = np.concatenate([found["a"][..., None], found["b"]], -1).transpose(1, 2, 0)
    assert [[set(x) for x in player] for player in by_player] == [
        [{0, 2}, {1}, {0, 1}],
        [{1}, {0}, {0}],
    ]


def test_a_structured_actions_mask_is_for_its_functions():
    parts = (("amount", Discrete(3)), ("function", Discrete(2)))
    found = draw(StructuredAction(parts, ((), ("amount",)), ()), [0, 1])
    assert (set(found["function"].tolist()), set(found["amount"].tolist())) == ({1}, {0, 1, 2})
