"""Runs whole episodes, and records them as a video or a dataset."""

import contextlib
import itertools
import operator
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.config import fields
from jaxrl.config.fields import setting
from jaxrl.core.env import DeviceEnv
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.data import dataset
from jaxrl.data.dataset import Dataset
from jaxrl.errors import DivergenceError, UsageError, masked_values
from jaxrl.evaluation.setup import EvalSetup, PlaySettings, Source, describe_cut, open_resources
from jaxrl.loggers.console import Console
from jaxrl.planning.run_settings import MAX_EVAL_ENVS
from jaxrl.reports import video
from jaxrl.rollout.episodes import find_non_finite, quotas
from jaxrl.spaces import origins
from jaxrl.storage import config_file, files

_DESCRIBED = ("backend", "env_kwargs", "wrapper", "frame_stack", "time_limit", "episodic_life")
_USUAL_FPS = 25


@dataclass(frozen=True)
class RecordSettings:
    """The settings of `jaxrl record`."""

    title = "Recording"
    play: PlaySettings
    video: str | None = setting(
        None, "the .mp4 or .gif video to write", metavar="FILE", is_path=True
    )
    dataset: str | None = setting(None, "the .npz dataset to write", metavar="FILE", is_path=True)
    overwrite: bool = setting(False, "replace the dataset if it exists")
    episodes: int = setting(1, "the number of whole episodes to record", ge=1)
    num_envs: int | None = setting(
        None, "envs that run at once. Default: as many as in an evaluation, or 1 for a video", ge=1
    )
    fps: int | None = setting(
        None,
        "the video's frames per second, at one frame a step. Default: real time if the env gives "
        f"the duration of a step, else {_USUAL_FPS}",
        ge=1,
        le=240,
    )


class _Stretch(NamedTuple):
    """Consecutive timesteps of one env, with their actions and any pictures."""

    env: int
    steps: TimeStep
    actions: PyTree  # The one on an episode's last timestep is discarded.
    ends: np.ndarray  # Which timesteps end an episode, or cut it short.
    pictures: Iterable[np.ndarray]


def record(source: Source, env: Any, options: Mapping[str, Any], console: Console) -> None:
    """Runs `jaxrl record`.

    Args:
        source: The run or the policy whose episodes to record.
        env: Another env to use, or None for the one that the policy was trained on.
        options: Values for `RecordSettings`.
        console: Where progress and warnings go.
    """
    values = fields.parse(fields.declared(RecordSettings), options)
    settings: RecordSettings = fields.build(RecordSettings, values)
    targets = _targets(settings)
    num_envs = 1 if settings.video else settings.num_envs or MAX_EVAL_ENVS
    kept: list[_Stretch] = []
    returns: list[float] = []
    cut = 0
    with files.watching_room(targets[0]), contextlib.ExitStack() as stack:
        env_resources = stack.enter_context(
            open_resources(settings.play, console.warn, render=bool(settings.video))
        )
        setup = EvalSetup(
            source, env, values, min(num_envs, settings.episodes), env_resources, console.say
        )
        if settings.dataset and setup.env.spec.players:
            raise UsageError("dataset holds the episodes of one player, and this env has several.")
        for path in targets:
            path.parent.mkdir(parents=True, exist_ok=True)
        if settings.video:
            seconds = setup.env.step_seconds
            fps = settings.fps or (1 / seconds if seconds else _USUAL_FPS)
            add = stack.enter_context(video.writing(Path(settings.video), fps))
        for stretch in stack.enter_context(contextlib.closing(_stretches(setup, settings))):
            for picture in stretch.pictures:
                add(picture)
            if settings.dataset:
                kept.append(stretch._replace(pictures=()))
            console.now_and_then(
                f"episode {len(returns) + 1:,} of {settings.episodes:,}, "
                f"step {stretch.steps.length[-1]:,}"
            )
            returns += stretch.steps.episode_return[stretch.ends].tolist()
            cut += int(np.sum(stretch.ends & ~stretch.steps.episode_last))
    if settings.dataset:
        with files.watching_room(Path(settings.dataset)):
            dataset.save(Path(settings.dataset), _dataset(kept, setup, settings))
    if cut:
        console.warn(describe_cut(cut, settings.play.max_steps))
    written = " and ".join(map(str, targets))
    console.say(f"wrote {written}; episodes: {len(returns):,}, mean return: {np.mean(returns):.7g}")


