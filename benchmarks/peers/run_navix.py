"""Times Navix's own PPO on settings that come as JSON. It prints one line of JSON.

It logs nothing. Like jaxrl, it spends a step on each reset, which is not counted. The final policy
plays some episodes afterwards.
"""

import json
import math
import sys
import time
from importlib import metadata
from typing import Any

import jax
import suite_envs
from navix.agents import PPO, ActorCritic, PPOHparams


def main() -> None:
    s = json.loads(sys.argv[1])
    if (s["hidden"], s["activation"]) != ([64, 64], "tanh"):
        sys.exit("Navix's network has two tanh layers of 64 units.")
    env = suite_envs.make(s)
    space = env.own.observation_space
    flat = env.own.replace(
        observation_fn=lambda state: env.own.observation_fn(state).ravel(),
        observation_space=space.replace(shape=(math.prod(space.shape),)),
        gamma=s["gamma"],
    )
    hparams = PPOHparams(
        budget=s["steps"],
        num_envs=s["num_envs"],
        num_steps=s["rollout_length"],
        num_minibatches=s["minibatches"],
        num_epochs=s["epochs"],
        gae_lambda=s["gae_lambda"],
        clip_eps=s["clip"],
        ent_coef=s["entropy_coef"],
        vf_coef=2 * s["value_coef"],  # It halves the squared error.
        max_grad_norm=s["max_grad_norm"],
        lr=s["lr"],
        anneal_lr=False,
        clip_value_loss=s["value_clip"] is not None,
    )
    network = ActorCritic(action_dim=env.actions)
    agent = PPO(hparams=hparams, network=network, env=flat)

    def train(key: jax.Array) -> tuple:
        state, logs = agent.train(key)
        return state.frames - logs["agent/train/done_mask"].sum(), state.params

    def act(params: Any, obs: jax.Array, key: jax.Array) -> jax.Array:
        return network.apply(params, (), obs, False, method="policy")[1].sample(seed=key)

    key = jax.random.PRNGKey(s["seed"])
    compiled = jax.jit(train).lower(key).compile()
    ready = time.monotonic()
    transitions, params = jax.block_until_ready(compiled(key))
    seconds = time.monotonic() - ready
    result = {
        "steps_per_second": int(transitions) / seconds,
        "seconds": seconds,
        "versions": {name: metadata.version(name) for name in ("navix", "jax")},
    }
    print(json.dumps(result | suite_envs.evaluate(env, act, params, s)))


if __name__ == "__main__":
    main()
