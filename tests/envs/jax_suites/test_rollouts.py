"""Our rollouts are those of each suite's own stepping, through terminations and time limits."""

import functools
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import spaces
from jaxrl.envs import jax_suites, lookup
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.testing.envs import _random_action

pytestmark = pytest.mark.suites
has_navix = pytest.mark.skipif(sys.version_info < (3, 12), reason="Navix needs Python 3.12")
exhaustive = pytest.mark.exhaustive(minutes=2)


class Own(NamedTuple):
    """What a suite's own step says. `done` includes the time limit."""

    obs: Any
    reward: Any
    done: Any
    terminated: Any
    info: Any = None


def make(suite, env_id, time_limit=None, **options):
    settings = EnvSettings(time_limit=time_limit, env_kwargs=options)
    return lookup.make(lookup.find(env_id, suite), settings)


def compare(env, reset, step, steps, num_envs=8, ends=("terminated", "truncated"), tolerance=1e-6):
    """Plays random actions in `env` and in the suite's own, and returns our timesteps.

    `reset(key)` gives `(state, obs)`, and `step(key, state, action)` gives `(state, Own)`.
    """
    close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
    rng = np.random.default_rng(0)
    reset, step, our_step = jax.jit(reset), jax.jit(step), jax.jit(env.step)
    keys = jax.random.split(jax.random.key(0), num_envs)
    state, ours = jax.jit(env.reset)(keys)
    own_states, action, timesteps = [None] * num_envs, None, []
    for _ in range(steps):
        timesteps.append(ours := jax.device_get(ours))
        keys, env_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        for n, key in enumerate(np.asarray(jax.random.key_data(env_keys))):
            mine = jax.tree.map(lambda x, n=n: x[n], ours)
            if mine.first:
                own_states[n], obs = reset(key)
            else:
                own_states[n], own = step(key, own_states[n], action[n])
                obs = own.obs
                close(mine.per_agent.reward, own.reward)
                assert (mine.last, mine.terminated) == (own.done, own.terminated)
                for name, value in own.info.items() if own.info and own.done else ():
                    close(mine.info[env.info_keys.index(name)], value, err_msg=name)
            jax.tree.map(close, mine.obs, jax.device_get(obs))
        action = _random_action(env.spec, ours, rng)
        state, ours = our_step(state, ours, action)
    timesteps = jax.tree.map(lambda *x: np.stack(x), *timesteps)
    assert timesteps.first[1:].any()
    assert timesteps.terminated.any() == ("terminated" in ends)
    assert (timesteps.truncated & ~timesteps.terminated).any() == ("truncated" in ends)
    return timesteps


def in_brax_style(env, episode_length, action_repeat=1):
    from brax.envs.wrappers.training import EpisodeWrapper

    wrapped = EpisodeWrapper(env, episode_length, action_repeat)

    def reset(key):
        state = wrapped.reset(key)
        return state, state.obs

    def step(key, state, action):
        state = wrapped.step(state, action)
        done = state.done > 0
        sums = {name: state.info["episode_metrics"][name] for name in state.metrics}
        terminated = done & (state.info["truncation"] == 0)
        return state, Own(state.obs, state.reward, done, terminated, sums)

    return reset, step


@pytest.mark.parametrize("pipeline", ["spring", pytest.param("generalized", marks=exhaustive)])
def test_brax(pipeline):
    from brax import envs

    own = in_brax_style(envs.get_environment("inverted_pendulum", backend=pipeline), 9)
    env = make("brax", "inverted_pendulum", 9, backend=pipeline)
    timesteps = compare(env, *own, steps=32, tolerance=1e-3)
    starts = timesteps.obs[timesteps.first]
    assert len(np.unique(starts, axis=0)) == len(starts) > 16


@pytest.fixture(scope="module")
def falling():
    """Registers Playground's pendulum with what only its robots have: ends and privileged state."""
    from mujoco_playground import dm_control_suite
    from mujoco_playground._src.dm_control_suite import pendulum

    class Falling(pendulum.SwingUp):
        def reset(self, rng):
            return self.split(super().reset(rng))

        def step(self, state, action):
            state = super().step(state, action)
            state.metrics["speed"] = jnp.abs(state.data.qvel[0])
            return self.split(state.replace(done=(state.metrics["speed"] > 2).astype(float)))

        def split(self, state):
            state.metrics.setdefault("speed", jnp.zeros(()))
            return state.replace(obs={"state": state.obs[:2], "privileged_state": state.obs})

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(dm_control_suite._envs, "Falling", Falling)
        patch.setitem(dm_control_suite._cfgs, "Falling", pendulum.default_config)
        yield "Falling"


@pytest.mark.parametrize("impl", ["jax", pytest.param("warp", marks=exhaustive)])
def test_playground(falling, impl):
    from mujoco_playground import registry

    own = in_brax_style(registry.load(falling, config_overrides={"impl": impl}), 8)
    env = make("playground", falling, 8, impl=impl)
    compare(env, *own, steps=20, tolerance=1e-3)
    assert env.spec.critic_keys == ("privileged_state",)
    blind = make("playground", falling, privileged_state=False).spec
    assert (list(spaces.leaves(blind.observation)), blind.critic_keys) == (["state"], ())


