import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.i2a import imagination
from jaxrl.networks import inputs
from jaxrl.spaces import Box, Dict, Discrete
from jaxrl.spaces.env_spec import EnvSpec
from tests.support import (
    DISCRETE,
    IMAGES,
    ROOT,
    learn,
    make_algorithm,
    random_rollout,
    rows,
    start,
    train,
)

SIZES = {"imagination_depth": 2, "imagination_size": 4, "model_channels": 8}


def weights(params):
    return params.constants["imagination"]["side"]["weights"]


@pytest.mark.slow
def test_the_errors_are_those_before_the_step_and_the_first_ratio_is_one():
    algorithm = make_algorithm(DISCRETE, "i2a", learner="ppo", epochs=1, minibatches=1, **SIZES)
    state = start(algorithm)
    rollout = random_rollout(algorithm, state)
    metrics, obs = learn(algorithm, state, rollout)[1], np.array(rollout.steps.obs)
    valid, model = (
        ~rollout.steps.last[:-1],
        algorithm.imagination.model(algorithm.actor.network.config),
    )
    own = {"params": weights(state.learner.params)["model"]}
    guess = jax.jit(model.apply)(own, obs[:-1][valid][:, None, None], rollout.action[valid]).frame
    expected = [np.square(x - obs[1:][valid]).mean() for x in (guess[:, 0, 0], obs[:-1][valid])]
    np.testing.assert_allclose(
        [metrics[f"{x}_frame_error"] for x in ("model", "copy")], expected, 1e-5
    )
    assert metrics["approx_kl"] < 1e-9


def test_a_prediction_depends_on_the_patches_around_it_and_keeps_the_frames_shape():
    algorithm = make_algorithm(IMAGES, "i2a", **SIZES)
    frame = imagination.as_frame(IMAGES, inputs.blank(IMAGES))
    model, action = algorithm.imagination.model(algorithm.actor.network.config), np.zeros(1, int)
    own = jax.jit(model.init)(jax.random.key(0), frame, action)
    own["params"]["inject"] = jax.tree.map(np.zeros_like, own["params"]["inject"])
    guess = jax.jit(model.apply)(own, frame.at[0, 17, 38, 0].set(1), action)
    assert (guess.frame.shape, guess.code.shape) == ((1, 36, 40, 2), (1, 9, 10, 8))
    moved = np.argwhere(guess.frame[0].any(-1))
    assert (moved.min(0).tolist(), moved.max(0).tolist()) == ([12, 32], [23, 39])


@pytest.mark.exhaustive
def test_a_model_is_learnt_and_another_run_keeps_it_frozen():
    values = SIZES | {"model_lr": 0.01, "model_batch_size": 16, "log_every": 1024}
    first = train("Catch-bsuite", "i2a", steps=8192, out="first", image_layout="hw", **values)
    again = {"model_from": "first", "seeds": "1:3", "steps": 1024, "imagination_input": "frames"}
    second = train("Catch-bsuite", "i2a", image_layout="hw", **values | again)
    for run in (first, second):
        last = {name: float(x) for name, x in rows(run.path / "metrics.csv")[-1].items()}
        assert last["model_frame_error"] < last["copy_frame_error"] / 4
        assert last["distillation_kl"] < 0.05
    ours, its = (weights(jaxrl.load(run).params) for run in (second, first))
    chex.assert_trees_all_equal(ours["model"], its["model"])

    with pytest.raises(jaxrl.UsageError, match=r"model_from: .*made with model_channels = 8"):
        train("Catch-bsuite", "i2a", image_layout="hw", **values | again | {"model_channels": 4})
    with pytest.raises(jaxrl.UsageError, match="model_from: the env has"):
        train("CartPole-v1", "i2a", model_from="first")
    first.path.rename("elsewhere")
    assert jaxrl.resume(second, steps=1088, quiet=True).summary["steps"] == 1088


@pytest.mark.parametrize(
    ("path", "message"),
    [("nowhere", "no policy at"), (ROOT / "tests/storage/samples/v1", "of ppo")],
)
def test_a_model_that_is_not_there_is_named(path, message):
    with pytest.raises(jaxrl.UsageError, match=f"model_from: .*{message}"):
        train(algo="i2a", model_from=path)


def test_an_observation_that_is_too_large_for_the_model_is_refused():
    spec = EnvSpec(Dict.of({"camera": IMAGES.observation, "speed": Box((1,))}), Discrete(2))
    with pytest.raises(jaxrl.UsageError, match="one image, or else up to 2,048 numbers"):
        make_algorithm(spec, "i2a")
