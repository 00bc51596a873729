"""Whole runs of every algorithm. PPO's are tested at length by the files beside this one."""

import json
from contextlib import nullcontext
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import ALGORITHMS
from jaxrl.algorithms.presets import EnvKind, preset
from jaxrl.cli import main
from jaxrl.planning.resolve import known_settings
from tests import probes
from tests.support import (
    NORMALIZE_ALL,
    ROOT,
    TWIN_CRITICS,
    assert_same_policy,
    env_for,
    exhaustive_but,
    experiment_for,
    known_to,
    lose_the_end,
    needed,
    python,
    sha,
    small,
    train,
    untimed_metrics,
)

OTHERS = [algo for algo in ALGORITHMS if algo != "ppo"]
EACH = pytest.mark.parametrize("algo", OTHERS)
REWARDED = [algo for algo in ALGORITHMS if not {"expert", "teacher"} & known_settings(algo).keys()]
LEARNING = {"steps": 24_000, "num_envs": 8, "gamma": 0.9, "hidden": 16, "buffer_size": 4096}
LEARNING |= {"lr": 0.01, "lr_schedule": "linear", "vf_lr": 0.02, "vf_lr_schedule": "linear"}
LEARNING |= {"learning_starts": 0, "batch_size": 64, "target_period": 200, "normalize_value": False}
OWN = {
    "a2c": {"lr": 0.03, "steps": 48_000},
    "i2a": {"lr": 0.03, "steps": 48_000, "imagination_depth": 1, "imagination_size": 2},
    # Sixteen ReLUs draw the cost's parabola with a few lines, whose peak is up to 0.15 off.
    "sac": {"tau": 0.1, "train_freq": 4, "temperature": 0.01, "target_entropy": -3}
    | {"activation": "tanh"},
    "td3": {"tau": 0.2, "train_freq": 4, "target_noise": 0.02, "lr": 0.003, "activation": "tanh"},
    # Batch normalisation needs inputs that vary. The observation does not, so the buffer must keep
    # the early actions.
    "crossq": {"train_freq": 4, "temperature": 0.01, "target_entropy": -3}
    | {"activation": "tanh", "buffer_size": 32_768},
    "pqn": {"steps": 48_000, "epsilon_schedule": "linear:0@50%"},
}
OWN["flashsac"] = OWN["crossq"] | {"tau": 0.1}


@pytest.mark.exhaustive(minutes=1)
@pytest.mark.parametrize("algo", REWARDED[1:])
@pytest.mark.parametrize(("backend", "seeds"), [("gymnax", "8:12"), ("envpool", "20:24")])
def test_every_seed_learns_a_probes_values_and_best_action(algo, backend, seeds, monkeypatch):
    """The first run's rewards go on past a time limit, and the second's end at step 5."""
    probes.install(monkeypatch)
    options = {"cost": 1.0, "continuous": algo in TWIN_CRITICS, "max_steps_in_episode": 7}
    values = (
        known_to(algo.replace("i2a", "a2c"), LEARNING) | OWN.get(algo, {}) | {"backend": backend}
    )

    def policies(**more):
        run = train(probes.ID, algo, env_kwargs=options | more, seeds=seeds, **values)
        return [jaxrl.load(run, member=member) for member in range(4)]

    best_action = 0.5 if algo in TWIN_CRITICS else 0
    for endless in policies():
        assert endless.value([1, 0]) == pytest.approx(10, rel=0.05)
        assert np.squeeze(endless.act([1, 0])) == pytest.approx(best_action, abs=0.1)
    for ending in policies(terminal_at=5, clock=0.25):
        np.testing.assert_allclose(ending.value([[1, 0], [1, 1]]), [4.0951, 1], atol=0.2)


