"""Times rejax's PPO on a workload's settings, which come as JSON. It prints one line of JSON.

Its evaluation is off, it logs nothing, and its steps are those that it says it took.
"""

import json
import sys
import time
from importlib import metadata

import jax
from rejax import PPO


def main() -> None:
    s = json.loads(sys.argv[1])
    algorithm = PPO.create(
        env=s["env"],
        agent_kwargs={"activation": s["activation"], "hidden_layer_sizes": s["hidden"]},
        total_timesteps=s["steps"],
        eval_freq=s["steps"],
        skip_initial_evaluation=True,
        num_envs=s["num_envs"],
        num_steps=s["rollout_length"],
        num_epochs=s["epochs"],
        num_minibatches=s["minibatches"],
        learning_rate=s["lr"],
        gamma=s["gamma"],
        gae_lambda=s["gae_lambda"],
        clip_eps=s["clip"],
        ent_coef=s["entropy_coef"],
        vf_coef=2 * s["value_coef"],  # It halves the squared error.
        max_grad_norm=s["max_grad_norm"],
    ).replace(eval_callback=lambda *_: ())

    def train(key: jax.Array) -> tuple:
        state, _ = algorithm.train(key)
        # XLA would drop the training of parameters that are not returned.
        return state.global_step, state.actor_ts.params, state.critic_ts.params

    keys = jax.random.PRNGKey(s.get("seed", 0))
    if "seeds" in s:
        train = jax.vmap(train)
        keys = jax.vmap(jax.random.PRNGKey)(jax.numpy.array(s["seeds"]))
    began = time.monotonic()
    compiled = jax.jit(train).lower(keys).compile()
    ready = time.monotonic()
    steps = jax.block_until_ready(compiled(keys))[0]
    seconds = time.monotonic() - ready
    result = {
        "steps_per_second": int(steps.sum()) / seconds,
        "compile_seconds": ready - began,
        "versions": {name: metadata.version(name) for name in ("rejax", "jax", "gymnax")},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
