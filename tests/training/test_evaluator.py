"""Evaluation during training."""

import functools
import itertools
import json
import shutil
import signal
import tomllib
from pathlib import Path

import chex
import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms import presets
from jaxrl.cli import main
from jaxrl.rollout import episodes
from jaxrl.training import evaluator
from tests import probes, toys, trivial
from tests.support import (
    exhaustive_but,
    experiment_for,
    lose_the_end,
    population_for,
    rows,
    sha,
    train,
    untimed_metrics,
)

as_built_in = trivial.as_built_in


def evaluations(run):
    return [list(row.values()) for row in rows(Path(run, "evaluations.csv"))]


@pytest.mark.slow
@pytest.mark.shows("eval_every", "eval_env_kwargs", "log_info")
def test_evaluation_has_its_own_envs_and_info_is_logged_like_returns(backend):
    values = {"backend": backend, "env_kwargs": {"terminal_at": 3, "reward": 2.0}}
    values |= {"eval_env_kwargs": {"terminal_at": 99}, "log_info": "is_success,time"}
    run = trivial.train(probes.ID, eval_every=150, clip_rewards=True, **values)
    header = (run.path / "evaluations.csv").read_text().splitlines()[0]
    assert header == "step,member,mean,std,info_is_success,info_time"
    assert evaluations(run) == [[step, "0", "10", "0", "0", "5"] for step in ("192", "256")]
    assert run.summary["members"][0]["best"] == {"step": 256, "mean": 10}
    for row in rows(run.path / "metrics.csv"):
        assert (row["episode_return"], row["info_is_success"], row["info_time"]) == ("6", "1", "3")
    if backend == "envpool":
        assert {(x["is_success"], x["time"]) for x in rows(run.path / "monitor.csv")} == {
            ("1", "3")
        }
    assert jaxrl.evaluate(run, episodes=1).info == {"is_success": [1], "time": [3]}
    assert jaxrl.evaluate(run, episodes=1, env_kwargs={"terminal_at": 2}).returns == [4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "stochastic", "given"),
    [("gymnax", False, {"algo": "ppo", "lr": 0.02, "normalize_obs": True}), ("envpool", True, {})],
    ids=["gymnax-greedy", "envpool-stochastic"],
)
def test_the_best_policy_earns_on_raw_observations_what_it_earned_in_training(
    backend, stochastic, given
):
    values = {"eval_every": 64, "eval_envs": 2, "eval_episodes": 5, "eval_seed": 7}
    run = trivial.train(backend=backend, steps=640, eval_stochastic=stochastic, **values, **given)
    means = {int(step): (float(mean), float(std)) for step, _, mean, std in evaluations(run)}
    step = max(reversed(means), key=lambda step: means[step][0])
    assert run.summary["members"][0]["best"]["step"] == step
    assert len(set(means.values())) > 1
    shared = {"num_envs": 2, "episodes": 5, "seed": 7}
    for best, when in ((True, step), (False, 640)):
        again = jaxrl.evaluate(run, best=best, stochastic=stochastic, **shared)
        assert (again.mean, again.std) == pytest.approx(means[when])
    if stochastic:
        greedy = jaxrl.evaluate(run, **shared)
        assert (greedy.mean, greedy.std) != pytest.approx(means[640])


@pytest.mark.slow
@pytest.mark.shows("eval_seed")
def test_without_a_seed_each_evaluation_runs_new_episodes():
    fresh, fixed = (
        evaluations(trivial.train(lr=1e-12, eval_every=64, eval_seed=x)) for x in (None, 0)
    )
    assert len({tuple(row[2:]) for row in fixed}) == 1 < len({tuple(row[2:]) for row in fresh})