def _targets(settings: RecordSettings) -> list[Path]:
    """Checks the settings before any env starts, and returns the files to write."""
    wanted = [
        ("video", settings.video, tuple(video.FORMATS)),
        ("dataset", settings.dataset, (".npz",)),
    ]
    if not settings.video and not settings.dataset:
        raise UsageError("there is nothing to write. Give --video FILE.mp4 or --dataset FILE.npz.")
    if settings.fps and not settings.video:
        raise UsageError(f"fps = {settings.fps} would have no effect: it needs a video.")
    if settings.video and (settings.num_envs or 1) > 1:
        raise UsageError(f"num_envs = {settings.num_envs}: a video shows one env. Leave it out.")
    for name, path, suffixes in wanted:
        if path:
            files.check_target(name, Path(path), suffixes)
    if settings.overwrite and not settings.dataset:
        raise UsageError("overwrite would have no effect: it needs a dataset.")
    if settings.dataset and not settings.overwrite and os.path.lexists(settings.dataset):
        raise UsageError(
            f"dataset = '{settings.dataset}' exists. Choose another name, or give --overwrite."
        )
    return [Path(path) for _, path, _ in wanted if path]


def _stretches(setup: EvalSetup, settings: RecordSettings) -> Generator[_Stretch, None, None]:
    """Yields each env's quota of the episodes. New envs go on after one that `max_steps` cuts."""
    env = setup.env
    rendered: deque[np.ndarray] = deque()
    if settings.video and not isinstance(env, DeviceEnv):
        env = env.with_rendering(rendered.append)
    runner = setup.runner(env, keep_states=bool(settings.video))
    left = quotas(settings.episodes, runner.num_envs)

    def pictures(steps: TimeStep, states: PyTree) -> Iterator[np.ndarray]:
        for t in range(len(steps.length)):
            if isinstance(env, DeviceEnv):
                yield env.draw(*jax.tree.map(operator.itemgetter(t), (states, steps.obs)))
            else:
                yield rendered.popleft()

    def take(arrays: PyTree, n: int, active: np.ndarray) -> _Stretch:
        """Returns env n's part of a rollout, and clears `active` if no more of it is wanted."""
        steps = jax.tree.map(lambda x: x[0, :-1, n], arrays[0])
        cut = (steps.length >= settings.play.max_steps) & ~steps.episode_last
        ends = steps.episode_last | cut
        stops = np.flatnonzero(cut | (ends.cumsum() == left[n]))
        length = stops[0] + 1 if len(stops) else len(ends)
        active[n] = not len(stops)
        left[n] -= ends[:length].sum()
        steps, actions, states = jax.tree.map(lambda x: x[0, :length, n].copy(), arrays)
        steps = steps._replace(truncated=steps.truncated | (cut[:length] & ~steps.terminated))
        shown = pictures(steps, states) if settings.video else ()
        return _Stretch(n, steps, actions, ends[:length], shown)

    attempts = itertools.count()
    while left.any():
        active = left > 0
        rendered.clear()
        rollouts = runner.rollouts(setup.params, setup.roots, next(attempts))
        with contextlib.closing(rollouts):
            while active.any():
                rollout = next(rollouts)
                if causes := find_non_finite(rollout, active[None]):
                    raise DivergenceError(causes[0])
                # The arrays are [members, time, envs, ...], with one member.
                arrays = jax.tree.map(np.array, (rollout.steps, rollout.action, rollout.extras))
                yield from (take(arrays, n, active) for n in np.flatnonzero(active).tolist())


def _dataset(stretches: list[_Stretch], setup: EvalSetup, settings: RecordSettings) -> Dataset:
    by_env = sorted(stretches, key=operator.attrgetter("env"))
    steps, actions, ends = jax.tree.map(
        lambda *parts: np.concatenate(parts), *((x.steps, x.actions, x.ends) for x in by_env)
    )
    taken = np.flatnonzero(~steps.last)
    actions = spaces.to_env(setup.env.spec.action, jax.tree.map(lambda x: x[taken], actions))
    spec = setup.env.spec
    env_settings = config_file.to_json(fields.flatten(setup.env_settings))
    env_settings["frame_stack"] = setup.env_settings.view.frames(setup.env_id)
    described = [*_DESCRIBED, *filter(env_settings.get, ("reset_options", "env_params"))]
    description = {
        "env": setup.env_id.id,
        "sticky_actions": setup.env_id.sticky,
        "settings": masked_values({name: env_settings[name] for name in described}),
        "spec": spec.to_json(),
        "seed": settings.play.seed,
        "stochastic": setup.stochastic,
    }
    return Dataset(
        description,
        observations=spaces.apply(origins.added, spec.observation, steps.obs),
        actions=spaces.apply(origins.added, spec.action, actions),
        rewards=steps.reward[taken + 1],
        terminated=steps.terminated[taken + 1],
        truncated=steps.truncated[taken + 1],
        episode_lengths=np.diff(np.flatnonzero(steps.last), prepend=-1) - 1,
        game_returns=steps.episode_return[ends],
    )
