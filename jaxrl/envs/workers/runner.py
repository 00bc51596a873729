"""Envs that one process steps in turn, reading actions from a table and writing results to it."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from jaxrl import spaces
from jaxrl.envs.workers import goals
from jaxrl.envs.workers.atari import GAME_OVER
from jaxrl.envs.workers.factory import EnvFactory, find, is_ready
from jaxrl.envs.workers.info import number_at, of_env
from jaxrl.envs.workers.parallel import Team
from jaxrl.errors import MismatchError, UsageError
from jaxrl.spaces import Box, Discrete, Leaf, Space, convert, structured
from jaxrl.spaces.env_spec import ACHIEVED, is_over
from jaxrl.spaces.preprocessing import MASK, Preprocessing

Seat = int | tuple[int, int]  # an env, or an env and a player


class EnvInfo(NamedTuple):
    """What an env says of itself, before its first reset."""

    observation: Space
    action: Space
    players: tuple[str, ...]
    bounds: list[tuple[Any, Any] | None]  # those of each Box of the observation
    left_out: list[str]
    has_masks: bool  # whether it has the method `action_masks`
    goal_methods: tuple[str, ...]  # which of `goals.METHODS` it has
    size: int | None  # how many envs it is, if that is not for jaxrl to choose
    is_vector: bool
    is_ready: bool  # whether the user has built it, so that there is no second one


@dataclass(frozen=True)
class SharedMemoryLayout:
    """What crosses between the envs and the agent. `steps.raw` is the env's own space."""

    steps: Preprocessing
    action: Space
    masks: bool  # whether a mask comes beside the observation
    info_keys: tuple[str, ...]
    time_limit: int | None
    team: tuple[int, ...]  # the shape of the player axis
    episode_end: str
    episodic_life: bool = False  # whether a game may go on after an episode has terminated

    @property
    def row(self) -> np.dtype[Any]:
        """One env's row of the table."""
        seen = enumerate(spaces.leaves(self.steps.frame_space).values())
        done = enumerate(spaces.leaves(self.action).values())
        fields: list[Any] = [(f"obs{i}", leaf.dtype, leaf.shape) for i, leaf in seen]
        fields += [(f"action{i}", leaf.dtype, leaf.shape) for i, leaf in done]
        fields += [("mask", "int8", (self.masks * spaces.choices(self.action),))]
        fields += [("info", float, (len(self.info_keys),)), ("reward", float, ())]
        fields += [("terminated", bool, ()), ("truncated", bool, ()), ("goes_on", bool, ())]
        return np.dtype([(*field, self.team + shape) for *field, shape in fields], align=True)

    def columns(self, table: np.ndarray, prefix: str) -> list[np.ndarray]:
        return [table[name] for name in table.dtype.names or () if name.startswith(prefix)]


