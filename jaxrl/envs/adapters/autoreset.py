"""Turns a `JaxEnv` into the endless stream of timesteps that the collectors read."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.core.env import NO_PARAMS, EnvParams, EnvStep, GoalEnv, GoalReward, JaxEnv
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs import params
from jaxrl.envs.adapters import declared_spaces, goals, resets
from jaxrl.envs.adapters.timesteps import TimeStepBuilder, checked_array, numbers_in
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.errors import UsageError
from jaxrl.runtime import jax_internals
from jaxrl.spaces import structured
from jaxrl.spaces.env_spec import player_names


class AutoResetEnv:
    """Implements `DeviceEnv` for a `JaxEnv`.

    The env resets on the step after an episode's last, so the last timestep holds the real final
    observation. Every env takes each step, and a reset then replaces the result where it is due.

    The state of an env is the pair `(key, env state)`, with each PRNG key held as its integers.
    Checkpoints store it in that form.

    The constructor traces one reset and one step, so a wrong shape or dtype raises a `UsageError`
    before the run starts.
    """

    size = None
    can_fail = False
    why_no_params = "it declares none in env_params. Give its other options in env_kwargs"

    def __init__(self, env: JaxEnv, settings: EnvSettings) -> None:
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise UsageError(
                    f"{type(env).__name__} has no {name}. Set it in the class or in __init__."
                )
        self._env = env
        self.step_seconds = env.step_seconds
        self.policy_metadata = dict(env.policy_metadata)
        self._restart = resets.on_demand if env.expensive_reset else resets.at_every_step
        self._state_shapes, mask = jax.eval_shape(self._state_and_mask, jax.random.key(0))
        self._has_masks = mask is not None
        action = declared_spaces.actions(env.action_space)
        self._builder = TimeStepBuilder(
            declared_spaces.observations(env.observation_space, settings.view.image_layout),
            structured.declared(action, lambda name: getattr(env, name, None)),
            _with_declared_keys(settings, env),
            time_limit=env.time_limit,
            has_masks=self._has_masks,
            players=player_names(env.possible_agents) if len(env.possible_agents) else (),
        )
        self.spec = self._builder.spec
        self.info_keys = self._builder.info_keys
        self.goal_reward: GoalReward | None = None
        if isinstance(env, GoalEnv):
            self.goal_reward = goals.DeviceGoalReward(env)
        self._result_shapes = jax.eval_shape(self._reset_and_step, jax.random.key(0), {})
        self.env_params: Mapping[str, Any] = params.declared(env.env_params)
        self._why_unusable: dict[str, str | None] = {}
        self._env = self._with_params(params.fixed(self, settings.env_params))

    def unusable_params(self, values: EnvParams) -> dict[str, str]:
        """Finds the parameters that cannot be traced, and those that the env never reads."""
        unchecked = {name: x for name, x in values.items() if name not in self._why_unusable}
        if unchecked:
            self._why_unusable |= self._trace_with(unchecked)
        return {name: cause for name in values if (cause := self._why_unusable[name])}

    def reset(
        self, keys: Array, env_params: Mapping[str, Any] = NO_PARAMS
    ) -> tuple[PyTree, TimeStep]:
        keys, env_keys = jax.vmap(_split)(keys)
        env_state, obs, mask = jax.vmap(self._started)((env_keys, dict(env_params)))
        return (jax.random.key_data(keys), env_state), jax.vmap(self._builder.first)(obs, mask)

    def step(
        self,
        state: PyTree,
        previous: TimeStep,
        action: PyTree,
        env_params: Mapping[str, Any] = NO_PARAMS,
    ) -> tuple[PyTree, TimeStep]:
        key_data, before = state
        # Only the reset or the step takes effect, so one key serves both.
        keys, env_keys = jax.vmap(_split)(jax.random.wrap_key_data(key_data))
        inputs = (env_keys, dict(env_params))
        stepped, step = jax.vmap(self._stepped)(inputs, before, action)
        env_state, obs, mask = self._restart(self._started, inputs, previous.last, stepped)
        env_state = jax.vmap(self._carried_over)(previous.last, before, env_state)
        timestep = jax.vmap(self._builder.next)(previous, step._replace(obs=obs, action_mask=mask))
        return (jax.random.key_data(keys), env_state), timestep

    def draw(self, state: PyTree, obs: PyTree) -> np.ndarray:
        """Returns the env's own picture, or else one of the first player's first image or part."""
        from jaxrl.envs.adapters import drawing  # Pillow is slow to import.

        picture = self._env.draw_state(_wrap_keys(state[1], self._state_shapes))
        if picture is not None:
            return drawing.enlarge(np.asarray(picture, np.uint8))
        space = self.spec.preprocessor.frame_space
        agent_axes = len(self.spec.agent_shape)

        def newest(leaf: spaces.Leaf, x: np.ndarray) -> np.ndarray:
            is_stacked = x.ndim > agent_axes + len(leaf.shape)
            return x.take(-1, agent_axes) if is_stacked else x

        frame = spaces.apply(newest, space, self.spec.without_mask(obs))
        picture = self._env.draw_observation(frame)
        if picture is not None:
            return drawing.enlarge(np.asarray(picture, np.uint8))
        parts = zip(spaces.leaves(space).values(), spaces.values(space, frame), strict=True)
        leaf, x = max(parts, key=lambda part: bool(spaces.images(part[0])))
        return drawing.draw_values(leaf, x[0] if agent_axes else x)

    def _started(self, inputs: tuple[Array, EnvParams]) -> tuple[PyTree, PyTree, Array | None]:
        """Resets one env, and returns its checked state, observation and mask."""
        state, start = self._reset_env(*inputs)
        return _unwrap_keys(state), *self._obs_and_mask(start, "reset")

    def _stepped(
        self, inputs: tuple[Array, EnvParams], state: PyTree, action: PyTree
    ) -> tuple[PyTree, EnvStep]:
        """Steps one env, and returns what `_started` does, and the rest of the step."""
        next_state, step = self._step_env(*inputs, _wrap_keys(state, self._state_shapes), action)
        next_state = _checked_state(_unwrap_keys(next_state), state)
        rest = step._replace(obs=None, action_mask=None, info=numbers_in(step.info or {}))
        return (next_state, *self._obs_and_mask(step, "step")), rest

    def _carried_over(self, is_new: Array, before: PyTree, state: PyTree) -> PyTree:
        """Lets one env that has just been reset keep parts of its last episode's state."""
        kept = self._env.carry_over(*(_wrap_keys(x, self._state_shapes) for x in (before, state)))
        kept = _checked_state(_unwrap_keys(kept), state)
        return jax.tree.map(lambda x, y: y if x is y else jnp.where(is_new, x, y), kept, state)

    def _reset_env(self, key: Array, env_params: EnvParams) -> tuple[PyTree, EnvStep]:
        """Calls the env's `reset`, and makes an array of each Python number in its state."""
        result = self._with_params(env_params).reset(key)
        state, start = self._pair(result, "reset", "(state, obs)")
        state = jax.tree.map(
            lambda x: x if _is_key(x) else jnp.asarray(x, jnp.result_type(x)), state
        )
        return state, start if isinstance(start, EnvStep) else EnvStep(start)

    def _step_env(
        self, key: Array, env_params: EnvParams, state: PyTree, action: PyTree
    ) -> tuple[PyTree, EnvStep]:
        name = type(self._env).__name__
        result = self._with_params(env_params).step(key, state, action)
        state, step = self._pair(result, "step", "(state, EnvStep)")
        if not isinstance(step, EnvStep):
            raise UsageError(
                f"{name}.step must return (state, EnvStep), but its second value is "
                f"{type(step).__name__}."
            )
        if (step.action_mask is not None) != self._has_masks:
            raise UsageError(
                f"{name} must give an action_mask in both reset and step, or in neither. From "
                "reset, return (state, EnvStep(obs, action_mask=mask))."
            )
        return state, step

    def _pair(self, result: Any, method: str, form: str) -> Any:
        """Checks that one of the env's methods has returned two values."""
        if not isinstance(result, tuple) or len(result) != 2:
            found = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise UsageError(
                f"{type(self._env).__name__}.{method} must return {form}, but it returned {found}."
            )
        return result

    def _obs_and_mask(self, step: EnvStep, method: str) -> tuple[PyTree, Array | None]:
        scalar = jnp.zeros(())
        obs = self._builder.checked_obs(step.obs, scalar, method)
        return obs, self._builder.checked_mask(step.action_mask, scalar, method)

    def _state_and_mask(self, key: Array) -> tuple[PyTree, Any]:
        state, start = self._reset_env(key, {})
        return state, start.action_mask

    def _reset_and_step(self, key: Array, env_params: EnvParams) -> tuple[PyTree, TimeStep]:
        action = spaces.zeros(self.spec.action, jnp, 1, *self.spec.agent_shape)
        batch = {name: x[None] for name, x in env_params.items()}
        state, first = self.reset(key[None], batch)
        return self.step(state, first, spaces.to_env(self.spec.action, action), batch)

    def _with_params(self, env_params: EnvParams) -> JaxEnv:
        return self._env.with_env_params(env_params) if env_params else self._env

    def _trace_with(self, values: EnvParams) -> dict[str, str | None]:
        """Traces the env with these parameters, and returns for each why it is unusable, if so."""
        try:
            traced = jax.jit(self._reset_and_step).trace(jax.random.key(0), values)
            dtypes = [
                [x.dtype for x in jax.tree.leaves(shapes)]
                for shapes in (traced.out_info, self._result_shapes)
            ]
            if dtypes[0] != dtypes[1]:
                raise TypeError("it changes a dtype in the env's state")
        except Exception as error:
            if len(values) > 1:
                return {name: self._trace_with({name: x})[name] for name, x in values.items()}
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            reason = (
                "cannot be traced, as happens when it decides a shape or a Python branch "
                f"({cause:.200}). Set it in env_kwargs, where each value compiles a program"
            )
            return dict.fromkeys(values, reason)
        _, *are_read = jax_internals.inputs_needed(traced, [True] * len(dtypes[0]))
        unread = (
            "would have no effect: the env's reset and step never read it from its parameters. If "
            "the env uses it when it is built, set it in env_kwargs"
        )
        return {
            name: None if x else unread for name, x in zip(sorted(values), are_read, strict=True)
        }


