import types

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import MirrorSymmetry
from jaxrl.core.context import AlgorithmContext
from jaxrl.errors import UsageError
from jaxrl.networks import Outputs
from jaxrl.ops.distributions import Gaussian
from jaxrl.spaces import Box, Discrete
from jaxrl.spaces.env_spec import EnvSpec


class Swapped(MirrorSymmetry):
    def mirror_observation(self, obs):
        return obs[:, ::-1]

    def mirror_action(self, action):
        return -action[:, ::-1]


def term_on(action_space):
    def apply(obs):
        return Outputs(Gaussian(obs * jnp.array([[1.0, -2.0]]), jnp.zeros(2)), None)

    context = AlgorithmContext(EnvSpec(Box((2,)), action_space), "cpu")
    batch = types.SimpleNamespace(obs=jnp.array([[1.0, 3.0], [0.0, 0.0]]))
    return Swapped(coef=0.5, context=context)({}, {}, apply(batch.obs), batch, apply)


def test_the_loss_is_the_mean_squared_gap_to_the_mirrored_action():
    """The action [1, -6] is mirrored to [6, -1], and the action in the mirror is [3, -2]."""
    loss, metrics = term_on(Box((2,)))
    np.testing.assert_allclose([loss, metrics["asymmetry"]], [[2.5, 0], [5, 0]])


def test_discrete_actions_are_refused():
    with pytest.raises(UsageError, match="Swapped needs actions that are all continuous"):
        term_on(Discrete(2))


class Pendulum(MirrorSymmetry):
    def mirror_observation(self, obs):
        return obs * jnp.array([[1, -1, -1]])

    def mirror_action(self, action):
        return -action


@pytest.mark.exhaustive(minutes=1)
@pytest.mark.parametrize(("algo", "steps"), [("ppo", 20_000), ("sac", 2500)])
def test_training_with_it_gives_a_more_symmetric_policy(algo, steps):
    sweep = {"pendulum_coef": [0, 10]}
    run = jaxrl.train(
        algo, "Pendulum-v1", steps=steps, loss_terms=[Pendulum], sweep=sweep, quiet=True
    )
    angle, speed = np.random.default_rng(0).uniform(-3, 3, (2, 256))
    obs = np.stack([np.cos(angle), np.sin(angle), speed], 1)
    policies = (jaxrl.load(run, member=member) for member in range(2))
    plain, symmetric = (np.abs(x.act(obs) + x.act(obs * [1, -1, -1])).mean() for x in policies)
    assert symmetric < plain / 3