@pytest.mark.slow
def test_the_best_return_and_policy_carry_on_over_a_resume():
    run = train(
        steps=640, lr=0.02, eval_every=64, checkpoint_every=576, seeds="0:3", log_info="discount"
    )
    logged = evaluations(run)
    best = [jaxrl.load(run, best=True, member=m) for m in range(3)]
    bests = [member["best"] for member in run.summary["members"]]
    assert min(entry["step"] for entry in bests) < 640
    lose_the_end(run)
    (run.path / "best.safetensors").unlink()
    assert jaxrl.resume(run, quiet=True).summary["members"] == run.summary["members"]
    assert evaluations(run) == logged
    chex.assert_trees_all_equal([jaxrl.load(run, best=True, member=m) for m in range(3)], best)
    top = np.argmax([entry["mean"] for entry in bests])
    chex.assert_trees_all_equal(jaxrl.load(run, best=True), best[top])


@pytest.mark.slow
def test_stop_return_ends_an_endless_run_for_good(capsys):
    run = train(steps="inf", stop_return=60, eval_every=256, log_every=10**6, lr=0.01)
    means = [float(row[2]) for row in evaluations(run)]
    assert max(means[:-1], default=0) < 60 <= means[-1]
    assert [int(row["step"]) for row in rows(run.path / "metrics.csv")] == [run.summary["steps"]]
    assert run.summary["steps"] == 256 * len(means)
    stored = tomllib.loads((run.path / "config.toml").read_text())
    assert (stored["steps"], stored["lr_schedule"]) == (np.inf, "constant")
    assert jaxrl.resume(run).summary["members"] == run.summary["members"]
    assert "stop_return = 60 is reached" in capsys.readouterr().err
    assert sha(jaxrl.train(run.path / "config.toml", quiet=True)) == sha(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend", ["gymnax", pytest.param("envpool", marks=pytest.mark.exhaustive)]
)
def test_each_member_keeps_the_policy_with_which_it_reached_stop_return(backend):
    values = {"backend": backend, "seeds": "0:9", "eval_episodes": 2}
    run = trivial.train(steps=1280, stop_return=40, eval_every=128, **values)
    ends = [member.get("steps", run.summary["steps"]) for member in run.summary["members"]]
    assert len(set(ends)) > 1
    assert run.summary["ranking"][0]["best_member"] == np.argmin(ends)
    for number, member in enumerate(run.summary["members"]):
        own = [(int(row[0]), float(row[2])) for row in evaluations(run) if row[1] == str(number)]
        assert all(mean < 40 for _, mean in own[:-1])
        assert (own[-1][0], own[-1][1] >= 40) == (ends[number], "reached_stop_return" in member)
        if "reached_stop_return" in member:
            last, best = (jaxrl.load(run, member=number, best=x) for x in (False, True))
            chex.assert_trees_all_equal(last, best)


@pytest.mark.slow
@pytest.mark.shows("eval_max_steps")
def test_an_env_that_never_ends_meets_the_cap_and_a_warning(backend, capsys):
    values = {"backend": backend, "env_kwargs": {"max_steps_in_episode": probes.NEVER}}
    run = trivial.train(probes.ID, eval_every=128, eval_max_steps=70, out="run", **values)
    assert [row[2] for row in evaluations(run)] == ["70", "70"]
    assert capsys.readouterr().err.count("did not end within eval_max_steps = 70") == 1
    with pytest.warns(UserWarning, match="2 of the episodes did not end"):
        assert jaxrl.evaluate(run, episodes=2, max_steps=9).returns == [9, 9]
    main(["eval", "run", "--best", "--max-steps=9", "--json"])
    printed = capsys.readouterr()
    assert json.loads(printed.out)["mean"] == 9
    assert printed.err.startswith("warning: 10 of the episodes")


@pytest.mark.slow
def test_a_nan_in_an_evaluation_leaves_an_empty_row_and_the_run_goes_on(backend, capsys):
    run = trivial.train(
        probes.ID,
        backend=backend,
        eval_every=256,
        eval_env_kwargs={"bad_reward_at": 2},
        log_info="time",
    )
    assert evaluations(run) == [["256", "0", "", "", ""]]
    assert "the reward of env 0 is NaN" in capsys.readouterr().err
    assert not (run.path / "best.safetensors").exists()
    with pytest.raises(jaxrl.DivergenceError, match="the reward of env 0"):
        jaxrl.evaluate(run, env_kwargs={"bad_reward_at": 2})


