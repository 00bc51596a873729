"""Times Stable-Baselines3, sb3-contrib or SBX on a workload. It prints one line of JSON.

    python run_sb3.py stable_baselines3|sb3_contrib|sbx SETTINGS_JSON

The first iteration, in which SBX compiles, is left out of the rate. For SAC the first three are.
With `save`, the model is written there; with `evaluate`, the model there is only evaluated.
With `call`, the new model's `predict` or its evaluation is timed.
"""

import functools
import importlib
import json
import runpy
import sys
import time
from importlib import metadata
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv


class Pool(VecEnv):
    """Adapts an envpool pool as thinly as possible: it spends no time on final observations."""

    def __init__(self, pool: Any) -> None:
        self.pool = pool
        super().__init__(len(pool), pool.observation_space, pool.action_space)

    def reset(self) -> np.ndarray:
        return self.pool.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.pool.send(actions)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict]]:
        obs, reward, terminated, truncated, _ = self.pool.recv()
        return obs, reward, terminated | truncated, [{} for _ in obs]

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self.pool, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        self.pool.close()

    def _unsupported(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("envpool's envs are no Python objects")

    set_attr = env_method = _unsupported


class Stopwatch(BaseCallback):
    """Notes the time and the step count whenever an iteration starts, and at the end."""

    def __init__(self) -> None:
        super().__init__()
        self.laps: list[tuple[float, int]] = []

    def _on_rollout_start(self) -> None:
        self.laps.append((time.monotonic(), self.model.num_timesteps))

    _on_training_end = _on_rollout_start

    def _on_step(self) -> bool:
        return True


def make_env(name: str) -> gymnasium.Env:
    """Builds a registered env, or the one that `FILE.py:CLASS` names."""
    file, _, kind = name.rpartition(":")
    return runpy.run_path(file)[kind]() if file else gymnasium.make(name)


def make_envs(s: dict[str, Any]) -> VecEnv:
    if "save" in s:  # A run of seconds gains less from envpool than its import costs.
        return make_vec_env(s["env"], s["num_envs"], s["seed"])
    if s.get("backend") == "gymnasium":
        kind = SubprocVecEnv if s["workers"] else DummyVecEnv
        return kind([functools.partial(make_env, s["env"])] * s["num_envs"])
    import envpool

    atari = {"episodic_life": True, "reward_clip": True} if s.get("episodic_life") else {}
    return Pool(envpool.make_gymnasium(s["env"], num_envs=s["num_envs"], **atari))


def scheduled(s: dict[str, Any], name: str) -> Any:
    start = s[name]
    return (lambda left: left * start) if s[f"{name}_schedule"] == "linear" else start


def arguments(algo: str, s: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings under the peer's names."""
    length = s["rollout_length"]
    batch = s["num_envs"] * length
    if algo in ("dqn", "sac"):
        same = ("buffer_size", "batch_size", "learning_starts")
        made = {name: s[name] for name in (*same, "tau" if algo == "sac" else "max_grad_norm")}
        made |= {"target_update_interval": s["target_period"]} if algo == "dqn" else {}
        rate = {"train_freq": length, "gradient_steps": batch // s["train_freq"]}
        return made | rate | {"learning_rate": s["lr"]}
    made = {"n_steps": length, "gae_lambda": s["gae_lambda"]}
    if algo == "trpo":
        made |= {"target_kl": s["max_kl"], "cg_max_steps": s["cg_iters"]}
        made |= {"cg_damping": s["cg_damping"], "n_critic_updates": s["vf_iters"]}
        return made | {"learning_rate": s["vf_lr"], "batch_size": s["minibatch_size"]}
    made |= {"learning_rate": scheduled(s, "lr"), "max_grad_norm": s["max_grad_norm"]}
    made |= {"ent_coef": s["entropy_coef"], "vf_coef": s["value_coef"]}
    if algo == "ppo":
        made |= {"batch_size": batch // s["minibatches"], "n_epochs": s["epochs"]}
        made |= {"clip_range": scheduled(s, "clip")}
    return made


def train(package: str, s: dict[str, Any]) -> dict[str, Any]:
    if s.get("encoder") != "nature" and not s.get("core"):
        torch.set_num_threads(1)  # More threads only slow a small network down.
    # Their default networks are those of the workloads.
    algo = s.get("algo", "ppo")
    policy = "Cnn" if s.get("encoder") else "Mlp"
    kind = getattr(
        importlib.import_module(package), "RecurrentPPO" if s.get("core") else algo.upper()
    )
    model = kind(
        f"{policy}LstmPolicy" if s.get("core") else f"{policy}Policy",
        make_envs(s),
        **arguments(algo, s),
        gamma=s["gamma"],
        seed=s.get("seed"),
        device="auto" if s.get("encoder") == "nature" or package == "sbx" else "cpu",
    )
    if "call" in s:
        import acting

        if s["call"] == "act":
            return acting.rate(functools.partial(model.predict, deterministic=True), s["env"])
        evaluation = functools.partial(evaluate_policy, model, model.env, warn=False)
        return acting.evaluation_rate(evaluation, s["env"])
    watch = Stopwatch()
    model.learn(s["steps"], watch)
    if "save" in s:
        model.save(s["save"])
    began, _ = watch.laps[0]
    warm, first = watch.laps[3 if algo == "sac" else 1]
    ended, last = watch.laps[-1]
    rate = (last - first) / (ended - warm)
    names = ("sbx-rl", "jax") if package == "sbx" else ("stable-baselines3", "torch")
    names += ("sb3-contrib",) if package == "sb3_contrib" else ()
    return {
        "steps_per_second": rate,
        "compile_seconds": max(0.0, warm - began - first / rate) if package == "sbx" else 0.0,
        "versions": {name: metadata.version(name) for name in (*names, "envpool")},
    }


def evaluate(package: str, s: dict[str, Any]) -> dict[str, Any]:
    model = importlib.import_module(package).PPO.load(s["evaluate"])
    envs = make_vec_env(s["env"], s["episodes"], 1000 + s["seed"])
    return {"mean_return": float(evaluate_policy(model, envs, s["episodes"])[0])}


if __name__ == "__main__":
    settings = json.loads(sys.argv[2])
    print(json.dumps((evaluate if "evaluate" in settings else train)(sys.argv[1], settings)))