@exhaustive
def test_a_robot_on_warp_has_its_own_contacts_through_falls_and_resets():
    from mujoco_playground import registry

    from jaxrl.envs.jax_suites import menagerie

    options = {"impl": "warp", "naconmax": 256, "action_scale": 1.5}
    with menagerie.from_envpool():
        own = in_brax_style(registry.load("Go1JoystickFlatTerrain", None, options), 25)
    env = make("playground", "Go1JoystickFlatTerrain", 25, **options)
    compare(env, *own, steps=30, num_envs=4, tolerance=1e-3)


@exhaustive
def test_playground_keeps_its_own_time_limit_and_action_repeat():
    from mujoco_playground import registry

    reset, step = in_brax_style(registry.load("CartpoleSwingup", None, {"impl": "jax"}), 12, 3)

    def without_metrics(key, state, action):  # The wrapper counts only the last repeat's.
        state, own = step(key, state, action)
        return state, own._replace(info=None)

    env = make("playground", "CartpoleSwingup", episode_length=12, action_repeat=3)
    compare(env, reset, without_metrics, steps=12, ends=["truncated"], tolerance=1e-3)


@pytest.mark.parametrize(
    "env_id", ["Craftax-Classic-Symbolic-v1", pytest.param("Craftax-Symbolic-v1", marks=exhaustive)]
)
def test_craftax(env_id):
    from craftax.craftax_env import make_craftax_env_from_name

    own = make_craftax_env_from_name(env_id, auto_reset=False)
    limit = 150 if "Classic" in env_id else 250
    params = own.default_params.replace(max_timesteps=limit)

    def step(key, state, action):
        obs, state, reward, done, info = own.step(key, state, action, params)
        del info["discount"]
        is_dead = own.is_terminal(state.replace(timestep=0), params)
        return state, Own(obs, reward, done, is_dead, info)

    env = make("craftax", env_id, limit)
    timesteps = compare(
        env, lambda key: own.reset(key, params)[::-1], step, steps=limit + 5, tolerance=1e-5
    )
    assert timesteps.info[timesteps.truncated].max() == 100


def in_jumanji_style(env, is_terminal, to_action=lambda action: action):
    def observed(timestep):
        return timestep.observation._asdict()

    def reset(key):
        state, timestep = env.reset(key)
        return state, observed(timestep)

    def step(key, state, action):
        state, timestep = env.step(state, to_action(action))
        terminated = timestep.last() & is_terminal(state, timestep)
        reward = timestep.reward.sum()
        return state, Own(observed(timestep), reward, timestep.last(), terminated, timestep.extras)

    return reset, step


