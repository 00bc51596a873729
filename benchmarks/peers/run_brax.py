"""Times Brax's PPO on a Brax or Playground env. The settings come as JSON, and so does the result.

Its evaluation is off. It trains in equal stretches, and its rate is the median of those that it
reports after the first, which compiles. The final policy plays some episodes afterwards.
"""

import functools
import json
import sys
from importlib import metadata
from statistics import median
from typing import Any

import jax
import numpy as np
import suite_envs
from brax.training.agents.ppo import networks
from brax.training.agents.ppo import train as ppo


def device_put_replicated(tree: Any, devices: list[jax.Device]) -> Any:
    """Stands in for the function that Brax calls once, and that JAX has removed."""
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    copies = jax.tree.map(lambda x: np.stack([x] * len(devices)), tree)
    return jax.device_put(copies, jax.NamedSharding(mesh, jax.P("i")))


def main() -> None:
    s = json.loads(sys.argv[1])
    if not hasattr(jax, "device_put_replicated"):
        jax.device_put_replicated = device_put_replicated
    env = suite_envs.make(s)
    wrap = None
    if s["backend"] == "playground":
        from mujoco_playground import wrapper

        wrap = wrapper.wrap_for_brax_training
    rates = {}
    make_policy, params, _ = ppo.train(
        env.own,
        num_timesteps=s["steps"],
        max_devices_per_host=1,
        wrap_env_fn=wrap,
        episode_length=env.time_limit,
        num_envs=s["num_envs"],
        unroll_length=s["rollout_length"],
        batch_size=s["num_envs"] // s["minibatches"],  # It counts whole rollouts of one env.
        num_minibatches=s["minibatches"],
        num_updates_per_batch=s["epochs"],
        learning_rate=s["lr"],
        discounting=s["gamma"],
        gae_lambda=s["gae_lambda"],
        clipping_epsilon=s["clip"],
        clipping_epsilon_value=s["value_clip"],
        entropy_cost=s["entropy_coef"],
        vf_loss_coefficient=2 * s["value_coef"],  # It halves the squared error.
        max_grad_norm=s["max_grad_norm"],
        normalize_observations=s["normalize_obs"],
        network_factory=functools.partial(
            networks.make_ppo_networks,
            policy_hidden_layer_sizes=s["hidden"],
            value_hidden_layer_sizes=s["hidden"],
            activation=getattr(jax.nn, s["activation"]),
        ),
        seed=s["seed"],
        num_evals=1 + s["stretches"],
        run_evals=False,
        progress_fn=lambda step, metrics: rates.update({step: float(metrics["training/sps"])}),
    )
    rate = median(list(rates.values())[1:])
    result = {
        "steps_per_second": rate,
        "seconds": max(rates) / rate,
        "stretches": rates,
        "versions": {name: metadata.version(name) for name in ("brax", "jax", "mujoco")},
    }
    params = jax.device_get(params)
    result |= suite_envs.evaluate(env, lambda p, obs, key: make_policy(p)(obs, key)[0], params, s)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
