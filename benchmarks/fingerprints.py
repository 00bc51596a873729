"""Checks that a change to the code leaves the result of every seed as it was.

    python benchmarks/fingerprints.py before.json    # on the old commit: writes the file
    python benchmarks/fingerprints.py before.json    # on the new one: compares with it

It trains each algorithm briefly on each back end, and takes the SHA-256 of the parameters. The
hashes depend on the machine and on JAX's version, so both runs must share those.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxrl

SIZES = {"num_envs": 4, "rollout_length": 16, "hidden": 8, "steps": 256}
EPOCHS = {"minibatches": 2, "epochs": 2}
REPLAY = {"buffer_size": 512, "learning_starts": 0}
BATCHES = REPLAY | {"batch_size": 16}
NORMALIZED = {"normalize_obs": True, "normalize_reward": True, "center_rewards": True}
ALGORITHMS: dict[str, dict[str, Any]] = {
    "ppo": EPOCHS | NORMALIZED,
    "a2c": {},
    "trpo": {"minibatches": 2},
    "acer": REPLAY,
    "dqn": BATCHES,
    "rainbow": BATCHES,
    "pqn": EPOCHS,
    "sac": BATCHES,
    "td3": BATCHES,
    "crossq": BATCHES,
    "flashsac": BATCHES,
    "bc": {"gradient_steps": 3},
    "gail": {"minibatches": 2},
    "distill": EPOCHS,
    "i2a": {"imagination_size": 4, "model_channels": 4},
}
TEAM = {"communication": "commnet", "reconstruction": True, "central_critic": True}
FEATURES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "pong": ("ppo", "Pong-v5", {"encoder": "light", "steps": 128}),
    "lstm": ("ppo", "Pendulum-v1", {"core": "lstm", "core_size": 4, "target_kl": 0.01}),
    "sweep": ("ppo", "CartPole-v1", {"sweep": {"lr": [1e-3, 1e-2]}, "optimizer": "adamw"}),
    "team": ("ppo", "PredatorPrey-jaxrl", TEAM),
    "structured": ("ppo", "Beacon-jaxrl", {"encoder": "fullyconv", "channels": 2, "kernels": 3}),
    "encoder": ("ppo", "Breakout-MinAtar", {"encoder": f"{Path(__file__).resolve()}:Encoder"}),
    "prioritized": ("dqn", "Acrobot-v1", {"prioritized": True, "dueling": False, "n_step": 2}),
    "hindsight": ("sac", "FetchReach-v4", {"hindsight": "future"}),
}


class Encoder(nn.Module):
    """Stands for a user's own encoder."""

    @nn.compact
    def __call__(self, obs: jax.Array) -> jax.Array:
        return nn.relu(nn.Conv(4, (3, 3), strides=2)(obs))


def cases() -> dict[str, tuple[str, str, dict[str, Any]]]:
    """Returns the algorithm, the env and the further settings of each case, by its name."""
    plain = {
        f"{algo}-{backend}": (
            algo,
            "Pendulum-v1" if algo in ("sac", "td3", "crossq", "flashsac") else "CartPole-v1",
            {"backend": backend},
        )
        for algo in ALGORITHMS
        for backend in ("gymnax", "envpool", "gymnasium")
    }
    return plain | FEATURES


def fingerprint(algo: str, env: str, extra: dict[str, Any]) -> str:
    """Trains one case, and returns the hashes of its members' parameters."""
    settings = SIZES | ALGORITHMS[algo] | extra
    with tempfile.TemporaryDirectory() as folder:
        if algo in ("bc", "gail"):
            obs = np.random.default_rng(0).normal(size=(40, 4))
            starts = np.arange(40) % 10 == 0
            settings["expert"] = f"{folder}/expert.npz"
            np.savez(settings["expert"], obs=obs, actions=obs[:, 2] > 0, episode_starts=starts)
        if algo == "distill":
            taught = SIZES | extra | {"out": f"{folder}/teacher"}
            settings["teacher"] = jaxrl.train("a2c", env, quiet=True, **taught)
        run = jaxrl.train(algo, env, out=f"{folder}/run", quiet=True, **settings)
    return " ".join(member["params_sha256"] for member in run.summary["members"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="the hashes; cases that it lacks are added")
    parser.add_argument("names", nargs="*", help="run only the cases that contain one of these")
    arguments = parser.parse_args()
    recorded = json.loads(arguments.file.read_text()) if arguments.file.exists() else {}
    changed = []
    for name, case in cases().items():
        if arguments.names and not any(part in name for part in arguments.names):
            continue
        found = fingerprint(*case)
        if name not in recorded:
            recorded[name] = found
            arguments.file.write_text(json.dumps(recorded, indent=2))
            print(f"{name}: recorded", flush=True)
        elif recorded[name] == found:
            print(f"{name}: the same", flush=True)
        else:
            changed.append(name)
            print(f"{name}: CHANGED", flush=True)
    if changed:
        sys.exit(f"These have changed: {', '.join(changed)}.")


if __name__ == "__main__":
    main()
