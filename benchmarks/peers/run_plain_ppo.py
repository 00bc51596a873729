"""Times a plain PPO on a workload's settings, which come as JSON. It prints one line of JSON.

It is the PPO that a researcher would write for one gymnax env with discrete actions: a single
compiled function, mapped over the seeds, with no logs and no checks. It needs only jaxrl's own
dependencies, so it can be the peer on a machine where nothing can be installed.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax
from jax import Array


class Network(nn.Module):
    """Separate tanh networks for the policy's log-probabilities and for the value."""

    hidden: tuple[int, ...]
    actions: int

    @nn.compact
    def __call__(self, obs: Array) -> tuple[Array, Array]:
        results = []
        for size, gain in ((self.actions, 0.01), (1, 1.0)):
            x = obs
            for width in self.hidden:
                x = nn.tanh(nn.Dense(width, kernel_init=nn.initializers.orthogonal(2**0.5))(x))
            results.append(nn.Dense(size, kernel_init=nn.initializers.orthogonal(gain))(x))
        return nn.log_softmax(results[0]), results[1][..., 0]


class Samples(NamedTuple):
    obs: Array
    action: Array
    log_prob: Array
    value: Array
    advantage: Array | None = None


def make_train(s: dict[str, Any], iterations: int) -> Callable[[Array], Any]:
    """Returns a function from a key to the weights, and to the last rollout's episode length."""
    env, env_params = gymnax.make(s["env"])
    network = Network(tuple(s["hidden"]), env.num_actions)
    optimizer = optax.chain(
        optax.clip_by_global_norm(s["max_grad_norm"]), optax.adam(s["lr"], eps=1e-5)
    )
    num_envs, length = s["num_envs"], s["rollout_length"]

    def of_action(log_probs: Array, action: Array) -> Array:
        return (log_probs * jax.nn.one_hot(action, env.num_actions)).sum(-1)

    def loss(weights: Any, batch: Samples) -> Array:
        log_probs, value = network.apply(weights, batch.obs)
        ratio = jnp.exp(of_action(log_probs, batch.action) - batch.log_prob)
        advantage = jax.nn.standardize(batch.advantage)
        clipped = ratio.clip(1 - s["clip"], 1 + s["clip"])
        surrogate = jnp.minimum(ratio * advantage, clipped * advantage)
        target = batch.value + batch.advantage
        near = value.clip(batch.value - s["value_clip"], batch.value + s["value_clip"])
        error = jnp.maximum((value - target) ** 2, (near - target) ** 2)
        entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
        return (s["value_coef"] * error - surrogate - s["entropy_coef"] * entropy).mean()

    def collect(weights: Any, envs: Any, key: Array) -> tuple[Any, Samples, Array]:
        def step(envs: Any, key: Array) -> Any:
            obs, state = envs
            keys = jax.random.split(key, num_envs + 1)
            log_probs, value = network.apply(weights, obs)
            action = jax.random.categorical(keys[0], log_probs)
            *envs, reward, terminated, truncated, _ = jax.vmap(env.step, (0, 0, 0, None))(
                keys[1:], state, action, env_params
            )
            samples = Samples(obs, action, of_action(log_probs, action), value)
            return tuple(envs), (samples, reward, terminated | truncated)

        envs, (samples, reward, done) = jax.lax.scan(step, envs, jax.random.split(key, length))
        next_value = jnp.r_[samples.value[1:], network.apply(weights, envs[0])[1][None]]
        discount = s["gamma"] * ~done
        deltas = reward + discount * next_value - samples.value
        _, advantage = jax.lax.scan(
            lambda later, now: (now[0] + s["gae_lambda"] * now[1] * later,) * 2,
            jnp.zeros(num_envs),
            (deltas, discount),
            reverse=True,
            unroll=16,
        )
        return envs, samples._replace(advantage=advantage), done.size / jnp.maximum(done.sum(), 1)

    def gradient_step(learner: Any, batch: Samples) -> tuple[Any, None]:
        weights, moments = learner
        updates, moments = optimizer.update(jax.grad(loss)(weights, batch), moments)
        return (optax.apply_updates(weights, updates), moments), None

    def iteration(state: Any, key: Array) -> tuple[Any, Array]:
        learner, envs = state
        keys = jax.random.split(key, s["epochs"] + 1)
        envs, samples, episode_length = collect(learner[0], envs, keys[0])

        def epoch(learner: Any, key: Array) -> tuple[Any, None]:
            order = jax.random.permutation(key, num_envs * length).reshape(s["minibatches"], -1)
            batches = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[order], samples)
            return jax.lax.scan(gradient_step, learner, batches)

        return (jax.lax.scan(epoch, learner, keys[1:])[0], envs), episode_length

    def train(key: Array) -> tuple[Any, Array]:
        env_key, weight_key, key = jax.random.split(key, 3)
        envs = jax.vmap(env.reset, (0, None))(jax.random.split(env_key, num_envs), env_params)
        weights = network.init(weight_key, envs[0])
        start = (weights, optimizer.init(weights)), envs
        (learner, _), lengths = jax.lax.scan(iteration, start, jax.random.split(key, iterations))
        return learner[0], lengths[-1]

    return train


def main() -> None:
    s = json.loads(sys.argv[1])
    per_iteration = s["num_envs"] * s["rollout_length"]
    iterations = s["steps"] // per_iteration
    keys = jax.vmap(jax.random.key)(jnp.arange(s["members"]))
    program = jax.jit(jax.vmap(make_train(s, iterations))).lower(keys).compile()
    began = time.monotonic()
    _, lengths = jax.block_until_ready(program(keys))
    rate = s["members"] * iterations * per_iteration / (time.monotonic() - began)
    print(json.dumps({"steps_per_second": rate, "episode_length": float(lengths.mean())}))


if __name__ == "__main__":
    main()