@EACH
@pytest.mark.slow
def test_a_population_resumes_with_its_bits_and_its_policies_load_and_play(algo):
    has_bins = algo in ("rainbow", "flashsac")  # Those scale the rewards themselves.
    values = known_to(algo, {"normalize_obs": True} if has_bins else NORMALIZE_ALL)
    values |= {"prioritized": True} if algo == "dqn" else {}
    values |= {"seeds": "0:2", "steps": 512, "checkpoint_every": 256, "eval_every": 256}
    run = train(env_for(algo), algo, eval_episodes=2, **values, **needed(algo))
    logged = untimed_metrics(run)
    assert sha(run, 0) != sha(run, 1)
    lose_the_end(run)
    assert jaxrl.resume(run, quiet=True, trust=True).summary["members"] == run.summary["members"]
    assert untimed_metrics(run) == logged
    policy, obs = jaxrl.load(run, best=True), np.ones((3, 4 - (algo in TWIN_CRITICS)))
    action = policy.act(obs, key=jax.random.key(0))
    chex.assert_tree_all_finite(policy.log_prob(obs, action))
    with (
        pytest.raises(jaxrl.UsageError, match="has learnt no values")
        if algo == "bc"
        else nullcontext()
    ):
        chex.assert_tree_all_finite(policy.value(obs))


@pytest.mark.slow
@pytest.mark.parametrize("algo", exhaustive_but("dqn", OTHERS))
def test_python_envs_resume_exactly_and_a_policy_starts_another_run(algo):
    values = {"backend": "gymnasium", "exact_resume": True, "checkpoint_every": 128} | needed(algo)
    run = train(env_for(algo), algo, **values)
    lose_the_end(run)
    assert sha(jaxrl.resume(run, quiet=True, trust=True)) == sha(run)
    tiny = {"lr": 1e-12, "vf_lr": 1e-12, "max_kl": 1e-20, "max_kl_schedule": "constant"}
    still = known_to(algo.replace("gail", "trpo"), tiny)
    child = train(env_for(algo), algo, init_from=run.path, seed=1, **values, **still)
    chex.assert_trees_all_close(child.policy.params.weights, run.policy.params.weights, atol=1e-6)


@pytest.mark.exhaustive
@EACH
def test_two_devices_agree_with_one(algo):
    values = small(algo) | known_to(algo, {"cg_iters": 2}) | {"steps": 64} | needed(algo)
    code = "import jaxrl, json, sys; jaxrl.train(*sys.argv[1:3], **json.loads(sys.argv[3]))"
    python("-c", code, algo, env_for(algo), json.dumps(values | {"devices": 2, "out": "spread"}))
    assert_same_policy(jaxrl.load("spread"), train(env_for(algo), algo, **values).policy)


@pytest.mark.exhaustive
def test_make_train_maps_an_algorithm_with_a_buffer_over_keys():
    values = small("dqn")
    pure = jaxrl.make_train("dqn", "CartPole-v1", 128, **values)
    both = jax.vmap(pure)(jax.vmap(jax.random.key)(np.arange(2)))
    lone = train(algo="dqn", steps=128, seed=1).policy
    assert_same_policy(jax.tree.map(lambda x: x[1], both.policy), lone)


