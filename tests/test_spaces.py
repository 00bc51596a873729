"""Generated spaces, and the reading of images."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces as gym
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl import spaces
from jaxrl.networks.inputs import as_floats, channels_last
from jaxrl.spaces import Box, convert
from jaxrl.spaces.preprocessing import Preprocessing
from tests import toys
from tests.support import train

SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
STARTS = st.integers(-3, 3)
CHOICES = st.one_of(
    st.builds(gym.Discrete, st.integers(1, 5), start=STARTS),
    st.builds(
        lambda shape, start: gym.MultiDiscrete(
            2 + np.arange(np.prod(shape)).reshape(shape), start=np.full(shape, start)
        ),
        SHAPES,
        STARTS,
    ),
    st.builds(gym.MultiBinary, SHAPES),
)
BOXES = st.builds(
    lambda low, width, shape, dtype: gym.Box(dtype(low), dtype(low + width), shape, dtype),
    st.sampled_from([-7.1, -0.1, 0.3]),
    st.sampled_from([1.1, 2.3]),
    SHAPES | st.just(()),
    st.sampled_from([np.float32, np.float64, np.int64]),
)
IMAGES = st.builds(
    gym.Box, st.just(0), st.just(255), st.sampled_from([(8, 9, 3), (20, 20)]), st.just(np.uint8)
)
KEYS = st.sampled_from(["b", "a.x", "arm/joint", "ü", "10", "2"])


def nested(leaves):
    def deeper(inner):
        dicts = st.dictionaries(KEYS, inner, min_size=1, max_size=3)
        return dicts.map(lambda x: gym.Dict(list(x.items()))) | st.lists(
            inner, min_size=1, max_size=3
        ).map(gym.Tuple)

    return st.recursive(leaves, deeper, max_leaves=4)


def check_spaces(seen, done, bound="clip", **more):
    """`Spaced` refuses an action that is outside its space."""
    if spaces.boxes(convert.actions(done)):
        more |= {"action_bound": bound, "log_std_init": 2}
    run = train(toys.Spaced, env_kwargs={"seen": seen, "done": done}, steps=128, **more)
    loaded, space = jaxrl.load(run.path), convert.actions(done)
    seen.seed(0)
    obs, key = seen.sample(), jax.random.key(0)
    for own_key in (None, key):
        chex.assert_trees_all_equal(
            loaded.step(obs, None, own_key), run.policy.step(obs, None, own_key)
        )
    assert loaded.value(obs) == run.policy.value(obs)

    heard, shown = [], []

    class Watched(toys.Spaced):
        def reset(self, **options):
            shown.append(super().reset(**options))
            return shown[-1]

    options = {"seen": seen, "done": done, "heard": heard.append}
    jaxrl.evaluate(run.path, Watched, env_kwargs=options, episodes=1)
    action = loaded.step(shown[0][0])[0]
    for ours, its in zip(spaces.values(space, action), spaces.values(space, heard[0]), strict=True):
        np.testing.assert_allclose(ours, its, atol=1e-5)
    assert np.isfinite(loaded.log_prob(shown[0][0], action))


@pytest.mark.exhaustive
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(
    nested(CHOICES | BOXES | IMAGES),
    nested(CHOICES | BOXES),
    st.sampled_from(["clip", "tanh"]),
    st.sampled_from([None, "gru"]),
    st.sampled_from([1, 2]),
)
def test_the_env_gets_actions_of_its_space_and_a_saved_policy_acts_as_the_trained_one(
    seen, done, bound, core, frame_stack
):
    check_spaces(seen, done, bound, core=core, frame_stack=frame_stack)


@pytest.mark.slow
def test_every_kind_of_space_at_once():
    choices = [gym.Discrete(3, start=-1), gym.MultiDiscrete([[2, 3], [4, 2]]), gym.MultiBinary(2)]
    box, image = gym.Box(-0.1, 0.3, (2,), np.float64), gym.Box(0, 255, (36, 36, 1), np.uint8)
    seen = gym.Dict({"a.x": gym.Tuple([*choices, box]), "eye": image})
    check_spaces(seen, gym.Dict({"z": box, "a": gym.Tuple(choices)}), "tanh", normalize_obs=True)


@given(nested(CHOICES | BOXES), st.sampled_from([0.0, 1e3, -1e30]))
def test_any_draw_becomes_an_action_of_the_space_and_the_space_survives_json(done, size):
    space = convert.inside_float32(convert.actions(done))
    assert spaces.from_json(spaces.to_json(space)) == space

    def extreme(leaf):
        highest = None if isinstance(leaf, Box) else np.reshape(leaf.counts, leaf.shape) - 1
        return np.full(leaf.shape, size, np.float32) if highest is None else highest * (size > 0)

    action = spaces.to_env(space, spaces.apply(lambda leaf: np.asarray(extreme(leaf)), space))
    for own, x in zip(spaces.values(space, done), spaces.values(space, action), strict=True):
        assert own.contains(np.asarray(x, own.dtype))


@pytest.mark.slow
def test_the_env_sees_every_value_of_a_discrete_space_with_a_start():
    heard, space = [], gym.Discrete(3, start=-1)
    train(toys.Spaced, env_kwargs={"seen": space, "done": space, "heard": heard.append})
    assert set(heard) == {-1, 0, 1}


def test_a_multi_discrete_observation_is_one_hot_in_each_entry():
    space = convert.observations(gym.MultiDiscrete([[2, 3]], start=[[5, -1]]))
    assert as_floats(space, jnp.array([[[6, -1]]])).tolist() == [[0, 1, 1, 0, 0]]


PIXELS = np.random.default_rng(0).integers(0, 256, (20, 24, 2, 3), dtype=np.uint8)  # H, W, S, C


@pytest.mark.parametrize("layout", spaces.LAYOUTS)
@pytest.mark.parametrize(("high", "dtype"), [(255, np.uint8), (255, np.float32), (1, np.float64)])
def test_images_are_laid_out_rightly_and_scaled_once(layout, high, dtype):
    pixels = PIXELS[:, :, : 2 if "S" in layout else 1, : 3 if "C" in layout else 1]
    order = [axis for axis in "SC" if axis not in layout] + list(layout)
    image = pixels.transpose(["HWSC".index(axis) for axis in order]).squeeze()
    space = convert.observations(gym.Box(0, high, image.shape, dtype))
    assert space.layout == layout
    given = jnp.asarray(image / (255 / high), space.dtype)[None]
    np.testing.assert_allclose(
        channels_last(space, as_floats(space, given))[0],
        pixels.reshape(20, 24, -1) / 255,
        atol=1e-6,
    )


def test_an_ambiguous_image_is_asked_about():
    options = {"seen": gym.Box(0, 255, (3, 8, 4), np.uint8), "done": gym.Discrete(2)}
    with pytest.raises(jaxrl.UsageError, match=r"\(3, 8, 4\).*image_layout to hwc or chw"):
        train(toys.Spaced, env_kwargs=options)
    assert not Path("runs").exists()
    assert convert.observations(options["seen"], "chw").layout == "CHW"
    assert convert.observations(options["seen"], "flat").layout is None


def test_a_space_that_cannot_be_used_is_named():
    with pytest.raises(jaxrl.UsageError, match=r"observation's 'a.1' is Sequence.*Add a wrapper"):
        convert.observations(
            gym.Dict(a=gym.Tuple([gym.Discrete(2), gym.Sequence(gym.Discrete(2))]))
        )


def test_resizing_averages_areas_and_gives_the_same_bits_in_numpy_and_jax():
    image, space = PIXELS[:, :, 0], Box((20, 24, 3), "uint8", layout="HWC")
    halved = Preprocessing(space, resize=(10, 12)).frame(image)
    assert np.abs(halved - image.reshape(10, 2, 12, 2, 3).mean((1, 3))).max() <= 1
    steps = Preprocessing(space, greyscale=True, resize=(7, 31))
    np.testing.assert_array_equal(steps.frame(image), jax.jit(steps.frame)(image))
    assert steps.frame(np.full_like(image, 255)).tolist() == [[255] * 31] * 7
    assert steps.frame(image * np.uint8(0) + np.uint8([0, 255, 0]))[0, 0] == 149


def test_a_stack_holds_the_latest_frames_and_starts_anew_with_an_episode():
    steps = Preprocessing(Box((1,)), frame_stack=3)
    stack = steps.stacked(np.float32([[1], [1]]))
    stack = steps.stacked(np.float32([[2], [2]]), stack, np.array([False, False]))
    stack = steps.stacked(np.float32([[3], [3]]), stack, np.array([False, True]))
    assert stack[..., 0].tolist() == [[1, 2, 3], [3, 3, 3]]
