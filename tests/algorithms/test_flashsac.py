"""What FlashSAC adds to CrossQ."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from tests.algorithms.test_delayed_policy import BATCH, KEY, SPEC, linear
from tests.support import SQUASHED, learn, make_algorithm, random_rollout, start


def test_every_norm_is_one_at_the_start_and_after_large_steps():
    algorithm = make_algorithm(SQUASHED, "flashsac", hidden=(8, 6), value_bins=11, lr=0.3)
    first = start(algorithm)
    last, _ = learn(algorithm, first, random_rollout(algorithm, first))
    assert last.params.weights["actor_trunk"]["expand1"]["kernel"].shape == (3, 12)
    for state in (first, last):
        bounded = {name: state.params.weights[name] for name in ("actor_trunk", "critics")}
        arrays = traverse_util.flatten_dict(bounded)
        kernels = [x for path, x in arrays.items() if path[-1] == "kernel"]
        assert len(kernels) == 3 * 6 + 2
        np.testing.assert_allclose(np.concatenate([(x**2).sum(0) for x in kernels]), 1, atol=1e-5)
        for (*layer, name), gain in arrays.items():
            if name == "scale":
                shift = arrays.get((*layer, "bias"), 0)
                assert (gain**2 + shift**2).mean() == pytest.approx(1, abs=1e-5)


def test_the_target_critics_value_the_next_step_by_the_statistics_of_both_steps():
    """The observations 0, 0, 4 and 4 become -1, -1, 1 and 1. Apart, each pair would become 0."""
    algorithm = make_algorithm(SPEC, "flashsac", hidden=(), temperature=1e-12)
    state = start(algorithm)

    def blind_to_actions(first, second):
        params = linear(state.params, [first, 0], [second, 0])
        for name in ("trunk0", "trunk1"):
            params.weights["critics"][name]["input_norm"]["scale"] = jnp.array([[1.0, 0.0]])
        return params

    size = np.sqrt(128)  # A narrow critic's last features have this norm, here in one entry.
    learner = state.learner._replace(target=algorithm.target_weights(blind_to_actions(8, 6)))
    errors = algorithm.critic_errors(blind_to_actions(3, 2), learner, BATCH, KEY).errors
    targets = np.array([1 + 0.5 * 6 * size, 2])
    np.testing.assert_allclose(errors, [-3 * size - targets, -2 * size - targets], atol=1e-3)


@pytest.mark.parametrize(("algo", "target"), [("crossq", -2), ("flashsac", -0.9564)])
def test_the_temperature_aims_at_an_entropy_for_each_entry_of_the_action(algo, target):
    """FlashSAC's is that of two Gaussians with a deviation of 0.15."""
    batch = jax.tree.map(lambda x: jnp.tile(x, 3) if x.ndim == 2 else x, BATCH)
    batch = batch._replace(action=batch.action[:, :2])

    def slope(**values):
        algorithm = make_algorithm(SQUASHED, algo, **values)
        return jax.grad(algorithm.policy_loss, 1)(start(algorithm).params, 0.0, batch, KEY)

    assert slope(target_entropy=0.0) - slope() == pytest.approx(target, abs=1e-3)
