import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import UsageError
from jaxrl.config import schedules
from jaxrl.planning.resolve import known_settings
from tests.support import experiment_for

KNOWN = known_settings("ppo")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("constant", [4, 4, 4, 4, 4]),
        ("linear", [4, 3, 2, 1, 0]),
        ("cosine", [4, 3.414214, 2, 0.585786, 0]),
        ("linear:8", [4, 5, 6, 7, 8]),
        ("linear:2x@50%/linear:0.5x", [4, 6, 8, 5, 2]),
        ("Linear: 2 @ 50%", [4, 3, 2, 2, 2]),
        ("exponential:0.25", [4, 2, 1, 0.5, 0.25]),
        ("linear:6@250/linear", [4, 6, 4, 2, 0]),
        ("step:2@0.5k/step:1@750", [4, 4, 2, 1, 1]),
        ("linear:12@2k/cosine", [4, 5, 6, 7, 8]),
    ],
)
def test_a_schedule_at_each_quarter_of_a_thousand_steps(text, expected):
    iterations = jnp.arange(0, 101, 25)
    found = schedules.value(4.0, schedules.read(text), iterations, 100.0, 10)
    np.testing.assert_allclose(np.broadcast_to(found, 5), expected, atol=1e-5)


def test_a_schedule_in_steps_needs_no_budget_and_passes_two_to_the_32():
    found = schedules.value(1.0, "linear:3@10b", jnp.int32(5_000_000), np.inf, 1000)
    assert found == pytest.approx(2)


@pytest.mark.parametrize(
    "text",
    [
        *("lineer", "", "linear:fast", "linear@soon", "linear@0", "linear@101%", "step:1"),
        *("linear:x", "linear:2xx"),
        *("linear:1/cosine", "linear:1@9/linear@5", "linear:1@9/linear@50%", "linear:nan", 3),
        *("step:1@100%", "linear:1@100%/cosine"),
    ],
)
def test_a_bad_schedule_is_named(text):
    with pytest.raises(UsageError, match=r"clip_schedule = .*: it must be"):
        KNOWN["clip_schedule"].parse(text)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr_schedule": "linear:-1"}, "lr = -1.0: it must be above 0"),
        ({"max_grad_norm_schedule": "linear@50%"}, "max_grad_norm = 0.0"),
        ({"gamma": 0.9, "gamma_schedule": "linear:2x"}, "gamma = 1.8: it must be at most 1"),
        ({"lr_schedule": "exponential"}, "start and end above 0"),
        ({"entropy_coef": 0, "entropy_coef_schedule": "exponential:1"}, "start and end above 0"),
    ],
)
def test_a_schedule_may_not_leave_its_settings_range(values, message):
    with pytest.raises(UsageError, match=message):
        experiment_for("CartPole-v1", **values)


def test_a_relative_end_is_accepted_for_a_setting_that_is_not_known_yet():
    schedules.check(KNOWN["gamma"], jnp.float32(0.4), "linear:2x")
    with pytest.raises(UsageError, match=r"gamma = 2\.0"):
        schedules.check(KNOWN["gamma"], jnp.float32(0.4), "linear:2")


def test_a_leg_beyond_the_budget_is_noticed():
    for text in ("linear:1@101", "step:1@100", "linear:1@100/cosine"):
        assert schedules.outlasts(text, 100)
    for text in ("constant", "linear:1@100", "step:1@99/cosine"):
        assert not schedules.outlasts(text, 100)


def test_every_number_that_learning_reads_has_a_schedule():
    floats = {name for name, setting in KNOWN.items() if setting.kind is float}
    fixed = {name for name in floats if f"{name}_schedule" not in KNOWN}
    assert fixed == {"stop_return", "log_std_init", "optimizer_eps", "step_timeout"}


def test_schedules_reach_nested_settings_and_may_rise_from_0():
    values = {"entropy_coef": 0, "entropy_coef_schedule": "linear:0.1", "lr": 1e-3}
    agent = schedules.applied(
        experiment_for("CartPole-v1", **values).algorithm, jnp.int32(1), 4.0, 512
    )
    assert (agent.entropy_coef, agent.optimizer.lr) == pytest.approx((0.025, 7.5e-4))
