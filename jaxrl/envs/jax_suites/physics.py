"""Adapts the interface that Brax and MuJoCo Playground share.

Their `reset` and `step` return one record, with `obs`, `reward`, `done` and `metrics`. The time
limit and the resets come from wrappers, which are left out here, so `done` is a termination.
"""

import abc
import atexit
import functools
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax import Array

from jaxrl.core.env import EnvStep, JaxEnv
from jaxrl.core.types import PyTree
from jaxrl.envs.env_settings import PRIVILEGED
from jaxrl.envs.jax_suites import batch_last
from jaxrl.errors import UsageError
from jaxrl.runtime import jax_internals, xla
from jaxrl.spaces import Box, ceil_div

_PICTURE = (360, 480)

if mujoco.get_mju_user_warning() is None:
    mujoco.set_mju_user_warning(warnings.warn)  # It would write a log into the working directory.
# MJX's use of NumPy is nothing that a user could change.
warnings.filterwarnings("ignore", "np.append converted", FutureWarning, r"mujoco\.mjx\.")


def _with_old_clip(method: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an env's method call `jnp.clip` with `a_min` and `a_max`, which JAX has renamed."""
    clip = jnp.clip

    def old_clip(*arguments: Any, **bounds: Any) -> Array:
        return clip(*arguments, **{name.removeprefix("a_"): x for name, x in bounds.items()})

    return mock.patch.object(jnp, "clip", old_clip)(lambda *arguments: method(*arguments))


class PhysicsState(NamedTuple):
    record: Any  # The env's own state.
    metrics: dict[str, Array]  # The sums over the episode so far.


class PhysicsEnv(JaxEnv):
    """Runs an env in Brax's style, and logs each episode's sums of its metrics.

    Most of a simulator's state is derived anew in each step, and never read by the next. Those
    arrays stay zero here, so that XLA neither stores them nor computes those that are unused.

    Args:
        env: The env, without wrappers.
        episode_length: The time limit, in the env's own steps.
        action_repeat: The number of the env's own steps in one of jaxrl's.
    """

    expensive_reset = True

    def __init__(self, env: Any, episode_length: int, action_repeat: int = 1) -> None:
        counts = {"episode_length": episode_length, "action_repeat": action_repeat}
        for name, steps in counts.items():
            if type(steps) is not int or steps < 1:
                raise UsageError(f"env_kwargs: {name} = {steps!r}: it must be a count above 0.")
        self._env = env
        self._repeat = action_repeat
        # With `jit`, the physics is traced once, and not for every program that steps it.
        self._reset = jax.jit(_with_old_clip(env.reset))
        self._step = jax.jit(_with_old_clip(env.step))
        first = jax.eval_shape(self._reset, jax.random.PRNGKey(0))
        self.observation_space = jax.tree.map(lambda x: Box(x.shape), first.obs)
        self.action_space = Box.bounded((env.action_size,), -1, 1)
        self.time_limit = ceil_div(episode_length, action_repeat)
        if self.mujoco_model() is not None:  # Brax's toy envs have no physics.
            self.step_seconds = float(env.dt) * action_repeat
        self.log_info = [name for name, x in first.metrics.items() if x.size == 1]
        if isinstance(first.obs, Mapping) and PRIVILEGED in first.obs:
            self.critic_keys = [PRIVILEGED]
        self._is_needed = self._find_needed(first)
        self._first = first

    def reset(self, key: Array) -> tuple[PhysicsState, PyTree]:
        record = self._reset(jax.random.key_data(key))
        kept = self._needed_or(record, jax.tree.map(jnp.zeros_like, record))
        return PhysicsState(kept, dict.fromkeys(self.log_info, jnp.zeros(()))), record.obs

    def step(self, key: Array, state: PhysicsState, action: Array) -> tuple[PhysicsState, EnvStep]:
        def repeat(before: tuple[PhysicsState, EnvStep], _: None) -> tuple[PyTree, None]:
            state, so_far = before
            state, step = self._step_once(state, action)
            after = state, step._replace(reward=so_far.reward + step.reward)
            unless_over = functools.partial(jnp.where, so_far.terminated)
            return jax.tree.map(unless_over, before, after), None

        if self._repeat == 1:
            return self._step_once(state, action)
        start = EnvStep(state.record.obs, jnp.zeros(()), jnp.bool(False), info=state.metrics)
        return jax.lax.scan(repeat, (state, start), length=self._repeat)[0]

    def draw_state(self, state: PhysicsState) -> np.ndarray | None:
        model = self.mujoco_model()
        if model is None:
            return None
        data = mujoco.MjData(model)
        for name, value in self.pose(state.record).items():
            getattr(data, name)[:] = value
        mujoco.mj_forward(model, data)
        self._renderer.update_scene(data, camera=0 if model.ncam else -1)
        return self._renderer.render()

    @abc.abstractmethod
    def mujoco_model(self) -> Any:
        """Returns the `MjModel` to draw, or None if the env has none."""

    @abc.abstractmethod
    def pose(self, record: Any) -> dict[str, Any]:
        """Returns the fields of an `MjData` that place the model's bodies."""

    def for_cpu(self) -> Callable[[Any, Array], Any]:
        """Returns the env's own step, in the form that a CPU batches fastest."""
        return batch_last.for_cpu(self._step, self._first, np.zeros(self.action_space.shape, "f"))

    def _step_once(self, state: PhysicsState, action: Array) -> tuple[PhysicsState, EnvStep]:
        simulate = self._step_on_cpu if xla.platform() == "cpu" else self._step
        record = simulate(state.record, action)
        terminated = jnp.asarray(record.done, bool)

        # An env ends the episode when its simulation blows up. Those NaNs must not be learnt from.
        def finite(x: Array, otherwise: Any = 0.0) -> Array:
            return jnp.where(terminated & ~jnp.isfinite(x), otherwise, x)

        obs = jax.tree.map(finite, record.obs, state.record.obs)
        metrics = {
            name: total + finite(jnp.reshape(record.metrics[name], ()))
            for name, total in state.metrics.items()
        }
        step = EnvStep(obs, finite(jnp.reshape(record.reward, ())), terminated, info=metrics)
        return PhysicsState(self._needed_or(record, state.record), metrics), step

    def _find_needed(self, record: Any) -> list[bool]:
        """Returns which leaves of the env's state affect a later step's results or picture."""
        shown = [record.obs, record.reward, record.done, record.metrics]
        if self.mujoco_model() is not None:
            shown.append(self.pose(record))
        shown_ids = set(map(id, jax.tree.leaves(shown)))
        needed = [id(x) in shown_ids for x in jax.tree.leaves(record)]
        step = self._step.trace(record, jnp.zeros(self.action_space.shape))
        while True:
            *read, _ = jax_internals.inputs_needed(step, needed)
            if not any(now and not before for now, before in zip(read, needed, strict=True)):
                return needed
            needed = list(map(operator.or_, needed, read))

    def _needed_or(self, record: Any, other: Any) -> Any:
        """Returns the needed leaves of `record`, and the rest from `other`."""
        is_needed = jax.tree.unflatten(jax.tree.structure(record), self._is_needed)
        return jax.tree.map(lambda needed, x, y: x if needed else y, is_needed, record, other)

    @functools.cached_property
    def _step_on_cpu(self) -> Callable[[Any, Array], Any]:
        return self.for_cpu()

    @functools.cached_property
    def _renderer(self) -> Any:
        try:
            renderer = mujoco.Renderer(self.mujoco_model(), *_PICTURE)
        except (mujoco.FatalError, ImportError, RuntimeError) as error:
            raise UsageError(
                f"MuJoCo cannot draw here: {error}. Install a driver for EGL (Debian and Ubuntu: "
                "libegl1 and libgl1-mesa-dri), or set MUJOCO_GL to glfw or osmesa."
            ) from error
        atexit.register(renderer.close)  # Its destructor would run when EGL is already gone.
        return renderer
