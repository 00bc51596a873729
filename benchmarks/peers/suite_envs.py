"""The JAX suites' envs behind one interface, for the peers and for timing the envs alone.

It imports nothing of jaxrl, so that it runs in the peers' venvs and shares none of our adapters.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Settings = dict[str, Any]


class Env(NamedTuple):
    """One env, which never resets itself.

    Attributes:
        own: The suite's own object.
        reset: It takes a key, and returns the observation, as flat floats, and the state.
        step: It takes a key, a state and an action, and also returns the reward and the end.
        actions: The number of choices, or of continuous actions in [-1, 1].
        time_limit: The steps after which the caller must end an episode.
        continuous: Whether the actions are continuous.
        masked: Whether the observation ends with the action mask.
    """

    own: Any
    reset: Callable[..., tuple]
    step: Callable[..., tuple]
    actions: int
    time_limit: int
    continuous: bool = False
    masked: bool = False

    def random_action(self, obs: jax.Array, key: jax.Array) -> jax.Array:
        if self.continuous:
            return jax.random.uniform(key, (self.actions,), minval=-1)
        if self.masked:
            return jax.random.categorical(key, jnp.log(obs[..., -self.actions :]))
        return jax.random.randint(key, obs.shape[:-1], 0, self.actions)


def make(s: Settings) -> Env:
    return _MAKERS[s["backend"]](s["env"], **s.get("env_kwargs", {}))


def evaluate(env: Env, act: Callable[..., jax.Array], params: Any, s: Settings) -> dict[str, float]:
    """Plays one whole episode in each of `s["episodes"]` envs with `act(params, obs, key)`."""

    def play(params: Any, key: jax.Array) -> jax.Array:
        def step(carry: tuple) -> tuple:
            age, ended, total, key, obs, state = carry
            keys = jax.random.split(key, 1 + 2 * len(obs))
            action = jax.vmap(act, (None, 0, 0))(params, obs, keys[1::2])
            obs, state, reward, done = jax.vmap(env.step)(keys[2::2], state, action)
            return age + 1, ended | done, total + jnp.where(ended, 0, reward), keys[0], obs, state

        keys = jax.random.split(key, 1 + s["episodes"])
        zeros = jnp.zeros(s["episodes"])
        start = 0, zeros > 0, zeros, keys[0], *jax.vmap(env.reset)(keys[1:])
        end = jax.lax.while_loop(lambda x: (x[0] < env.time_limit) & ~x[1].all(), step, start)
        return end[2].mean()

    began = time.monotonic()
    mean = float(jax.jit(play)(params, jax.random.fold_in(jax.random.PRNGKey(s["seed"]), 2**20)))
    return {"mean_return": mean, "evaluation_seconds": time.monotonic() - began}


def _flat(*parts: Any) -> jax.Array:
    return jnp.concatenate([jnp.ravel(x).astype(jnp.float32) for x in jax.tree.leaves(parts)])


def _physics(env: Any, time_limit: int) -> Env:
    def reset(key: jax.Array) -> tuple:
        state = env.reset(key)
        return state.obs, state

    def step(_: jax.Array, state: Any, action: jax.Array) -> tuple:
        state = env.step(state, action)
        return state.obs, state, state.reward, state.done > 0

    return Env(env, reset, step, env.action_size, time_limit, continuous=True)


def _playground(name: str, **options: Any) -> Env:
    from mujoco_playground import registry

    env = registry.load(name, config_overrides=options)
    return _physics(env, registry.get_default_config(name).episode_length)


def _brax(name: str, **options: Any) -> Env:
    from brax import envs

    return _physics(envs.get_environment(name, **options), 1000)


def _craftax(name: str) -> Env:
    from craftax.craftax_env import make_craftax_env_from_name

    env = make_craftax_env_from_name(name, auto_reset=False)
    params = env.default_params
    return Env(
        env,
        lambda key: env.reset(key, params),
        lambda key, state, action: env.step(key, state, action, params)[:4],
        env.action_space(params).n,
        params.max_timesteps,
    )


def _jumanji(name: str) -> Env:
    import jumanji

    env = jumanji.make(name)

    def observe(timestep: Any) -> jax.Array:
        obs = timestep.observation
        return _flat(obs._replace(action_mask=None), obs.action_mask)

    def reset(key: jax.Array) -> tuple:
        state, timestep = env.reset(key)
        return observe(timestep), state

    def step(_: jax.Array, state: Any, action: jax.Array) -> tuple:
        state, timestep = env.step(state, action)
        return observe(timestep), state, timestep.reward, timestep.last()

    return Env(env, reset, step, int(env.action_spec.num_values), 2**30, masked=True)


def _navix(name: str) -> Env:
    import navix

    env = navix.make(name)

    def reset(key: jax.Array) -> tuple:
        timestep = env.reset(key)
        # Only pictures need the cache of tiles, which every reset would otherwise copy.
        timestep = timestep.replace(state=timestep.state.replace(cache=None))
        return _flat(timestep.observation), timestep

    def step(_: jax.Array, timestep: Any, action: jax.Array) -> tuple:
        timestep = env._step(timestep, action)  # The public step also computes a reset.
        return _flat(timestep.observation), timestep, timestep.reward, timestep.is_done()

    return Env(env, reset, step, len(env.action_set), env.max_steps)


def _jaxmarl(name: str) -> Env:
    """Stacks the players of a team, and adds up their rewards. A lone player gets no axis."""
    import jaxmarl

    env = jaxmarl.make(name)
    players = env.agents
    masked = "SMAX" in name

    def observe(obs: dict[str, jax.Array], state: Any) -> jax.Array:
        masks = env.get_avail_actions(state) if masked else {}
        rows = [_flat(obs[player], masks.get(player)) for player in players]
        return jnp.stack(rows) if len(rows) > 1 else rows[0]

    def reset(key: jax.Array) -> tuple:
        obs, state = env.reset(key)
        return observe(obs, state), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> tuple:
        actions = dict(zip(players, action.reshape(-1), strict=True))
        obs, state, rewards, dones, _ = env.step_env(key, state, actions)
        reward = sum(rewards[player] for player in players)
        return observe(obs, state), state, reward, dones["__all__"]

    return Env(env, reset, step, env.action_space(players[0]).n, 2**30, masked=masked)


_MAKERS = {
    "playground": _playground,
    "brax": _brax,
    "craftax": _craftax,
    "jumanji": _jumanji,
    "navix": _navix,
    "jaxmarl": _jaxmarl,
}
BACKENDS = tuple(_MAKERS)
