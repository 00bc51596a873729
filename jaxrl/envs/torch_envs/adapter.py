"""Turns a batch of envs with torch tensors into timesteps.

Such a batch resets an env in the step that ends its episode, and cannot hold one env still while
the others step. jaxrl's timesteps give a reset a step of its own, in which that env gets the middle
of the range of actions.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
import torch

from jaxrl import spaces
from jaxrl.core.env import EnvStep, HostEnv
from jaxrl.core.keys import integer_seeds
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs.adapters import staggering
from jaxrl.envs.suite import EnvContext
from jaxrl.errors import UsageError

_CRITIC = "critic"  # The group of observations that a real robot could not sense.


class TorchEnv(HostEnv):
    """Starts batches of torch envs. It builds a batch of one at once, to read the spaces.

    Args:
        build: Takes the keyword `num_envs`, and returns a batch of that size.
        context: The run's env settings.
        is_ready: Whether `build` always returns one batch that the user has built.
    """

    why_no_params = "a torch env draws its own, by the events in its config"

    def __init__(
        self, build: Callable[..., Any], context: EnvContext, is_ready: bool = False
    ) -> None:
        self.build = build
        self.is_ready = is_ready
        self.is_in_use = False
        with _RandomState(0).in_use():
            sample = build(num_envs=1)
        inner = sample.unwrapped
        self.size = inner.num_envs if is_ready else None
        self.step_seconds = getattr(inner, "step_dt", None)
        self.resets_on_request = hasattr(getattr(inner, "cfg", None), "auto_reset")
        # A batch that the user has built also serves the evaluations, which must not be cut.
        can_stagger = self.resets_on_request and not is_ready
        self.is_staggered = can_stagger and context.settings.stagger_episodes
        if context.settings.stagger_episodes and not can_stagger:
            context.resources.notices.append(
                "episodes are not staggered, which needs an env of mjlab's that jaxrl builds"
            )
        observation = _space(inner.single_observation_space)
        settings = context.settings
        chosen = settings.view.critic_keys  # If it is empty, the actor is to see everything.
        if chosen != () and _CRITIC in getattr(observation, "spaces", ()):
            keys = tuple(dict.fromkeys((_CRITIC, *(chosen or ()))))
            view = dataclasses.replace(settings.view, critic_keys=keys)
            context = dataclasses.replace(
                context, settings=dataclasses.replace(settings, view=view)
            )
        self.context = context
        self.builder = context.timestep_builder(observation, _space(inner.single_action_space))
        self.spec = self.builder.spec
        self.info_keys = self.builder.info_keys
        if not is_ready:
            sample.close()

    def start(self, keys: np.ndarray) -> "_Batches":
        """Builds a batch for each member, since a batch has one curriculum and one random state."""
        count = keys.shape[1]
        if self.is_in_use or count != (self.size or count):
            raise UsageError(
                f"this env is a fixed set of {self.size}, so it serves one member, in one process. "
                "Give a function that builds num_envs of them."
            )
        self.is_in_use = self.is_ready
        members, rest = divmod(count, self.size or self.context.settings.num_envs)
        return _Batches([_Batch(self, x) for x in np.split(keys[0], 1 if rest else members)])


class _Batches:
    """Implements `RunningEnvs` with one group, in which the batches lie side by side."""

    def __init__(self, batches: list["_Batch"]) -> None:
        self._batches = batches
        self.first = [self._latest()]

    def send(self, group: int, action: PyTree) -> None:
        self._action = action

    def recv(self, group: int) -> TimeStep:
        parts = jax.tree.map(
            lambda x: x.reshape(len(self._batches), -1, *x.shape[1:]), self._action
        )
        for n, batch in enumerate(self._batches):
            batch.step(jax.tree.map(operator.itemgetter(n), parts))
        return self._latest()

    def close(self) -> None:
        while self._batches:
            self._batches.pop().close()

    def _latest(self) -> TimeStep:
        return jax.tree.map(lambda *x: np.concatenate(x), *(x.latest for x in self._batches))


class _Batch:
    """Steps one of the user's batches. `latest` holds its timesteps."""

    def __init__(self, source: TorchEnv, keys: np.ndarray) -> None:
        self._source = source
        self._random = _RandomState(integer_seeds(keys)[0])
        with self._random.in_use():
            self._env = source.build(num_envs=len(keys))
            obs, _ = self._env.reset()
        self._inner = inner = self._env.unwrapped
        if inner.num_envs != len(keys):
            raise UsageError(f"{len(keys)} envs were asked for, and {inner.num_envs} were built.")
        self._lengths = np.full(len(keys), staggering.NEVER)
        if source.resets_on_request:
            self._had_auto_reset, inner.cfg.auto_reset = inner.cfg.auto_reset, False
        if source.is_staggered:
            env_keys = jax.random.wrap_key_data(jax.numpy.asarray(keys))
            self._lengths = np.asarray(staggering.first_lengths(env_keys, inner.max_episode_length))
        action = source.spec.action
        self._idle_action = spaces.to_env(action, spaces.zeros(action, np, 1))
        self._obs = _copied(obs)
        self.latest = source.builder.first(self._obs)

    def step(self, action: PyTree) -> None:
        restarting = self.latest.last
        action = _select(restarting, self._idle_action, action)
        tensors = jax.tree.map(lambda x: torch.from_dlpack(x).to(self._inner.device), action)
        with self._random.in_use():
            obs, reward, terminated, truncated, extras = self._env.step(tensors)
            info = {key: extras[key] for key in extras.keys() & self._source.info_keys}
            step = _copied(EnvStep(obs, reward, terminated, truncated, info=info))
            if self._source.resets_on_request:
                obs = self._with_resets(step.obs, restarting)
            else:
                ended = (step.terminated | step.truncated) & ~restarting
                final = _copied(extras["final_obs"]) if "final_obs" in extras else self._obs
                obs = _select(ended, final, step.obs)
        self._obs = obs
        timestep = self._source.builder.next(
            staggering.as_ended(self.latest), step._replace(obs=obs)
        )
        self.latest, self._lengths = staggering.cut(timestep, self._lengths)

    def close(self) -> None:
        if self._source.resets_on_request:
            self._inner.cfg.auto_reset = self._had_auto_reset
        self._source.is_in_use = False
        if not self._source.is_ready:
            self._env.close()

    def _with_resets(self, obs: PyTree, restarting: np.ndarray) -> PyTree:
        """Resets those of mjlab's envs whose episodes ended one step earlier."""
        self._inner._manual_reset_pending[:] = False  # It would refuse to step an env that ended.
        if not restarting.any():
            return obs
        indices = torch.from_dlpack(np.flatnonzero(restarting)).to(self._inner.device)
        return _select(restarting, _copied(self._inner.reset(env_ids=indices)[0]), obs)