@pytest.mark.slow
@pytest.mark.parametrize("log_every", [64, 10**6])
def test_ctrl_c_cuts_an_evaluation_short_and_the_resume_makes_up_for_it(log_every):
    values = {"eval_every": 128, "stop_return": 1, "log_every": log_every}
    run_episodes = evaluator.run_episodes

    def interrupted(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        return run_episodes(*arguments, **options)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "run_episodes", interrupted)
        with pytest.raises(KeyboardInterrupt):
            trivial.train(out="run", **values)
    signal.signal(signal.SIGINT, handler)
    assert evaluations("run") == []
    resumed = jaxrl.resume("run", quiet=True)
    whole = trivial.train(**values)
    assert resumed.summary["members"] == whole.summary["members"]
    assert (evaluations("run"), untimed_metrics("run")) == (
        evaluations(whole),
        untimed_metrics(whole),
    )


@pytest.mark.shows("eval_at_start")
def test_the_untrained_policy_is_evaluated_but_does_not_reach_stop_return(backend):
    run = trivial.train(probes.ID, backend=backend, steps=128, stop_return=1, eval_at_start=True)
    assert evaluations(run) == [[step, "0", "5", "0"] for step in ("0", "64")]
    assert run.summary["members"][0]["best"] == {"step": 64, "mean": 5}


def test_a_trained_policy_is_the_best_even_if_the_untrained_one_scored_more():
    run = trivial.train(eval_every=256, eval_at_start=True, seeds="0:8")
    first, last = np.float32(evaluations(run))[:, 2].reshape(2, 8)
    assert (first > last).any()
    assert [x["best"] for x in run.summary["members"]] == [{"step": 256, "mean": x} for x in last]


@pytest.mark.slow
@pytest.mark.parametrize("cut", exhaustive_but(2, [1, 2]))
def test_ctrl_c_at_step_0_leaves_each_group_one_evaluation_there(cut):
    values = {"eval_every": 256, "exact_resume": True, "sweep": "rollout_length=8,16"}
    values |= {"env": toys.Walk, "eval_episodes": 2}
    run_episodes, calls = evaluator.run_episodes, itertools.count(1)

    def interrupted(*arguments, **options):
        if next(calls) == cut:
            signal.raise_signal(signal.SIGINT)
        return run_episodes(*arguments, **options)

    train = functools.partial(jaxrl.train, "trivial", steps=256, num_envs=4, quiet=True, **values)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "run_episodes", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train(out="run", eval_at_start=True)
    signal.signal(signal.SIGINT, handler)
    assert len(evaluations("run")) == cut - 1
    resumed, plain = jaxrl.resume("run", env=toys.Walk, quiet=True), train()
    assert resumed.summary["members"] == plain.summary["members"]
    assert [row[:2] for row in evaluations("run")[:2]] == [["0", "0"], ["0", "1"]]
    assert evaluations("run")[2:] == evaluations(plain)


@pytest.mark.slow
def test_a_member_that_was_never_evaluated_has_no_best_policy():
    run = trivial.train(sweep="lr=1e-3,1e30", eval_every=256)
    assert ["best" in member for member in run.summary["members"]] == [True, False]
    with pytest.raises(jaxrl.UsageError, match="member 1 has no best policy"):
        jaxrl.load(run, best=True, member=1)


@pytest.mark.shows("eval_episodes", "eval_envs")
def test_the_number_of_envs_and_of_episodes_follow_each_other():
    assert (
        experiment_for("CartPole-v1", eval_every=9, eval_envs=16).run.evaluation.eval_episodes == 16
    )
    stored = {"eval_every": 9, "eval_envs": 10, "eval_episodes": 10}
    assert population_for(stored=stored, eval_episodes=5).run.evaluation.eval_envs == 5


def pay(patch, reward):
    """Makes each episode of `Walk` one step with this reward."""
    patch.setattr(toys.Walk, "step", lambda env, _: (env.observe(), reward, True, False, {}))


