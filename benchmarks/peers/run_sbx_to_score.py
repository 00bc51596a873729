"""Trains SBX's SAC with its default settings until an evaluation reaches a return, or time is up.

    python run_sbx_to_score.py SETTINGS_JSON

It prints one line of JSON, with the step and the mean return of each evaluation.
"""

import json
import sys
import time
from typing import Any

import envpool
import numpy as np
import sbx
from run_sb3 import Pool
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy


class ResettingPool(Pool):
    """Reports an episode's end as Stable-Baselines3 expects, so that a time limit bootstraps."""

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        obs, reward, terminated, truncated, _ = self.pool.recv()
        done = terminated | truncated
        infos: list[dict] = [{} for _ in obs]
        for env in np.flatnonzero(done):
            infos[env]["terminal_observation"] = obs[env].copy()
            infos[env]["TimeLimit.truncated"] = truncated[env] and not terminated[env]
            obs[env] = self.pool.reset(np.int32([env]))[0][0]
        return obs, reward, done, infos


def train(s: dict[str, Any]) -> list[tuple[int, float]]:
    def pool(num_envs: int, seed: int) -> ResettingPool:
        return ResettingPool(envpool.make_gymnasium(s["env"], num_envs=num_envs, seed=seed))

    episodes = s["eval_episodes"]
    evaluation_envs = pool(episodes, 1000 * s["seed"] + 500)
    evaluations = []

    class Evaluate(BaseCallback):
        def _on_step(self) -> bool:
            if self.num_timesteps % s["eval_every"]:
                return True
            score, _ = evaluate_policy(self.model, evaluation_envs, episodes, warn=False)
            evaluations.append((self.num_timesteps, float(score)))
            is_late = s["seconds"] and time.monotonic() - began > s["seconds"]
            return score < s["stop_return"] and not is_late

    # SBX compiles the gradient steps of one round together, so it is fastest with many in each.
    rate = {"train_freq": 8, "gradient_steps": 32}
    model = sbx.SAC("MlpPolicy", pool(4, 1000 * s["seed"]), **rate, seed=s["seed"])
    began = time.monotonic()
    model.learn(s["steps"], Evaluate())
    return evaluations


if __name__ == "__main__":
    print(json.dumps({"evaluations": train(json.loads(sys.argv[1]))}))