def test_jumanji_with_a_mask_over_combinations():
    import jumanji

    own = in_jumanji_style(
        jumanji.make("Tetris-v0", time_limit=14),
        lambda state, timestep: ~timestep.observation.action_mask.any(),
        lambda action: jnp.array([action // 10, action % 10]),
    )
    env = make("jumanji", "Tetris-v0", 14)
    assert (env.spec.action, env.spec.mask) == (spaces.Discrete(40), "inside")
    compare(env, *own, steps=32)


@pytest.mark.parametrize("limit", [None, 130])
def test_jumanji_with_several_agents_keeps_or_exceeds_its_own_limit(limit):
    import jumanji

    own = in_jumanji_style(
        jumanji.make("Cleaner-v0", time_limit=limit), lambda state, _: (state.grid != 0).all()
    )
    env = make("jumanji", "Cleaner-v0", limit)
    timesteps = compare(env, *own, steps=135, num_envs=2, ends=["truncated"])
    assert timesteps.length.max() == (limit or 100)


@exhaustive
def test_jumanji_with_rewards_that_depend_on_the_limit():
    import jumanji

    def reward_fn(found, step, time_limit):
        return found.sum(1) * (1 - step / time_limit)

    options = {"reward_fn": reward_fn, "target_contact_range": 0.1}
    inner = jumanji.make("SearchAndRescue-v0", time_limit=10, **options)
    env = make("jumanji", "SearchAndRescue-v0", 10, **options)
    own = in_jumanji_style(inner, lambda state, _: state.targets.found.all())
    assert compare(env, *own, steps=14, ends=["truncated"], tolerance=1e-4).reward.any()


@has_navix
@pytest.mark.parametrize("view", ["symbolic", pytest.param("rgb_first_person", marks=exhaustive)])
def test_navix(view):
    import navix

    env_id = "Navix-LavaGapS5-v0"
    own = navix.make(env_id, max_steps=12, observation_fn=getattr(navix.observations, view))

    def reset(key):
        timestep = own.reset(key)
        return timestep, timestep.observation

    def step(key, timestep, action):
        new = own.step(timestep, action)
        return new, Own(new.observation, new.reward, new.is_done(), new.is_termination())

    env = make("navix", env_id, 12, observation_fn=view)
    compare(env, reset, step, steps=30)
    assert bool(env.spec.images) == (view != "symbolic")


def in_jaxmarl_style(env, is_terminal, observe):
    def reset(key):
        obs, state = env.reset(key)
        return state, observe(obs, state)

    def step(key, state, action):
        actions = dict(zip(env.agents, action, strict=True))
        obs, state, rewards, dones, _ = env.step_env(key, state, actions)
        reward = stacked(env, rewards)
        return state, Own(observe(obs, state), reward, dones["__all__"], is_terminal(state, dones))

    return reset, step


def stacked(env, by_agent):
    return jnp.stack([by_agent[agent] for agent in env.agents])


def load_jaxmarl():
    jax_suites.OptionalSuite("jaxmarl")._load()  # A plain import would undo pytest's capture.
    return sys.modules["jaxmarl"]


def test_jaxmarl_with_masks_and_agents_that_die():
    jaxmarl = load_jaxmarl()
    scenario = jaxmarl.environments.smax.map_name_to_scenario("3m")
    own = jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, max_steps=16)

    def observe(obs, state):
        mask = stacked(own, own.get_avail_actions(state))
        return {"observation": stacked(own, obs), "action_mask": mask}

    def is_terminal(state, dones):
        return ~state.state.unit_alive.reshape(2, 3).any(1).all()

    env = make("jaxmarl", "HeuristicEnemySMAX", scenario="3m", max_steps=16)
    compare(env, *in_jaxmarl_style(own, is_terminal, observe), steps=40, tolerance=1e-4)
    assert env.info_keys == ("won",)


@pytest.mark.parametrize(("limit", "max_steps"), [(None, 25), (31, 30)])
def test_jaxmarl_with_agents_of_different_spaces(limit, max_steps):
    own = load_jaxmarl().make("MPE_simple_speaker_listener_v4", max_steps=max_steps)

    def observe(obs, state):
        padded = jnp.stack([jnp.pad(obs["speaker_0"], (0, 8)), obs["listener_0"]])
        return {"observation": padded, "action_mask": np.array([[1, 1, 1, 0, 0], [1] * 5])}

    env = make("jaxmarl", "MPE_simple_speaker_listener_v4", limit)
    stepping = in_jaxmarl_style(own, lambda *_: False, observe)
    compare(env, *stepping, steps=35, num_envs=2, ends=["truncated"], tolerance=1e-5)


@exhaustive
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("overcooked", {"max_steps": 45}),
        ("overcooked_v2", {"max_steps": 10}),
        ("coin_game", {"num_inner_steps": 4, "num_outer_steps": 3}),
        ("jaxnav", {"max_steps": 5}),
    ],
)
def test_jaxmarl_with_other_limits(env_id, options):
    own = load_jaxmarl().make(env_id, **options)
    stepping = in_jaxmarl_style(own, lambda *_: False, lambda obs, _: stacked(own, obs))
    env = make("jaxmarl", env_id, **options)
    compare(env, *stepping, steps=50, num_envs=1, ends=["truncated"], tolerance=1e-4)


def test_jaxmarl_keeps_the_final_observation_of_a_game_that_resets_itself():
    own = load_jaxmarl().make("coin_game", num_inner_steps=99)

    def step(key, state, action):
        obs, state, rewards, _, _ = own.step_env(key, state, dict(zip("01", action, strict=True)))
        return state, Own(stacked(own, obs), stacked(own, rewards), state.step == 3, False)

    reset, _ = in_jaxmarl_style(own, None, lambda obs, _: stacked(own, obs))
    env = make("jaxmarl", "coin_game", num_inner_steps=3, num_outer_steps=1)
    compare(env, reset, step, steps=9, ends=["truncated"])


def test_jaxmarl_has_no_scripted_players_and_takes_lists_for_arrays():
    assert make("jaxmarl", "MPE_simple_facmac_v1").spec.players == tuple(
        f"adversary_{n}" for n in range(3)
    )
    assert make("jaxmarl", "MPE_simple_v3", mass=[2.0, 1.0])._env._env.mass.tolist() == [2, 1]


@exhaustive
def test_overcooked_adds_its_shaped_rewards_on_request():
    own = load_jaxmarl().make("overcooked", max_steps=200)

    def step(key, state, action):
        actions = dict(zip(own.agents, action, strict=True))
        obs, state, rewards, dones, info = own.step_env(key, state, actions)
        reward = stacked(own, rewards) + 0.5 * stacked(own, info["shaped_reward"])
        return state, Own(stacked(own, obs), reward, dones["__all__"], False)

    reset, _ = in_jaxmarl_style(own, None, lambda obs, _: stacked(own, obs))
    env = make("jaxmarl", "overcooked", 200, layout="cramped_room", shaped_reward=0.5)
    assert compare(env, reset, step, steps=203, num_envs=4, ends=["truncated"]).reward.any()