@pytest.fixture(scope="module")
def best_after_checkpoint(tmp_path_factory):
    """Returns a run whose best evaluation, at step 192, lies between its two checkpoints."""
    values = {"eval_every": 64, "eval_episodes": 1, "checkpoint_every": 128}
    with pytest.MonkeyPatch.context() as patch:

        def double_once(step, *_):
            pay(patch, 2.0 if step == 128 else 1.0)

        pay(patch, 1.0)
        out = tmp_path_factory.mktemp("best")
        return trivial.train(toys.Walk, callbacks=double_once, out=out, **values)


@pytest.mark.slow
@pytest.mark.parametrize("removed", ["checkpoints/256", "checkpoints summary.json best.json"])
def test_a_best_policy_that_is_later_than_the_checkpoint_survives_every_resume(
    best_after_checkpoint, removed, monkeypatch
):
    assert best_after_checkpoint.summary["members"][0]["best"] == {"step": 192, "mean": 2}
    best = jaxrl.load(best_after_checkpoint, best=True)
    shutil.copytree(best_after_checkpoint.path, "run")
    pay(monkeypatch, 0.0)
    for names in (removed, "checkpoints/256"):
        for path in (Path("run", name) for name in names.split()):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        resumed = jaxrl.resume("run", env=toys.Walk, quiet=True)
        assert resumed.summary["members"][0]["best"] == {"step": 192, "mean": 2}
        chex.assert_trees_all_equal(jaxrl.load("run", best=True).params, best.params)


def test_a_population_is_ranked_by_its_latest_evaluations(capsys):
    values = trivial.SIZES | {"seeds": "0:6", "steps": 256, "eval_every": 128}
    run = jaxrl.train("trivial", "CartPole-v1", **values)
    assert "ranked by each member's latest evaluation" in capsys.readouterr().err
    latest = [float(row[2]) for row in evaluations(run) if row[0] == "256"]
    members = run.summary["members"]
    assert [x["eval_return"] for x in members] == pytest.approx(latest)
    best = run.summary["ranking"][0]["best_member"]
    assert best == np.argmax(latest) != np.argmax([x["mean_return"] for x in members])
    chex.assert_trees_all_equal(
        jaxrl.load(run.path).params, jaxrl.load(run.path, member=best).params
    )


@pytest.mark.shows("eval_stochastic")
def test_a_familys_preset_says_whether_its_evaluations_sample(monkeypatch):
    for algo in ("general", "ppo", "a2c", "dqn"):
        assert presets.preset(algo, presets.EnvKind("jax_navix", ""))["eval_stochastic"]
    monkeypatch.setattr(presets, "_EVALUATION", {"classic": {"eval_stochastic": True}})
    run = trivial.train(eval_every=256, eval_seed=0)
    sampled = jaxrl.evaluate(run, stochastic=True)
    assert jaxrl.evaluate(run) == sampled != jaxrl.evaluate(run, stochastic=False)
    assert run.summary["members"][0]["eval_return"] == pytest.approx(sampled.mean)


def test_an_env_that_never_ends_gets_a_hint_and_its_evaluation_shows_progress(capsys, monkeypatch):
    values = trivial.SIZES | {"steps": 256, "env_kwargs": {"length": 10**9}}
    run = jaxrl.train("trivial", toys.Walk, **values)
    assert capsys.readouterr().err.count("no episode has ended in 64 steps of each env") == 1
    jaxrl.train("trivial", toys.Walk, **values, time_limit=5)
    assert "no episode has ended" not in capsys.readouterr().err
    monkeypatch.setattr(episodes, "_SECONDS_BETWEEN_LINES", 0)
    main(["eval", str(run.path), "--env=tests.toys:Walk", "--episodes=2", "--max-steps=100"])
    progress, warning = capsys.readouterr().err.splitlines()
    assert progress.startswith("0 of 2 episodes have ended, and the longest of the others has")
    assert "64 of at most 100 steps" in progress
    assert "--time-limit" in progress
    assert "--time-limit" in warning