def _with_declared_keys(settings: EnvSettings, env: JaxEnv) -> EnvSettings:
    """Adds the env's own `critic_keys` and `log_info` to the settings of those names."""

    def joined(name: str, user_keys: tuple[str, ...]) -> tuple[str, ...]:
        declared = getattr(env, name)
        if isinstance(declared, str):
            declared = (declared,)
        return (*(key for key in declared if key not in user_keys), *user_keys)

    chosen = settings.view.critic_keys  # If it is empty, the actor is to see everything.
    critic_keys = () if chosen == () else joined("critic_keys", chosen or ())
    view = dataclasses.replace(settings.view, critic_keys=critic_keys)
    return dataclasses.replace(settings, view=view, log_info=joined("log_info", settings.log_info))


def _split(key: Array) -> tuple[Array, Array]:
    first, second = jax.random.split(key)
    return first, second


def _checked_state(stepped: PyTree, reset: PyTree) -> PyTree:
    """Returns the state from `step` in the dtypes of the one from `reset`, which it must match."""
    found: Any = jax.tree.structure(stepped)
    expected = jax.tree.structure(reset)
    if found != expected:
        raise UsageError(
            f"the state from step has the structure {found!s:.300}, but the one from reset has "
            f"{expected!s:.300}."
        )

    def check(path: Any, value: Any, like: Array) -> Array:
        what = f"state{jax.tree_util.keystr(path)} from step"
        try:
            return checked_array(jnp, value, like.shape, like.dtype, what)
        except UsageError as error:
            raise UsageError(f"{error} The state must stay as reset returns it.") from None

    return jax.tree.map_with_path(check, stepped, reset)


def _is_key(x: Any) -> bool:
    is_array = isinstance(x, Array | jax.ShapeDtypeStruct)
    return is_array and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _unwrap_keys(tree: PyTree) -> PyTree:
    """Replaces each PRNG key with its integers, which checkpoints store like any array."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def _wrap_keys(tree: PyTree, like: PyTree) -> PyTree:
    """Undoes `_unwrap_keys`, wherever `like` has a key."""

    def wrap(x: Array, model: Any) -> Array:
        return jax.random.wrap_key_data(x, dtype=model.dtype) if _is_key(model) else x

    return jax.tree.map(wrap, tree, like)
