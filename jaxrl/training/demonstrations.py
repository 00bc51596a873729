"""From an expert's episodes to rows that fit a run's env, or to the reason why they do not."""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl import foreign, spaces
from jaxrl.agents.imitation import Expert
from jaxrl.errors import UsageError
from jaxrl.preprocessing import MASK
from jaxrl.runs import experts, files
from jaxrl.runs.experts import Episode
from jaxrl.spaces import Box, Leaf, Space
from jaxrl.spec import EnvSpec, under, with_mask
from jaxrl.types import Demonstrations, PyTree

_ROUNDING = 1e-5  # how far past a bound an action may lie, as a share of that bound's size


class Loaded(NamedTuple):
    rows: Demonstrations
    sha256: str
    remark: str


def load(asked: Expert, spec: EnvSpec) -> Loaded:
    if asked.expert is None:
        raise UsageError(
            "this algorithm learns from demonstrations, so it needs expert. "
            "`jaxrl record RUN --episodes 10 --dataset expert.npz` makes some."
        )
    try:
        return _load(asked, experts.read(asked.expert, asked.max_trajectories), spec)
    except UsageError as error:
        raise UsageError(f"expert = {asked.expert!r}: {error}") from None


def _load(asked: Expert, episodes: list[Episode], spec: EnvSpec) -> Loaded:
    lengths = [_length(episode.action) for episode in episodes]
    if not any(lengths):
        raise UsageError("it holds no episodes.")
    told = episodes[0].terminated is not None
    if told and asked.expert_time_limit:
        raise UsageError("expert_time_limit would have no effect: it says how its episodes ended.")
    limit, parts = asked.expert_time_limit or max(lengths), []
    for number, (episode, length) in enumerate(zip(episodes, lengths, strict=True)):
        try:
            ended = episode.terminated if told else length < limit
            parts.append(_as_rows(episode._replace(terminated=ended), spec, asked.clip_expert))
        except UsageError as error:
            raise UsageError(f"in episode {number}, {error}") from None
    rows: Demonstrations = jax.tree.map(lambda *x: np.concatenate(x), *parts)

    # Of what was read, and not of what the env's settings make of it.
    checksum = files.sha256(files.named(jax.tree.map(np.asarray, [x[:2] for x in episodes])))
    if asked.expert_sha256 not in (None, checksum):
        raise UsageError(
            "its episodes are not those of expert_sha256. Put the run's file back; or for a new "
            "run, give expert again."
        )
    fewer = " (all that it has)" * (len(episodes) < (asked.max_trajectories or 0))
    guess = "" if told else f"; episodes of under {limit:,} steps count as terminated"
    remark = (
        f"expert: {len(episodes):,} episodes{fewer}, {sum(lengths):,} steps, mean return "
        f"{statistics.fmean(episode.score for episode in episodes):.5g}{guess}"
    )
    return Loaded(rows, checksum, remark)


def _as_rows(episode: Episode, spec: EnvSpec, clip: bool) -> Demonstrations:
    if not (length := _length(episode.action)):
        raise UsageError("there are no steps.")
    action = _fitted(spec.action, episode.action, "action", (length,), clip)
    obs = _observations(spec, episode.obs, (length, length + 1))
    if spec.mask:
        _check_masks(spec, obs, action)

    def padded(x: np.ndarray) -> np.ndarray:
        """No loss sees the final row's values."""
        return x if len(x) > length else np.concatenate([x, x[-1:]])

    first, last = np.arange(length + 1) == 0, np.arange(length + 1) == length
    ended = last & bool(episode.terminated)
    return Demonstrations(*jax.tree.map(padded, (obs, action)), first, last, ended)


def _observations(spec: EnvSpec, obs: PyTree, lengths: tuple[int, ...]) -> PyTree:
    """They may be the agent's, or the env's own, which get its preprocessing here."""
    try:
        return _fitted(spec.observation, obs, "observation", lengths)
    except UsageError:
        if not spec.preprocessing:
            raise
    steps, stacks = spec.preprocessing, []
    frames = steps.frame(_fitted(steps.raw, obs, "observation", lengths))
    for t in range(_length(frames)):
        frame = jax.tree.map(lambda x, t=t: x[t : t + 1], frames)
        stacks.append(steps.stacked(frame, stacks[-1] if t else None, False))
    obs = jax.tree.map(lambda *x: np.concatenate(x), *stacks)
    allowed = np.ones((len(stacks), spaces.choices(spec.action)), np.int8)
    return with_mask(obs, allowed) if spec.mask == "beside" else obs