@pytest.mark.parametrize(
    ("algo", "env", "able"),
    [
        ("dqn", "Pendulum-v1", "ppo, a2c, trpo, sac, td3, crossq, flashsac, bc, gail, distill"),
        ("acer", "Hopper-v4", "ppo, a2c, trpo, sac, td3, crossq, flashsac, bc, gail, distill"),
        ("pqn", "Pendulum-v1", "ppo, a2c, trpo, sac, td3, crossq, flashsac, bc, gail, distill"),
        ("td3", "CartPole-v1", "ppo, a2c, trpo, acer, dqn, rainbow, pqn, bc, gail, distill, i2a"),
        (
            "crossq",
            "CartPole-v1",
            "ppo, a2c, trpo, acer, dqn, rainbow, pqn, bc, gail, distill, i2a",
        ),
        ("sac", "CartPole-v1", "ppo, a2c, trpo, acer, dqn, rainbow, pqn, bc, gail, distill, i2a"),
    ],
)
def test_an_algorithm_that_cannot_take_the_actions_names_those_that_can(algo, env, able):
    with pytest.raises(jaxrl.UsageError, match=rf"{algo} needs .* Use one of: {able}\.$"):
        jaxrl.train(algo, env)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("algo", "given", "message"),
    [
        (
            "dqn",
            {"clip": 0.1},
            "clip would have no effect: it is a setting of ppo, gail, i2a, and not of dqn",
        ),
        ("dqn", {"core": "gru"}, "replays single transitions.*ppo, a2c, trpo, acer"),
        (
            "dqn",
            {"critic_hidden": 4, "dueling": False},
            "critic_hidden would have no effect.*dueling",
        ),
        ("dqn", {"priority_alpha": 1}, "would have no effect: it needs prioritized"),
        ("dqn", {"buffer_size": 32}, "must be above one rollout"),
        ("dqn", {"hindsight": "final"}, "needs observations that are a Dict with an achieved_goal"),
        (
            "dqn",
            {"steps": "inf", "stop_return": 9},
            "epsilon_schedule .* follows the budget.*linear:0.05@100k",
        ),
        (
            "dqn",
            {"backend": "envpool", "exact_resume": True, "save_replay": False},
            "needs the replay",
        ),
        ("acer", {"replay_ratio": 0, "buffer_size": 999}, "buffer_size = 999 would have no effect"),
        ("acer", {"init_from": ROOT / "tests/storage/samples/v1"}, "one of ppo.*: ppo, a2c, trpo"),
        ("i2a", {"network": "tests.networks.modules:Whole"}, "joins its imagination"),
        ("i2a", {"epochs": 2}, "epochs = 2 would have no effect: it needs learner = ppo"),
        ("ppo", {"communication": "commnet"}, "no effect: it needs several players"),
        ("ppo", {"episode_end": "any"}, "no effect: it needs several players"),
        ("ppo", {"autoregressive": False}, "no effect: it needs structured actions"),
        ("a2c", {"lr_schedule": "adaptive"}, "between PPO's epochs"),
        ("trpo", {"network": "tests.networks.modules:Whole"}, "trains the two apart"),
        ("pqn", {"normalize_advantage": True}, "it is a setting of ppo, a2c, trpo"),
        ("pqn", {"target_kl": 0.1}, "it is a setting of ppo"),
        ("td3", {"log_std_init": -1}, "explores with action_noise"),
        ("crossq", {"tau": 0.1}, "it is a setting of sac, td3"),
        ("ppo", {"residual": True, "layer_norm": True}, "layer_norm = True would have no effect"),
        ("acer", {"value_bins": 21}, "value_bins would have no effect: ActorQCritic has no"),
        ("ppo", {"value_bins": 21, "value_clip": 1}, "value_clip limits a squared error"),
        ("ppo", {"value_bins": 21, "normalize_value": True}, "needs values without value_bins"),
        ("dqn", {"value_bins": 21, "network": "tests.networks.modules:Whole"}, "as one number"),
        ("flashsac", {"layer_norm": True}, "flashsac has blocks of its own"),
        ("sac", {"action_bound": "clip"}, "action_bound = 'tanh'"),
    ],
)
def test_what_an_algorithm_cannot_use_is_refused(algo, given, message):
    with pytest.raises(jaxrl.UsageError, match=message):
        jaxrl.train(algo, env_for(algo), **given)


@pytest.mark.parametrize("algo", REWARDED)
def test_every_preset_suits_its_envs(algo):
    discrete = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Breakout-MinAtar", "Breakout-v5"]
    continuous = ["Pendulum-v1", "HalfCheetah-v4", "FetchReach-v4"]
    for env in discrete * (algo not in TWIN_CRITICS) + continuous * (
        algo not in ("dqn", "rainbow", "pqn", "acer", "i2a")
    ):
        experiment = experiment_for(env, algo)
        tuned = preset(algo, EnvKind(experiment.env_id.family, env, pixels=env == "Breakout-v5"))
        assert tuned.keys() <= experiment.declarations.keys(), "the preset has an unknown setting"
        used = experiment.config.settings
        for name in tuned.keys() & {"steps", "num_envs", "rollout_length", "lr"}:
            assert used[name] == tuned[name]


def test_help_has_each_algorithms_flags_and_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "Replay (dqn, rainbow, sac, td3, crossq, flashsac): --train-freq N" in printed
    assert "A2C: Also --rollout-length [5]" in printed
