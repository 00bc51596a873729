"""mjlab's envs give the rollouts of its own stepping. `make test-mjlab` runs these tests."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.core.keys import integer_seeds
from jaxrl.envs import jax_suites, lookup
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.errors import UsageError

torch = pytest.importorskip("torch")
registry = pytest.importorskip("mjlab.tasks.registry")
GO1 = "Mjlab-Velocity-Flat-Unitree-Go1"
CARTPOLE = "Mjlab-Cartpole-Balance"
SIZES = {"num_envs": 4, "rollout_length": 8, "minibatches": 1, "epochs": 2, "hidden": 8}


def build(task, num_envs, steps, **changes):
    from mjlab.envs import ManagerBasedRlEnv

    config = registry.load_env_cfg(task)
    config.scene.num_envs = num_envs
    config.episode_length_s = (steps - 0.5) * config.sim.mujoco.timestep * config.decimation
    vars(config).update(changes)
    return ManagerBasedRlEnv(config, device="cpu")


def test_the_listed_ids_are_the_packages():
    assert sorted(jax_suites.known_ids("mjlab")) == registry.list_tasks()


def test_a_rollout_is_mjlabs_own_through_falls_and_time_limits():
    """Each env is alone in its batch, so that both draw the same random numbers."""
    source = lookup.make(lookup.find(GO1, "mjlab"), EnvSettings(time_limit=20))
    assert source.spec.critic_keys == ("critic",)
    keys = np.asarray(jax.random.key_data(jax.random.split(jax.random.key(0), (1, 1))))
    envs = source.start(keys)
    torch.manual_seed(integer_seeds(keys[0])[0])
    own = build(GO1, 1, 20, auto_reset=False)
    obs, ours, ends = own.reset()[0], envs.first[0], []
    while len(ends) < 3:
        for group in ("actor", "critic"):
            np.testing.assert_allclose(ours.obs[group], obs[group], atol=1e-4, err_msg=group)
        action = np.zeros((1, 12), np.float32)
        if len(ends) == 1:  # The robot throws itself over.
            action[:] = np.tile(np.repeat([8, -8], 3), 2)
        envs.send(0, action)
        previous, ours = ours, envs.recv(0)
        if previous.last:
            own._manual_reset_pending[:] = False
            own.step(torch.zeros(1, 12))
            obs, total = own.reset()[0], 0
            assert (ours.first, ours.length, ours.reward, ours.last) == (True, 0, 0, False)
            continue
        obs, reward, terminated, truncated, _ = own.step(torch.from_numpy(action))
        total = reward.item() + (total if previous.length else 0)
        np.testing.assert_allclose([ours.reward, ours.episode_return], [[reward.item()], [total]])
        assert (ours.terminated, ours.truncated) == (terminated.item(), truncated.item())
        if ours.last:
            ends.append(("fall" if ours.terminated else "limit", int(ours.length[0]) == 20))
    assert ends == [("limit", True), ("fall", False), ("limit", True)]


def test_a_seed_gives_one_result_with_evaluations_or_in_a_population_and_leaves_torchs_state():
    before = torch.get_rng_state()
    settings = SIZES | {"time_limit": 6, "steps": 96, "quiet": True, "backend": "mjlab"}
    runs = [
        jaxrl.train("ppo", CARTPOLE, **settings),
        jaxrl.train("ppo", CARTPOLE, eval_every=32, eval_episodes=2, **settings),
        jaxrl.train("ppo", CARTPOLE, seeds="0:2", **settings),
    ]
    alone, evaluated, member, other = (m["mean_return"] for x in runs for m in x.summary["members"])
    assert alone == evaluated == pytest.approx(member, rel=1e-4) != other
    assert torch.equal(before, torch.get_rng_state())


def test_a_task_trains_is_evaluated_and_exported_from_the_command_line():
    sizes = "--num-envs 4 --rollout-length 8 --minibatches 1 --hidden 8 --steps 64 --time-limit 6"
    options = ["--env-kwargs", "rewards.smooth_reward.weight=0.0"]
    main(["train", "ppo", CARTPOLE, "--backend", "mjlab", *sizes.split(), *options, "--out", "run"])
    result = jaxrl.evaluate("run", episodes=3)
    assert (list(result.lengths), list(result.returns)) == ([6] * 3, [0] * 3)
    main(["export", "run", "--onnx", "policy.onnx"])
    assert Path("policy.onnx").exists()
    student = ["--teacher", "run", "--out", "student"]
    main(["train", "distill", CARTPOLE, "--backend", "mjlab", *sizes.split(), *student])
    assert list(jaxrl.evaluate("student", episodes=1).lengths) == [6]


def test_a_batch_that_the_user_has_built_trains_and_stays_as_it_was():
    env = build(CARTPOLE, 3, 6)
    sizes = {name: x for name, x in SIZES.items() if name != "num_envs"}
    run = jaxrl.train("ppo", env, steps=72, eval_every=24, eval_episodes=3, quiet=True, **sizes)
    assert np.isfinite(run.summary["members"][0]["mean_return"])
    assert env.cfg.auto_reset
    env.step(torch.zeros(3, 1))
    with pytest.raises(UsageError, match="one member"):
        jaxrl.train("ppo", env, steps=72, seeds="0:2", **sizes)


def test_an_unknown_option_is_named():
    with pytest.raises(UsageError, match=r"Did you mean scene\.env_spacing"):
        jaxrl.train("ppo", CARTPOLE, backend="mjlab", env_kwargs={"scene": {"env_spacin": 2}})
