"""Stable-Baselines3's PPO on envpool, with the settings of a jaxrl run's config.toml.

`versus_sb3.py` runs this in the peer's own venv. It prints one line of JSON.

The peer keeps its ReLU and is spared the running normalisers, which would only slow it.
"""

import json
import sys
import time
import tomllib
from importlib import metadata
from pathlib import Path
from typing import Any

import envpool
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv


class Pool(VecEnv):
    """The thinnest adapter: it spends no time on resets or on final observations."""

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


def main() -> None:
    config = tomllib.loads(Path(sys.argv[1]).read_text("utf-8"))
    pool = envpool.make_gymnasium(
        config["env"],
        num_envs=config["num_envs"],
        episodic_life=config["episodic_life"],
        reward_clip=config["clip_rewards"],
    )
    model = PPO(
        "CnnPolicy",
        Pool(pool),
        n_steps=config["rollout_length"],
        batch_size=config["num_envs"] * config["rollout_length"] // config["minibatches"],
        n_epochs=config["epochs"],
        learning_rate=config["lr"],
        gamma=config["gamma"],
        gae_lambda=config["gae_lambda"],
        clip_range=config["clip"],
        ent_coef=config["entropy_coef"],
        vf_coef=config["value_coef"],
        max_grad_norm=config["max_grad_norm"],
    )
    began = time.monotonic()
    model.learn(config["steps"])
    rate = model.num_timesteps / (time.monotonic() - began)
    versions = {name: metadata.version(name) for name in ("stable-baselines3", "torch", "envpool")}
    print(json.dumps({"steps_per_second": rate, "versions": versions}))


if __name__ == "__main__":
    main()