class _RandomState:
    """Gives a batch its own stream of torch's global random numbers, which such envs draw from."""

    def __init__(self, seed: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.init()
        self._generators = [torch.default_generator, *torch.cuda.default_generators]
        self._states = [
            torch.Generator(x.device).manual_seed(seed).get_state() for x in self._generators
        ]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for n, generator in enumerate(self._generators):
            state, self._states[n] = self._states[n], generator.get_state()
            generator.set_state(state)


def _space(space: Any) -> gymnasium.Space[Any]:
    """Returns a Gymnasium space for one of Gymnasium's or of mjlab's."""
    if isinstance(space, gymnasium.Space):
        return space
    if isinstance(getattr(space, "spaces", None), Mapping):
        return gymnasium.spaces.Dict({name: _space(x) for name, x in space.spaces.items()})
    return gymnasium.spaces.Box(space.low, space.high, space.shape)


def _copied(tensors: PyTree) -> PyTree:
    """Returns NumPy arrays that outlast the env's next step, which may overwrite its tensors."""
    return jax.tree.map(lambda x: np.from_dlpack(x.to("cpu", copy=True)), tensors)


def _select(envs: np.ndarray, chosen: PyTree, others: PyTree) -> PyTree:
    """Returns new arrays, with the rows of `chosen` for these envs."""
    return jax.tree.map(
        lambda x, y: np.where(envs.reshape(-1, *[1] * (y.ndim - 1)), x, y), chosen, others
    )
