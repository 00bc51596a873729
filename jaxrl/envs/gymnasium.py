"""Envs that are written in Python, for Gymnasium, the old gym or PettingZoo."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.envs.registration import load_env_creator

from jaxrl import spaces
from jaxrl.config import user_code
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.convention import first_timestep, next_timestep
from jaxrl.core.env import GoalReward
from jaxrl.core.keys import integer_seeds
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs import atari, goals
from jaxrl.envs.env_settings import EnvId, EnvSettings
from jaxrl.envs.inspection import Inspector
from jaxrl.envs.view import make_spec
from jaxrl.envs.workers import factory, generators, registry
from jaxrl.envs.workers.factory import EnvFactory
from jaxrl.envs.workers.pool import Rules, WorkerPool
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.envs.workers.runner import SharedMemoryLayout
from jaxrl.errors import UsageError
from jaxrl.spaces.env_spec import with_mask

_STICKY = "repeat_action_probability"


def catalogue() -> list[EnvId]:
    for package in registry.PACKAGES:
        _import_if_there(package)
    return [_of_spec(name, spec) for name, spec in gymnasium.registry.items()]


def find(name: str) -> EnvId | None:
    for package, ids in registry.PACKAGES.items():
        if not registry.registered(name) and re.fullmatch(ids, name):
            _import_if_there(package)
    if not (spec := registry.registered(name) or _game(name)):
        return None
    if str(spec.entry_point).startswith("__main__:"):  # which a worker cannot import
        spec = dataclasses.replace(spec, entry_point=load_env_creator(spec.entry_point))
    return dataclasses.replace(_of_spec(name, spec), source=ObjectRef(name, spec))


def options(env: EnvId) -> set[str]:
    """It has none if it needs a package that is not installed."""
    assert env.source
    try:
        return factory.options_of(env.source.value)
    except (ImportError, gymnasium.error.DependencyNotInstalled):
        return set()


def find_code(env: ObjectRef, backend: str | None) -> EnvId | None:
    """None for one of gymnax's."""
    if backend == "gymnax":
        return None
    if env.is_code and not backend:
        place, name = env.parts
        user_code.module(place)
        if not registry.registered(name) and name in factory.ids_of_gymnax():
            return None
    found = factory.find(env)
    if not backend and factory.is_for_gymnax(found):
        return None
    if hasattr(found, "entry_point"):
        return dataclasses.replace(_of_spec(env.short_name, found), source=env)
    return EnvId("gymnasium", env.short_name, "custom", source=env)


def make(
    env: EnvId, settings: EnvSettings, env_resources: EnvResources, training: bool
) -> "GymEnv":
    assert env.source
    groups, workers = settings.groups(), settings.workers
    if workers > settings.num_envs:
        raise UsageError(
            f"workers = {workers} is more than num_envs = {settings.num_envs}, so some would have "
            f"no env. Set num_envs to {workers} or a multiple of that, or lower workers."
        )
    if workers % groups:
        raise UsageError(
            f"workers = {workers} does not divide into env_groups = {groups} equal groups. Make "
            "it a multiple of env_groups."
        )
    given, protocol = settings.env_kwargs, None
    if env.family == "atari":  # the protocol stacks the frames, and counts a whole game's steps
        protocol, given = atari.protocol(env, settings)
        layout = settings.view.image_layout or "chw"
        view = dataclasses.replace(settings.view, frame_stack=1, image_layout=layout)
        settings = dataclasses.replace(settings, view=view, time_limit=None)
    own_limit = settings.time_limit is None
    made = EnvFactory(env.source, given, settings.wrapper, own_limit, env_resources.drawn, protocol)
    return GymEnv(made, settings, env_resources, training)


