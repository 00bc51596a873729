"""Each setting changes the trained parameters, or else is tested where it shows."""

import functools
from importlib import import_module

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.planning.resolve import known_settings
from tests.support import ROOT, train

BASES = {
    "vector": {
        "env": "Pendulum-v1",
        "lr": 0.03,
        "lr_schedule": "adaptive",
        "optimizer": "adamw",
        "entropy_coef": 0.01,
        "normalize_obs": True,
        "normalize_value": True,
    },
    "guarded": {"env": "Pendulum-v1", "lr": 0.03, "value_clip": 10, "target_kl": 10},
    "atari": {"env": "Breakout-v5", "steps": 192, "num_envs": 2, "epochs": 1}
    | {"precision": "float32"},  # The default depends on the processor.
    "pixels": {"env": "Breakout-MinAtar"},
    "cnn": {"env": "Breakout-MinAtar", "encoder": "cnn", "channels": 2, "steps": 128},
    "memory": {"core": "gru", "core_size": 4, "steps": 128},
    "team": {
        "env": "PredatorPrey-jaxrl",
        "env_kwargs": {"size": 3, "danger": 0.5, "catchers": 3},
        "steps": 128,
        "communication": "commnet",
        "reconstruction": True,
    },
    "commands": {"env": "Beacon-jaxrl", "env_kwargs": {"size": 8}, "steps": 64},
}
CHANGES = {
    "vector": {
        "steps": 320,
        "seed": 1,
        "seeds": "1:3",
        "sweep": "gamma=0.5,0.6",
        "backend": "envpool",
        "env_kwargs": {"g": 5.0},
        "num_envs": 2,
        "clip_rewards": True,
        "action_bound": "tanh",
        "hidden": 9,
        "shared_trunk": True,
        "actor_hidden": 4,
        "critic_hidden": 4,
        "activation": "silu",
        "layer_norm": True,
        "residual": True,
        "noisy": True,
        "log_std_init": -1,
        "optimizer": "rmsprop",
        "lr": 0.01,
        "lr_schedule": "cosine",
        "adaptive_kl": 10,
        "optimizer_eps": 0.1,
        "weight_decay": 0.5,
        "max_grad_norm": None,
        "normalize_obs": False,
        "normalize_reward": True,
        "rescale": True,
        "normalize_value": False,
        "normalize_advantage": False,
        "epochs": 3,
        "minibatches": 4,
        "minibatch_size": 16,
        "target_kl": 1e-5,
        "rollout_length": 8,
        "gamma": 0.5,
        "gae_lambda": 0.5,
        "clip": 0.01,
        "clip_schedule": "linear",
        "entropy_coef": 0.5,
        "entropy_coef_schedule": "linear",
        "value_coef": 2,
        "value_clip": 0.01,
        "stop_return": -1e9,
        "gamma_schedule": "linear:0.5",
        "gae_lambda_schedule": "cosine:0.5",
        "value_coef_schedule": "exponential:5",
        "max_grad_norm_schedule": "linear:0.01",
        "weight_decay_schedule": "step:0.5@50%",
        "adaptive_kl_schedule": "step:10@64",
    },
    "guarded": {"value_clip_schedule": "step:1e-3@64", "target_kl_schedule": "step:1e-6@64"},
    "atari": {"frame_stack": 2, "episodic_life": False, "encoder": "mlp", "precision": "bfloat16"},
    "pixels": {"pixel_stride": 2, "resize": 5, "value_bins": 21},
    "cnn": {
        "channels": 3,
        "kernels": 2,
        "strides": 2,
        "freeze_encoder": True,
        "encoder": "impala",
        "image_layout": "chw",
    },
    "memory": {"core": "lstm", "core_size": 5, "sequence_length": 2},
    "team": {
        "episode_end": "any",
        "communication": "map",
        "message_size": 3,
        "message_rounds": 2,
        "reconstruction": False,
        "reconstruction_coef": 5,
        "reconstruction_coef_schedule": "linear",
        "central_critic": True,
        "player_id": True,
    },
    "commands": {"autoregressive": False},
}
CHANGE_NO_RESULT = {
    "log_every",
    "checkpoint_every",
    "env_threads",
    "workers",
    "env_groups",
    "env_loop",
    "deterministic",
    "devices",
}


def shown_elsewhere():
    """Returns the settings whose effect a test checks, as it says with the marker `shows`."""
    files = [x for x in ROOT.glob("tests/**/test_*.py") if "mark.shows" in x.read_text()]
    modules = (import_module(".".join(x.relative_to(ROOT).with_suffix("").parts)) for x in files)
    tests = [
        x for module in modules for name, x in vars(module).items() if name.startswith("test_")
    ]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ())]
    return {name for mark in marks if mark.name == "shows" for name in mark.args}


def test_no_setting_is_left_out():
    listed = CHANGE_NO_RESULT.union(shown_elsewhere(), *CHANGES.values())
    assert listed == set(known_settings("ppo")), "add it to CHANGES, or mark its test with `shows`"


def parameters(**settings):
    """Returns the weights and statistics of a run's first policy, as one vector."""
    params = jaxrl.load(train(**settings), member=0).params
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)])


@functools.cache
def unchanged(base):
    """Returns a base's parameters. They must repeat, or a difference would prove nothing."""
    first = parameters(**BASES[base])
    np.testing.assert_array_equal(parameters(**BASES[base]), first)
    return first


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("base", "name"), [(base, name) for base in CHANGES for name in CHANGES[base]]
)
def test_the_setting_changes_the_parameters_by_more_than_rounding(base, name):
    changed, usual = parameters(**BASES[base] | {name: CHANGES[base][name]}), unchanged(base)
    assert np.isfinite(changed).all()
    rounding = 0 if name == "precision" else 1e-6  # That setting changes nothing but the rounding.
    assert changed.shape != usual.shape or not np.allclose(changed, usual, 10 * rounding, rounding)


@pytest.mark.slow
def test_env_threads_and_groups_shape_the_pools(monkeypatch):
    import envpool

    pools, make = [], envpool.make_gymnasium

    def noted(name, **options):
        pools.append((options["num_envs"], options["num_threads"]))
        return make(name, **options)

    monkeypatch.setattr(envpool, "make_gymnasium", noted)
    # On a machine with little free memory, a run would first build pools to measure an env.
    monkeypatch.setattr("jaxrl.envs.envpool.suite.PoolEnv.memory_per_env", lambda *_: 1)
    train("Hopper-v4", steps=64, env_groups=2, env_threads=1)
    train("Hopper-v4", steps=64, env_threads=3)
    assert pools == [(2, 1), (2, 1), (4, 3)]

    monkeypatch.setattr("jaxrl.runtime.xla.cores", lambda: 8)
    train("Hopper-v4", steps=256, num_envs=16, env_groups=2)
    train("Hopper-v4", steps=256, num_envs=16)
    assert pools[3:] == [(8, 7), (8, 7), (16, 8)]