class SyncEnvRunner:
    """An env resets on the step after its episode's end. `at` is the one that is running."""

    def __init__(self, recipe: EnvFactory, image_layout: str | None) -> None:
        self._recipe, self._layout = recipe, image_layout
        self._envs: list[Any] = []
        self._notes: list[str] = []
        self._vector = self._ready = False
        self._questions: list[goals.Question] = []
        self.at = 0

    def add(self, rank: int, seed: int) -> EnvInfo:
        self.at = len(self._envs)
        self._envs.append(env := self._recipe.build(rank, seed))
        self._ready = is_ready(find(self._recipe.source))
        self._vector = vector = isinstance(env, VectorEnv)
        seen = env.single_observation_space if vector else env.observation_space
        done = env.single_action_space if vector else env.action_space
        observation, action = convert.observations(seen, self._layout), convert.actions(done)
        action = structured.declared(action, functools.partial(_attribute, env))
        self._dtypes = [np.dtype(part.dtype) for part in spaces.values(action, done)]
        parts = zip(
            spaces.leaves(observation).values(), spaces.values(observation, seen), strict=True
        )
        return EnvInfo(
            observation,
            convert.inside_float32(action),
            env.players if isinstance(env, Team) else (),
            [
                (x.low, x.high) if isinstance(own, Box) and not own.layout else None
                for own, x in parts
            ],
            convert.left_out(seen),
            bool(_mask_method(env)),
            tuple(goals.methods_of(env)) if ACHIEVED in spaces.children(observation) else (),
            env.num_envs if vector else 1 if self._ready else None,
            vector,
            self._ready,
        )

    def attach(self, wiring: SharedMemoryLayout, table: np.ndarray) -> None:
        """`table` has a row for each env."""
        self._wiring, self._table = wiring, table
        self._obs, self._actions = wiring.columns(table, "obs"), wiring.columns(table, "action")
        self._reward, self._terminated = table["reward"], table["terminated"]
        self._truncated = table["truncated"]
        self._seen = list(spaces.leaves(wiring.steps.raw).items())
        self._masks = [_mask_method(env) if wiring.masks else None for env in self._envs]
        self._vector_masks: Sequence[Any] | None = None
        self._absent: set[str] = set()

    def rewind(self, seeds: Sequence[int]) -> None:
        """The next step resets every env with its seed."""
        self._seeds: list[int | None] = list(seeds)
        self._ended, self._lengths = [True] * len(seeds), [0] * len(seeds)

    def step(self) -> list[str]:
        """Returns what the user should be warned of."""
        if self._vector:
            self._step_vector(self._envs[0])
        else:
            step = self._step_team if self._wiring.team else self._step_one
            for self.at, env in enumerate(self._envs):  # noqa: B020
                step(self.at, env)
        notes, self._notes = self._notes, []
        return notes

    def judge(self, achieved: Any, desired: Any) -> np.ndarray:
        """The first env's rewards for batches of goals, and its terminations or zeros: `[2, B]`."""
        self.at, space = 0, spaces.children(self._wiring.steps.raw)[ACHIEVED]
        self._questions = self._questions or [
            goals.Question(method, space) for method in goals.methods_of(self._envs[0]).values()
        ]
        reward, *ended = (question(achieved, desired) for question in self._questions)
        if not np.isfinite(reward).all():
            raise MismatchError(f"compute_reward gave {reward[~np.isfinite(reward)][0]}")
        return np.stack([reward, *(ended or [np.zeros_like(reward)])])

    def render(self) -> np.ndarray:
        try:
            picture = self._envs[0].render()
        except NotImplementedError:
            picture = None
        picture = picture[0] if self._vector and picture is not None else picture
        if np.ndim(picture) != 3:
            raise UsageError(
                "the env draws no picture. For a video, it must take render_mode='rgb_array' and "
                "return an image from render()."
            )
        return np.array(np.asarray(picture)[..., :3], np.uint8)

    def close(self) -> None:
        """Closes every env that it has built, even if one fails to."""
        with contextlib.ExitStack() as stack:
            envs, self._envs = self._envs, []
            for env in () if is_ready(self._recipe.source.value) else envs:
                stack.callback(env.close)

    def _step_one(self, i: int, env: Any) -> None:
        wiring, reward = self._wiring, 0.0
        if self._ended[i]:
            obs, info = _values(env.reset(seed=self._seeds[i]), 2, "reset")
            self._seeds[i], self._lengths[i], terminated, truncated = None, 0, False, False
        else:
            for _ in range(wiring.steps.action_repeat):
                result = env.step(self._action(i))
                obs, gained, terminated, truncated, info = _values(result, 5, "step")
                reward += _number(gained)
                if terminated or truncated:
                    break
            self._lengths[i] += 1
            truncated = truncated or self._lengths[i] == wiring.time_limit
        self._ended[i] = bool(terminated or truncated)
        if wiring.episodic_life:
            self._table["goes_on"][i] = not info.get(GAME_OVER, True)
        self._write(i, obs, reward, bool(terminated), bool(truncated), info, self._ended[i])
        if wiring.info_keys:
            self._note_info(i, info, self._ended[i])

    def _step_team(self, i: int, env: Team) -> None:
        acted = ~(self._terminated[i] | self._truncated[i] | self._ended[i])
        if self._ended[i]:
            turns = env.begin(self._seeds[i])
            self._seeds[i], self._lengths[i], self._table["info"][i] = None, 0, np.nan
        else:
            turns = env.play({p: self._action((i, p)) for p in np.flatnonzero(acted).tolist()})
            self._lengths[i] += 1
        cut = self._lengths[i] == self._wiring.time_limit
        out = np.array([turn.terminated or turn.truncated or cut for turn in turns])
        self._ended[i] = over = bool(is_over(acted, out, self._wiring.episode_end))
        for p, (obs, reward, terminated, truncated, info) in enumerate(turns):
            ended = bool(acted[p] and (over or out[p]))
            self._write((i, p), obs, _number(reward), terminated, truncated or cut, info, ended)
            if acted[p]:
                self._note_info((i, p), info, ended)

    def _step_vector(self, env: Any) -> None:
        rows, raw = range(len(self._table)), self._wiring.steps.raw
        if self._seeds:
            each = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
            obs, info = env.reset(seed=self._seeds if each else self._seeds[0])
            self._seeds, results = [], np.zeros((3, len(rows)))
        else:
            parts = (x.astype(dtype) for x, dtype in zip(self._actions, self._dtypes, strict=True))
            obs, *results, info = env.step(spaces.assemble(self._wiring.action, parts))
        self._vector_masks = self._masks[0]() if self._masks[0] else None
        wanted = self._wiring.masks or self._wiring.info_keys
        for self.at in rows:
            i = self.at
            own = spaces.assemble(raw, (x[i] for x in spaces.values(raw, obs)))
            told = of_env(info, i) if wanted else {}
            ends = bool(results[1][i]), bool(results[2][i])
            self._write(i, own, results[0][i], *ends, told, any(ends))
            self._note_info(i, told, any(ends))

    def _action(self, i: Seat) -> Any:
        if isinstance(self._wiring.action, Discrete):
            return self._dtypes[0].type(self._actions[0][i])
        leaves = spaces.leaves(self._wiring.action).values()
        parts = (
            dtype.type(x[i]) if isinstance(leaf, Discrete) else np.array(x[i], dtype)
            for leaf, x, dtype in zip(leaves, self._actions, self._dtypes, strict=True)
        )
        return spaces.assemble(self._wiring.action, parts)

    def _write(
        self,
        i: Seat,
        obs: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        info: Any,
        ended: bool,
    ) -> None:
        """`ended` says that this is the last step of an episode, or of a player in it."""
        wiring = self._wiring
        try:
            parts = list(spaces.values(wiring.steps.raw, obs))
        except (KeyError, IndexError, TypeError):
            raise MismatchError(
                f"the observation is {obs!r:.200}, but its space has the parts "
                f"{', '.join(path for path, _ in self._seen)}"
            ) from None
        for (path, leaf), part, column in zip(self._seen, parts, self._obs, strict=True):
            column[i] = wiring.steps.frame_part(leaf, _fitted(part, leaf, path))
        self._reward[i], self._terminated[i], self._truncated[i] = reward, terminated, truncated
        if wiring.masks:
            self._table["mask"][i] = 1
            # At a time limit, a mask says which actions' values count, if the env still has one.
            with contextlib.suppress(*[Exception] * (ended or truncated)):
                if not terminated:
                    self._table["mask"][i] = self._mask(info)

    def _mask(self, info: Any) -> np.ndarray:
        given: Any = self._masks[0 if self._vector else self.at]
        if self._vector_masks is not None:
            given = self._vector_masks[self.at]
        if given is None and MASK not in info:
            raise MismatchError(
                f"action_mask is on, but the env has no method action_masks(), and neither its "
                f"observation nor its info has the key {MASK!r}"
            )
        mask = _flat(info[MASK] if given is None else given() if callable(given) else given)
        if len(mask) != (size := spaces.choices(self._wiring.action)):
            raise MismatchError(f"the action mask has {len(mask)} entries, and should have {size}")
        return mask

    def _note_info(self, i: Seat, info: Any, ended: bool) -> None:
        """At every step, since an evaluation may cut a game short at any."""
        for column, key in enumerate(self._wiring.info_keys):
            self._table["info"][i][column] = value = number_at(info, key)
            if ended and math.isnan(value) and key not in self._absent:
                self._absent.add(key)
                self._notes.append(
                    f"log_info: a game ended without one number under {key!r} in the env's info, "
                    "so its cell is empty."
                )


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """The env's `action_masks`. That of a vector env gives a mask for each of its envs."""
    name = "action_masks"
    if not isinstance(env, VectorEnv):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    while isinstance(env, VectorWrapper) and not hasattr(env, name):
        env = env.env
    if hasattr(env, name):
        return env.action_masks
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv) and all(env.call("has_wrapper_attr", name)):
        if isinstance(env, AsyncVectorEnv):
            return functools.partial(env.call, name)
        # Not yet called, since an env may have no mask to give at the end of an episode.
        return lambda: [own.get_wrapper_attr(name) for own in env.envs]
    return None