class GymEnv:
    """Builds one env at once, for its spaces. Envs that have been closed wait for the next start.

    After a failure that is final, the envs of a run that is `training` give rows that count for
    nothing, so that it can reach a state to save. Others raise.
    """

    can_fail = True

    def __init__(
        self, made: EnvFactory, settings: EnvSettings, env_resources: EnvResources, training: bool
    ) -> None:
        self.settings, self.env_resources = settings, env_resources
        self.groups, self.info_keys = settings.groups(), settings.log_info
        self.training = training
        self.camera: Callable[[np.ndarray], None] | None = None
        limits = settings.worker_restarts, settings.step_timeout
        rules = Rules(settings.workers > 0, *limits, settings.view.image_layout)
        ranks = env_resources.ranks(settings.num_envs, training)
        self._new_crew = lambda: WorkerPool(made, rules, env_resources, ranks)
        self.idle = [self._new_crew()]
        self.facts = facts = self.idle[0].facts
        self.size, self.is_ready = facts.size, facts.is_ready
        self.env_loop = settings.loop("a compiled program cannot step a Gymnasium env")
        self.goal_reward = _goal_reward(self.idle[0])
        if facts.left_out:
            env_resources.remarks.append(
                f"the observation's {', '.join(facts.left_out)} is text or empty, and left out"
            )
        if facts.has_masks and settings.view.action_mask is False:
            env_resources.remarks.append(
                "action_mask is false, so the env's action_masks() are not used"
            )
        self.spec = spec = make_spec(
            facts.observation, facts.action, settings.view, facts.has_masks, facts.players
        )
        if facts.is_vector and (settings.time_limit or settings.view.action_repeat > 1):
            raise UsageError("time_limit and action_repeat apply to single envs, not vector envs.")
        if facts.size and settings.workers > 1 and training:
            raise UsageError(
                f"workers = {settings.workers}, but this env is one object. Use 0 or 1."
            )
        if spec.mask and spec.steps.action_repeat > 1:
            raise UsageError(
                "action_repeat would repeat an action that a mask has since ruled out."
            )
        if spec.players and spec.steps.action_repeat > 1:
            raise UsageError("action_repeat applies to envs with one player. Use a wrapper.")
        lives = bool(made.protocol and made.protocol.episodic_life)
        rest = self.info_keys, settings.time_limit, spec.agent_shape, settings.episode_end
        self.wiring = SharedMemoryLayout(
            spec.steps, spec.action, spec.mask == "beside", *rest, lives
        )

    def filmed(self, camera: Callable[[np.ndarray], None]) -> "GymEnv":
        self.camera = camera
        return self

    def start(self, keys: np.ndarray) -> "Crews":
        if (self.size and keys.shape[:2] != (1, self.size)) or (self.is_ready and not self.idle):
            raise UsageError(
                f"this env is a fixed set of {self.size}, so it serves one member, in one group "
                "and one process. Give a class or a function that makes one env."
            )
        return Crews([self._crew(integer_seeds(group)) for group in keys], self)

    def _crew(self, seeds: list[int]) -> WorkerPool:
        fitting = [crew for crew in self.idle if crew.size in (0, len(seeds))]
        crew = fitting[0] if fitting else self._new_crew()
        self.idle = [other for other in self.idle if other is not crew]
        if not crew.size:
            workers = 1 if self.size else self.settings.workers_for(len(seeds))
            crew.grow(len(seeds), workers, self.wiring)
        crew.reset(seeds)
        return crew


