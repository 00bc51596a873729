"""Runs an Optuna study over Stable-Baselines3 or over `jaxrl.train`, one trial after another.

    python run_optuna.py stable_baselines3|jaxrl SETTINGS_JSON

It has the sampler, the pruner and the evaluations of `jaxrl tune`. Several processes may share the
study. It prints one line of JSON.
"""

import json
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import optuna

Report = Callable[[int, float], bool]  # It takes a step and a score, and says whether to go on.


def train_sb3(s: dict[str, Any], lr: float, seed: int, report: Report) -> None:
    import run_sb3
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    evaluation_envs = make_vec_env(s["env"], s["eval_episodes"], seed + 1000)

    class Evaluate(BaseCallback):
        def _on_step(self) -> bool:
            if self.num_timesteps % s["eval_every"]:
                return True
            score, _ = evaluate_policy(self.model, evaluation_envs, s["eval_episodes"])
            return report(self.num_timesteps, float(score))

    arguments = run_sb3.arguments("ppo", s | {"lr": lr})
    envs = run_sb3.make_envs(s)
    model = PPO("MlpPolicy", envs, **arguments, gamma=s["gamma"], seed=seed, device="cpu")
    model.learn(s["steps"], Evaluate())


def train_jaxrl(s: dict[str, Any], lr: float, seed: int, report: Report) -> None:
    import jaxrl

    every = s["eval_every"]
    reported = set()

    def callback(step: int, metrics: dict[str, float], _: Any) -> str | None:
        due = step // every * every
        is_new = due not in reported
        reported.add(due)
        return "stop" if is_new and not report(due, metrics["eval_mean"]) else None

    given = {name: s[name] for name in ("steps", "eval_every", "eval_episodes")}
    with tempfile.TemporaryDirectory() as out:
        options = {"log_every": every, "callbacks": callback, "out": out, "quiet": True}
        jaxrl.train("ppo", s["env"], lr=lr, seed=seed, **given, **options)


def main(package: str, s: dict[str, Any]) -> dict[str, Any]:
    train = train_jaxrl if package == "jaxrl" else train_sb3

    def objective(trial: optuna.Trial) -> float:
        scores = {}

        def report(step: int, score: float) -> bool:
            scores[step] = score
            trial.report(score, step)
            return step < s["steps"] and not trial.should_prune()

        train(s, trial.suggest_float("lr", *s["lr_range"], log=True), trial.number, report)
        if s["steps"] not in scores:
            raise optuna.TrialPruned
        return scores[s["steps"]]

    study = optuna.load_study(
        study_name=None,
        storage=s["storage"],
        sampler=optuna.samplers.TPESampler(seed=s["sampler_seed"], constant_liar=True),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=4),
    )
    while len(study.trials) < s["trials"]:
        study.optimize(objective, n_trials=1)
    return {"optuna": optuna.__version__}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], json.loads(sys.argv[2]))))