def _attribute(env: Any, name: str) -> Any:
    if not isinstance(env, VectorEnv):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if isinstance(inner := env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        has = inner.call("has_wrapper_attr", name)[0]
        return inner.get_attr(name)[0] if has else None
    return getattr(env, name, getattr(inner, name, None))


def _values(result: Any, count: int, method: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != count:
        names = "obs, info" if count == 2 else "obs, reward, terminated, truncated, info"
        raise MismatchError(f"{method} of a Gymnasium env must return ({names}): {result!r:.200}")
    return result


def _number(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, float | int) else np.asarray(reward).item())
    except (TypeError, ValueError):
        raise MismatchError(f"the reward is {reward!r:.200}, and not one number") from None


def _flat(mask: Any) -> np.ndarray:
    if isinstance(mask, Mapping):
        mask = [mask[key] for key in sorted(mask) if mask[key] is not None]
    if isinstance(mask, tuple | list) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flat(part) for part in mask if part is not None])
    return np.ravel(mask) != 0


def _fitted(part: Any, leaf: Leaf, path: str) -> np.ndarray:
    """In the leaf's shape and dtype, where that loses no more than a float's precision."""
    if type(part) is np.ndarray and part.shape == leaf.shape and part.dtype == leaf.dtype:
        return part
    what = convert.where("observation", path)
    try:
        x = np.asarray(part)
    except ValueError:  # ragged
        x = np.asarray(None)
    if x.dtype.kind not in "fiub":
        raise MismatchError(f"{what} is {part!r:.200}, and not an array of numbers")
    if x.shape != leaf.shape and not x.size == np.prod(leaf.shape) == 1:
        raise MismatchError(f"{what} has shape {x.shape}, but its space declares {leaf.shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = x.astype(leaf.dtype).reshape(leaf.shape)
    if cast.dtype.kind != "f" and (wrong := cast.ravel() != x.ravel()).any():
        raise MismatchError(
            f"{what} holds {x.ravel()[wrong][0]}, but its space declares {leaf.dtype} integers"
        )
    return cast