def _fitted(
    space: Space,
    value: Any,
    what: str,
    lengths: tuple[int, ...],
    clip: bool = False,
    path: str = "",
) -> PyTree:
    """In the space's structure, shapes and dtypes. Keys that the space lacks are left out."""
    name = foreign.where(what, path)
    if isinstance(space, Leaf):
        return _fitted_array(space, value, name, lengths, clip)
    wanted = spaces.children(space)
    given = dict(enumerate(value)) if isinstance(value, tuple) else value
    if not isinstance(given, Mapping) or not given.keys() >= wanted.keys():
        found = f"has {list(given)}" if isinstance(given, Mapping) else "is one array"
        raise UsageError(f"{name} {found}, but the env's has the parts {list(wanted)}.")
    made = {
        key: _fitted(part, given[key], what, lengths, clip, spaces.joined(path, key))
        for key, part in wanted.items()
    }
    return made if isinstance(space, spaces.Dict) else tuple(made.values())


def _fitted_array(
    leaf: Leaf, x: Any, name: str, lengths: tuple[int, ...], clip: bool
) -> np.ndarray:
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "fiub":
        raise UsageError(
            f"{name} is no array of numbers, and the env's is one of shape {leaf.shape}."
        )
    if [n for n in x.shape[1:] if n != 1] != [n for n in leaf.shape if n != 1]:
        raise UsageError(f"{name} has shape {x.shape[1:]}, but the env's has {leaf.shape}.")
    if len(x) not in lengths:
        raise UsageError(f"{name} has {len(x):,} rows for {lengths[0]:,} steps.")
    x = x.reshape(len(x), *leaf.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = x.astype(leaf.dtype)

    def refuse(wrong: np.ndarray, rule: str) -> None:
        if wrong.any():
            place = tuple(np.argwhere(wrong)[0])
            raise UsageError(f"{name} of step {place[0]:,} holds {x[place]}, {rule}.")

    refuse(~(np.isfinite(x) & np.isfinite(cast)), "which is not a finite float32")
    if cast.dtype.kind != "f":
        refuse(cast != x, f"but the env's are {leaf.dtype} integers")
    if not isinstance(leaf, Box):
        lowest, highest = leaf.lowest, leaf.highest
        refuse((x < lowest) | (x > highest), f"but the env's run from {lowest} to {highest}")
    elif leaf.low:
        inside = cast.clip(*leaf.bounds(x.shape))
        outside = abs(cast - inside) > _ROUNDING * np.maximum(abs(inside), 1)
        bounds = f"{min(leaf.low):g} to {max(leaf.high):g}"
        refuse(outside & (not clip), f"outside the env's bounds ({bounds}). clip_expert clips them")
        return inside
    return cast


def _check_masks(spec: EnvSpec, obs: PyTree, action: PyTree) -> None:
    length, seen = _length(action), spaces.values(spec.observation, obs)
    parts = zip(spaces.leaves(spec.observation), seen, strict=True)
    mask = np.column_stack(
        [x[:length].reshape(length, -1) for path, x in parts if under(path, MASK)]
    )
    offset, taken = 0, spaces.values(spec.action, action)
    for leaf, x in zip(spaces.leaves(spec.action).values(), taken, strict=True):
        if isinstance(leaf, Box):
            continue
        for count, index in zip(leaf.counts, (x - leaf.lowest).reshape(length, -1).T, strict=True):
            own, offset = mask[:, offset : offset + count] != 0, offset + count
            if (wrong := own.any(1) & ~own[np.arange(length), index]).any():
                raise UsageError(
                    f"the action of step {wrong.argmax():,} is one that its mask rules out."
                )


def _length(tree: PyTree) -> int:
    return len(next(iter(jax.tree.leaves(tree)), ()))