class Crews:
    """One crew per group."""

    def __init__(self, crews: list[WorkerPool], env: GymEnv) -> None:
        self._crews, self._env, self._steps = crews, env, env.spec.steps
        self._inspector = Inspector(self._steps.frame_space, env.facts.bounds, env.env_resources)
        self._frames = [env.wiring.columns(crew.table, "obs") for crew in crews]
        self._actions = [env.wiring.columns(crew.table, "action") for crew in crews]
        self._stacks: list[PyTree] = [None] * len(crews)
        self._stepping: set[int] = set()
        self.first = []
        for group, crew in enumerate(crews):
            obs, zero = self._observe(group, True, []), np.zeros(crew.size)
            absent = np.array(crew.table["terminated"]) if env.spec.players else None
            self.first.append(first_timestep(obs, zero, len(env.info_keys), absent))
            crew.check()
            crew.draw_with(crews[0])
            self._film(group)
        self._rows = list(self.first)

    def send(self, group: int, action: PyTree) -> None:
        parts = spaces.values(self._env.spec.action, action)
        for column, part in zip(self._actions[group], parts, strict=True):
            column[...] = part
        self._stepping.add(group)
        self._crews[group].send()

    def recv(self, group: int) -> TimeStep:
        crew, previous = self._crews[group], self._rows[group]
        lost, table = crew.wait(), crew.table
        self._stepping.discard(group)
        for rows in lost:
            table["reward"][rows], table["terminated"][rows] = 0, False
            table["truncated"][rows], table["info"][rows] = True, np.nan
        info = table["info"]
        if previous.players:  # those who have not played have none
            counts = (~np.isnan(info)).sum(1)
            info = np.nansum(info, 1) / np.where(counts, counts, np.nan)
        row = next_timestep(
            previous,
            self._observe(group, previous.per_agent.last, lost),
            table["reward"],
            table["terminated"],
            table["truncated"],
            game_over=~table["goes_on"] if self._env.wiring.episodic_life else True,
            clip_rewards=self._env.settings.clip_rewards,
            info=list(info.T),
            episode_end=self._env.settings.episode_end,
        )
        for rows in lost:
            # Even where it was to be an episode's first, the next row is.
            row.truncated[rows] = True
            row.episode_last[rows] &= not self._env.env_resources.failure
        if not self._env.training:
            crew.check()
        self._rows[group] = row
        self._film(group)
        return row

    def close(self) -> None:
        crews, self._crews = self._crews, []
        self._env.idle += [x for group, x in enumerate(crews) if group not in self._stepping]
        generators.give_back()

    def _observe(self, group: int, first: Any, lost: list[slice]) -> PyTree:
        """The rows that are `lost` keep their last observations."""
        crew, steps, before = self._crews[group], self._steps, self._stacks[group]
        frames = [np.array(column) for column in self._frames[group]]
        if not lost:
            self._inspector.inspect(frames, crew)
        obs = steps.stacked(spaces.assemble(steps.frame_space, frames), before, first)
        for rows in lost:
            for new, old in zip(
                *(spaces.values(steps.space, x) for x in (obs, before)), strict=True
            ):
                new[rows] = old[rows]
        self._stacks[group] = obs
        return with_mask(obs, np.array(crew.table["mask"])) if self._env.wiring.masks else obs

    def _film(self, group: int) -> None:
        if self._env.camera and group == 0:
            self._env.camera(self._crews[0].render())


def _goal_reward(crew: WorkerPool) -> GoalReward | None:
    """The crew's first env answers, wherever it runs. Once it has failed, rewards are infinite."""

    def ask(achieved: PyTree, desired: PyTree) -> np.ndarray:
        answer = crew.judge(achieved, desired)
        size = len(jax.tree.leaves(achieved)[0])
        return np.full((2, size), np.inf, np.float32) if answer is None else answer

    methods = crew.facts.goal_methods
    return goals.OnHost(ask, len(methods) > 1) if "compute_reward" in methods else None


def _game(name: str) -> Any:
    """The spec for an Atari id that envpool has and ale-py lacks, such as Pong-v5."""
    game, sticky = atari.read_id(name) or (None, None)
    for known, spec in gymnasium.registry.items():
        if known.lower() == f"ale/{game}-v5".lower():
            return dataclasses.replace(spec, kwargs=spec.kwargs | {_STICKY: sticky})
    return None


def _of_spec(name: str, spec: Any) -> EnvId:
    family = registry.family(spec) or "custom"
    return EnvId("gymnasium", name, family, spec.kwargs.get(_STICKY) if family == "atari" else None)


def _import_if_there(package: str) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module(package)
