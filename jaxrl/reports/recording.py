"""Plays games one after another in one env, for a video and a dataset."""

import contextlib
import itertools
import operator
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.config import fields
from jaxrl.config.fields import setting
from jaxrl.core.env import DeviceEnv
from jaxrl.core.timestep import Rollout, TimeStep
from jaxrl.core.types import PyTree
from jaxrl.data import dataset
from jaxrl.data.dataset import Dataset
from jaxrl.errors import DivergenceError, UsageError
from jaxrl.loggers.console import Console
from jaxrl.reports import video
from jaxrl.rollout.episodes import find_non_finite
from jaxrl.storage import config_file, files
from jaxrl.training.evaluation import EvalSetup, PlaySettings, Source, describe_cut, playing

_DESCRIBED = ("backend", "env_kwargs", "wrapper", "frame_stack", "time_limit", "episodic_life")


@dataclass(frozen=True)
class RecordSettings:
    """What to write."""

    title = "Recording"
    play: PlaySettings
    video: str | None = setting(None, "an .mp4 or .gif file to write", metavar="FILE")
    dataset: str | None = setting(None, "an .npz file to write", metavar="FILE")
    overwrite: bool = setting(False, "replace the dataset if it exists")
    episodes: int = setting(1, "whole games to play", ge=1)
    fps: int = setting(25, "the video's steps per second", ge=1, le=240)


class Row(NamedTuple):
    step: TimeStep
    action: PyTree  # as the env took it; discarded on an episode's last row
    picture: np.ndarray | None


def record(source: Source, env: Any, options: Mapping[str, Any], console: Console) -> None:
    given = fields.parse(fields.declared(RecordSettings), options)
    asked: RecordSettings = fields.build(RecordSettings, given)
    targets = _targets(asked, given)
    kept: list[Row] = []
    games: list[TimeStep] = []
    with files.watching_room(targets[0]), contextlib.ExitStack() as stack:
        env_resources = stack.enter_context(
            playing(asked.play, console.warn, drawn=bool(asked.video))
        )
        match = EvalSetup(source, env, given, 1, env_resources, console.say)
        if asked.dataset and match.env.spec.players:
            raise UsageError("dataset holds the games of one player, and this env has several.")
        for path in targets:
            path.parent.mkdir(parents=True, exist_ok=True)
        if asked.video:
            add = stack.enter_context(video.writing(Path(asked.video), asked.fps))
        for row in stack.enter_context(contextlib.closing(_rows(match, asked))):
            if row.picture is not None:
                add(row.picture)
            if asked.dataset:
                kept.append(row._replace(picture=None))
            console.now_and_then(
                f"game {len(games) + 1:,} of {asked.episodes:,}, step {row.step.length:,}"
            )
            games += [row.step] if _ends_game(row.step, asked.play.max_steps) else []
            if len(games) == asked.episodes:
                break
    returns = [float(step.episode_return) for step in games]
    if asked.dataset:
        with files.watching_room(Path(asked.dataset)):
            dataset.save(Path(asked.dataset), _dataset(kept, returns, match, asked))
    if cut := sum(not step.episode_last for step in games):
        console.warn(describe_cut(cut, asked.play.max_steps))
    written = " and ".join(map(str, targets))
    console.say(f"wrote {written}; games: {len(games):,}, mean return: {np.mean(returns):.7g}")


def _targets(asked: RecordSettings, given: Mapping[str, Any]) -> list[Path]:
    wanted = [("video", asked.video, tuple(video.FORMATS)), ("dataset", asked.dataset, (".npz",))]
    if not asked.video and not asked.dataset:
        raise UsageError("there is nothing to write. Give --video FILE.mp4 or --dataset FILE.npz.")
    if "fps" in given and not asked.video:
        raise UsageError(f"fps = {asked.fps} would have no effect: it needs a video.")
    if asked.fps > 50 and str(asked.video).lower().endswith(".gif"):
        raise UsageError(f"fps = {asked.fps}: a GIF plays at most 50. Lower it, or write an .mp4.")
    for name, path, suffixes in wanted:
        if path:
            files.check_target(name, Path(path), suffixes)
    if asked.overwrite and not asked.dataset:
        raise UsageError("overwrite would have no effect: it needs a dataset.")
    if asked.dataset and not asked.overwrite and os.path.lexists(asked.dataset):
        raise UsageError(
            f"dataset = '{asked.dataset}' exists. Choose another name, or give --overwrite."
        )
    return [Path(path) for _, path, _ in wanted if path]


def _ends_game(step: TimeStep, cap: int) -> bool:
    return bool(step.episode_last or step.length >= cap)


def _rows(match: EvalSetup, asked: RecordSettings) -> Generator[Row, None, None]:
    """Endless. After a game that meets the cap on its steps, a new env takes over."""
    env = match.env
    pictures: deque[np.ndarray] = deque()
    if asked.video and not isinstance(env, DeviceEnv):
        env = env.with_rendering(pictures.append)
    player = match.player(env)
    for attempt in itertools.count():
        pictures.clear()
        with contextlib.closing(player.rollouts(match.params, match.roots, attempt)) as stream:
            for step, action in _one_by_one(stream):
                picture = None
                if asked.video:
                    picture = (
                        env.draw(step.obs) if isinstance(env, DeviceEnv) else pictures.popleft()
                    )
                cut = _ends_game(step, asked.play.max_steps) and not step.episode_last
                step = step._replace(truncated=step.truncated | (cut & ~step.terminated))
                yield Row(step, spaces.to_env(env.spec.action, action), picture)
                if cut:
                    break


def _one_by_one(rollouts: Iterator[Rollout]) -> Iterator[tuple[TimeStep, PyTree]]:
    for rollout in rollouts:
        if faults := find_non_finite(rollout, np.ones((1, 1), bool)):
            raise DivergenceError(faults[0])
        rows = jax.tree.map(lambda x: np.array(x)[0, :, 0], (rollout.steps, rollout.action))
        for t in range(len(rows[0].reward) - 1):
            yield jax.tree.map(operator.itemgetter(t), rows)


def _dataset(
    rows: Sequence[Row], returns: list[float], match: EvalSetup, asked: RecordSettings
) -> Dataset:
    steps = jax.tree.map(lambda *x: np.stack(x), *(row.step for row in rows))
    taken = np.flatnonzero(~steps.last)
    of_env = config_file.to_json(fields.flatten(match.env_settings))
    of_env["frame_stack"] = match.env_settings.view.frames(match.env_id)
    description = {
        "env": match.env_id.id,
        "sticky_actions": match.env_id.sticky,
        "settings": {name: of_env[name] for name in _DESCRIBED},
        "spec": match.env.spec.to_json(),
        "seed": asked.play.seed,
        "stochastic": asked.play.stochastic,
    }
    return Dataset(
        description,
        observations=steps.obs,
        actions=jax.tree.map(lambda *x: np.stack(x)[taken], *(row.action for row in rows)),
        rewards=steps.reward[taken + 1],
        terminated=steps.terminated[taken + 1],
        truncated=steps.truncated[taken + 1],
        episode_lengths=np.diff(np.flatnonzero(steps.last), prepend=-1) - 1,
        game_returns=np.array(returns, np.float32),
    )
