"""All that an agent knows about an env."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxrl import spaces
from jaxrl.preprocessing import MASK, Preprocessing
from jaxrl.spaces import Dict, Space

_BESIDE_THE_MASK = "observation"
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


@dataclass(frozen=True)
class EnvSpec:
    """With a `mask`, observations are a dict that holds it under `action_mask`.

    The mask is "inside" the env's own observations, or comes "beside" them and is joined to them.
    """

    observation: Space
    action: Space
    critic_keys: tuple[str, ...] = ()  # paths of what only the critic may see
    mask: str | None = None
    preprocessing: Preprocessing | None = None  # how `observation` was made, unless it is raw

    @property
    def steps(self) -> Preprocessing:
        return self.preprocessing or Preprocessing(self.observation)

    @property
    def own_path(self) -> str:
        """Where the env's own observation is, which a mask beside it may have moved."""
        moved = self.mask == "beside" and not isinstance(self.steps.raw, Dict)
        return _BESIDE_THE_MASK if moved else ""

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
        path = path.removeprefix(f"{self.own_path}.") if self.own_path else path
        return "critic" if any(under(path, key) for key in self.critic_keys) else "both"

    def __str__(self) -> str:
        details = {"critic_keys": self.critic_keys, "mask": self.mask, "raw": self.preprocessing}
        more = "".join(f", {name} {x}" for name, x in details.items() if x)
        return f"observations {self.observation} and actions {self.action}{more}"

    def to_json(self) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "observation": spaces.to_json(self.observation),
            "action": spaces.to_json(self.action),
            "critic_keys": self.critic_keys,
            "mask": self.mask,
        }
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
        )


def under(path: str, key: str) -> bool:
    return path == key or path.startswith(f"{key}.")


def space_with_mask(observation: Space, action: Space) -> Dict:
    """The space of `with_mask`'s results."""
    mask = spaces.MultiBinary((spaces.choices(action),))
    own = spaces.children(observation) if isinstance(observation, Dict) else observation
    return Dict.of(with_mask(own, mask))


def with_mask(obs: Any, mask: Any) -> dict[str, Any]:
    return {**obs, MASK: mask} if isinstance(obs, Mapping) else {_BESIDE_THE_MASK: obs, MASK: mask}
