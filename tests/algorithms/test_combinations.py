"""An algorithm that needs one Discrete action trains on the combinations of several entries."""

import itertools

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.choice import AlgorithmChoice
from jaxrl.cli import main
from jaxrl.core.combinations import Combinations
from jaxrl.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from jaxrl.spaces.env_spec import EnvSpec
from tests import toys
from tests.exporting.playing import Player, returns_of
from tests.support import learn, make_algorithm, random_rollout, start

PARTS = Dict.of({"a": Discrete(3, -1), "b": MultiDiscrete.of([[2], [4]]), "c": MultiBinary((2,))})
COUNTS = (3, 2, 4, 2, 2)


def entries(action):
    return np.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(action)], 1)


def test_every_combination_has_one_number_and_is_allowed_if_all_its_entries_are():
    space = Combinations(96, space=PARTS)
    actions = space.action(jnp.arange(96))
    assert entries(actions).tolist() == list(map(list, itertools.product(*map(range, COUNTS))))
    np.testing.assert_array_equal(space.number(actions), np.arange(96))
    nothing = [0, 0]
    mask = np.array([[1, 0, 1, *nothing, 0, 0, 1, 0, 0, 1, 1, 1]], bool)
    allowed = entries(actions)[np.asarray(space.allowed(mask))[0]]
    assert list(map(tuple, allowed)) == list(itertools.product((0, 2), (0, 1), (2,), (1,), (0, 1)))


@pytest.mark.parametrize("algo", ["dqn", "pqn", "acer"])
def test_it_learns_exactly_as_on_one_discrete_action(algo):
    results = []
    for action in (PARTS, Discrete(96)):
        algorithm = make_algorithm(EnvSpec(Box((3,)), action), algo)
        state = start(algorithm)
        rollout = random_rollout(algorithm, state)
        results.append((rollout.action, learn(algorithm, state, rollout)[0].params))
    (parts, ours), (numbers, theirs) = results
    np.testing.assert_array_equal(Combinations(96, space=PARTS).number(parts), numbers)
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("algo", ["dqn", "pqn", "acer"])
def test_too_many_combinations_are_refused_with_the_limit(algo):
    choice = AlgorithmChoice.load(algo)
    choice.check_spaces(EnvSpec(Box((3,)), MultiBinary((12,))))
    for action in (MultiDiscrete.of([17, 241]), MultiBinary((1000, 1000))):
        with pytest.raises(
            jaxrl.UsageError, match=r"at most 4,096 .* ppo, a2c, trpo, bc, gail, distill\.$"
        ):
            choice.check_spaces(EnvSpec(Box((3,)), action))


class Regression(jaxrl.OffPolicyAlgorithm):
    """A user's Q-learner, written for one Discrete action."""

    def exploration(self):
        return {"epsilon": 1.0}

    def loss(self, params, target_params, batch, key):
        taken = jax.nn.one_hot(batch.action, self.context.spec.action.n, dtype=bool)
        q = jnp.where(taken, self.apply(params, batch.obs).q, 0).sum(-1)
        return jnp.square(q - batch.reward), {}


@pytest.mark.slow
def test_a_users_q_learner_finds_the_best_action_and_keeps_the_envs_form_everywhere():
    sizes = {"num_envs": 4, "hidden": 32, "learning_starts": 100, "train_freq": 2, "lr": 0.01}
    run = jaxrl.train(Regression, "tests.toys:Dials", steps=2000, quiet=True, **sizes)
    assert jaxrl.evaluate(run.path, trust=True, episodes=8).returns == pytest.approx([10] * 8)

    policy = jaxrl.load(run.path)  # This needs no code of the user's.
    mask = [0, 1, 1, 1, 1]
    action = policy.act([3, 1], mask=mask)
    assert toys.Dials.action_space.contains(action)
    assert action.tolist() == [3, 1]
    every = np.array(list(itertools.product((1, 2, 3), (0, 1))))
    log_prob = policy.log_prob(np.tile([3, 1], (6, 1)), every, mask=np.tile(mask, (6, 1)))
    np.testing.assert_allclose(np.exp(log_prob), [0, 0, 0.25, 0.25, 0.25, 0.25], atol=1e-6)

    player = Player(jaxrl.export(run.path, "policy.onnx"))
    assert player([3, 1], mask=mask).tolist() == [3, 1]
    assert returns_of(player, gymnasium.Wrapper(toys.Dials()), 2) == [10, 10]

    main(["record", str(run.path), "--trust", "--dataset", "expert.npz", "--episodes", "1"])
    with np.load("expert.npz") as dataset:
        np.testing.assert_array_equal(dataset["actions"], dataset["observations.observation"][:10])
    assert jaxrl.resume(run.path, algo=Regression, trust=True, steps=2100, quiet=True).policy
