"""All that an agent knows about an env."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrl import spaces
from jaxrl.errors import UsageError
from jaxrl.spaces import Box, Dict, Space
from jaxrl.spaces.preprocessing import MASK, Preprocessing

_BESIDE_THE_MASK = "observation"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_ROUNDING = 2**-22  # of a bound that a back end has stored as float32


@dataclass(frozen=True)
class EnvSpec:
    """With a `mask`, observations are a dict that holds it under `action_mask`.

    The mask is "inside" the env's own observations, or comes "beside" them and is joined to them.
    With `players`, the spaces are one player's, and their values have a player axis.
    """

    observation: Space
    action: Space
    critic_keys: tuple[str, ...] = ()  # paths of what only the critic may see
    mask: str | None = None
    preprocessing: Preprocessing | None = None  # how `observation` was made, unless it is raw
    players: tuple[str, ...] = ()  # their names

    @property
    def agent_shape(self) -> tuple[int, ...]:
        """The shape of the player axis, which is () without one."""
        return agent_shape_of(self.players)

    @property
    def steps(self) -> Preprocessing:
        return self.preprocessing or Preprocessing(self.observation)

    @property
    def own_path(self) -> str:
        """Where the env's own observation is, which a mask beside it may have moved."""
        moved = self.mask == "beside" and not isinstance(self.steps.raw, Dict)
        return _BESIDE_THE_MASK if moved else ""

    def without_mask(self, obs: Any) -> Any:
        """The env's own part of an observation. It undoes `with_mask`."""
        if self.mask != "beside":
            return obs
        return obs[self.own_path] if self.own_path else {k: x for k, x in obs.items() if k != MASK}

    @property
    def images(self) -> dict[str, Box]:
        """Those that the actor sees, by their paths in the env's own observation."""
        leaves = spaces.leaves(self.observation).items()
        seen = {path: x for path, x in leaves if self.seen_by(path) == "both"}
        return {self.inner(path): x for path, x in seen.items() if isinstance(x, Box) and x.layout}

    def inner(self, path: str) -> str:
        """A path of `observation`, as one of the env's own observation."""
        return path.removeprefix(self.own_path).removeprefix(".") if self.own_path else path

    @property
    def has_goals(self) -> bool:
        """Whether an achieved goal can stand in for the desired one."""
        parts = spaces.children(self.observation)
        return ACHIEVED in parts and parts[ACHIEVED] == parts.get(DESIRED)

    def seen_by(self, path: str) -> str | None:
        """Who sees a leaf of the observation: "both", "critic", or None for a mask."""
        if self.mask and under(path, MASK):
            alone = all(under(other, MASK) for other in spaces.leaves(self.observation))
            return "both" if alone else None
        return "critic" if any(under(self.inner(path), key) for key in self.critic_keys) else "both"

    def mismatch(self, made_for: "EnvSpec", name: str = "the env") -> str | None:
        """Why a policy that was `made_for` an env does not fit this one, if it does not."""
        if self.players != made_for.players:
            ours, its = (
                f"the players {', '.join(x.players)}" if x.players else "one player"
                for x in (self, made_for)
            )
            return f"{name} has {ours}, but the policy was made for {its}."
        parts = {
            "observation": (self.steps.raw, made_for.steps.raw),
            "action": (self.action, made_for.action),
            "action mask": (self.mask, made_for.mask),
            "preprocessing": (self.steps, made_for.steps),
            "critic_keys": (self.critic_keys, made_for.critic_keys),
        }
        for what, pair in parts.items():
            for part, ours, its in _differences(what, *pair):
                return f"{name} has {ours} as the {part}, but the policy was made for {its}."
        return None

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "observation": spaces.to_json(self.observation),
            "action": spaces.to_json(self.action),
            "critic_keys": self.critic_keys,
            "mask": self.mask,
        }
        if self.players:
            stored["players"] = self.players
        if steps := self.preprocessing:
            fields = {field.name: getattr(steps, field.name) for field in dataclasses.fields(steps)}
            stored["preprocessing"] = fields | {"raw": spaces.to_json(steps.raw)}
        return stored

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "EnvSpec":
        if steps := stored.get("preprocessing"):
            read = {"raw": spaces.from_json(steps["raw"]), "resize": tuple(steps["resize"])}
            steps = Preprocessing(**steps | read)
        return cls(
            spaces.from_json(stored["observation"]),
            spaces.from_json(stored["action"]),
            tuple(stored.get("critic_keys", ())),
            stored.get("mask"),
            steps,
            tuple(stored.get("players", ())),
        )


def _differences(what: str, ours: Any, its: Any) -> Iterator[tuple[str, str, str]]:
    """The smallest parts in which two spaces or settings differ, and a text for each side."""
    if ours == its:
        return
    if dataclasses.is_dataclass(ours) and type(ours) is type(its):
        parts = [spaces.children(x) for x in (ours, its)]  # type: ignore[arg-type]
        if parts[0].keys() != parts[1].keys():
            yield what, *(f"the parts {', '.join(map(str, x))}" for x in parts)  # type: ignore[misc]
            return
        for key in parts[0]:
            yield from _differences(f"{what}[{key!r}]", parts[0][key], parts[1][key])
        compared = (x.name for x in dataclasses.fields(ours) if x.compare)
        for name in (name for name in compared if name not in ("items", "parts")):
            yield from _differences(f"{what}'s {name}", getattr(ours, name), getattr(its, name))
    elif _are_floats(ours) and _are_floats(its) and len(ours) == len(its):
        for index, pair in enumerate(zip(ours, its, strict=True)):
            yield from _differences(f"{what}[{index}]", *pair)
    elif type(ours) is not float or type(its) is not float:
        yield what, _brief(ours), _brief(its)
    elif not math.isclose(ours, its, rel_tol=_ROUNDING) and min(abs(ours), abs(its)) < 1e38:
        yield what, f"{ours:.7g}", f"{its:.7g}"


def _are_floats(value: Any) -> bool:
    return type(value) is tuple and all(type(x) is float for x in value)


def _brief(value: Any) -> str:
    if isinstance(value, Space):
        shape = getattr(value, "shape", None)
        return f"a {type(value).__name__}" + (f" of shape {shape}" if shape else "")
    return f"{value!r:.100}"


def agent_shape_of(players: Sequence[str]) -> tuple[int, ...]:
    return (len(players),) if players else ()


def player_names(possible_agents: Iterable[Any]) -> tuple[str, ...]:
    names = tuple(map(str, possible_agents))
    if not names or len(set(names)) < len(names):
        raise UsageError(f"possible_agents = {names!r:.200}: it must name each player once.")
    return names


def is_over(acted: Any, out: Any, episode_end: str) -> Any:
    """Whether a step ends the episode, from which players took it and which are out after it."""
    return out.all(-1) | ((out & acted).any(-1) & (episode_end == "any"))


def under(path: str, key: str) -> bool:
    return path == key or path.startswith(f"{key}.")


def space_with_mask(observation: Space, action: Space) -> Dict:
    """The space of `with_mask`'s results."""
    mask = spaces.MultiBinary((spaces.choices(action),))
    own = spaces.children(observation) if isinstance(observation, Dict) else observation
    return Dict.of(with_mask(own, mask))


def with_mask(obs: Any, mask: Any) -> dict[str, Any]:
    return {**obs, MASK: mask} if isinstance(obs, Mapping) else {_BESIDE_THE_MASK: obs, MASK: mask}
