"""The settings of a network that several players share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config import conditions
from jaxrl.config.fields import Condition, setting
from jaxrl.config.settings import Settings
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import Discrete, MultiDiscrete
from jaxrl.spaces.env_spec import EnvSpec

_MAX_CELLS = 2**14


def _team(description: str = "", test: Callable[[Any], Any] = bool) -> dict[str, Any]:
    def holds(s: Any) -> bool:
        return conditions.TEAM.test(s) and not s["network"] and bool(test(s))

    said = description or f"{conditions.TEAM.description}, and no network"
    return {"needs": Condition(said, holds), "shapes_policy": True}


_TALKS = _team("communication", lambda s: s["communication"])
RECONSTRUCTS = _team("reconstruction", lambda s: s["communication"] and s["reconstruction"])[
    "needs"
]


class TeamSettings(Settings):
    """All players share the weights. By default each acts on its own observations."""

    title = "Teams"
    communication: Literal["commnet", "map"] | None = setting(
        None,
        "after the hidden layers, players hear the mean of the others' messages, or write and "
        "read a shared map at their positions. Default: none",
        **_team(),
    )
    message_size: int = setting(32, "the width of a message or a map's cell", ge=1, **_TALKS)
    message_rounds: int = setting(
        1,
        "exchanges of messages in each step",
        ge=1,
        le=16,
        **_team("communication = 'commnet'", lambda s: s["communication"] == "commnet"),
    )
    map_key: str = setting(
        "position",
        "the part of the observation that holds a player's cell: a Discrete or MultiDiscrete",
        metavar="KEY",
        **_team("communication = 'map'", lambda s: s["communication"] == "map"),
    )
    reconstruction: bool = setting(
        False, "also train each message to give back its sender's observation", **_TALKS
    )
    central_critic: bool = setting(
        False, "the critic has its own trunk, and sees all players' features", **_team()
    )
    player_id: bool = setting(False, "each player also sees its own number", **_team())

    @property
    def reads_inputs(self) -> bool:
        """Whether the players' communication reads the observation itself."""
        return self.communication == "map" or bool(self.communication and self.reconstruction)

    def validate(self, spec: EnvSpec, built_in: bool) -> "TeamSettings":
        if not spec.players or not built_in:  # the planner reports those that were given
            return dataclasses.replace(self, communication=None, central_critic=False)
        if self.communication == "map" and (cells := self.cells(spec)) > _MAX_CELLS:
            raise UsageError(
                f"map_key = {self.map_key!r} has {cells:,} values, and a map has at most "
                f"{_MAX_CELLS:,} cells. Give the players a coarser position."
            )
        return self

    def position(self, spec: EnvSpec) -> tuple[str, tuple[int, ...]]:
        """The path of `map_key`, and the counts of its entries in one frame."""
        frames = spaces.leaves(spec.preprocessor.frame_space)
        usable = {
            spec.inner(path): path
            for path, leaf in spaces.leaves(spec.observation).items()
            if isinstance(leaf, Discrete | MultiDiscrete) and spec.seen_by(path) == "both"
        }
        if self.map_key not in usable:
            raise UsageError(
                "communication = 'map' needs each player's cell as a Discrete or MultiDiscrete "
                f"part of its observation, and it has none under map_key = {self.map_key!r}."
                f"{suggest(self.map_key, usable)} Add one with a wrapper, or use 'commnet'."
            )
        return usable[self.map_key], frames[self.map_key].counts  # type: ignore[union-attr]

    def cells(self, spec: EnvSpec) -> int:
        return math.prod(self.position(spec)[1])

    def cell(self, spec: EnvSpec, plain: dict[str, Array]) -> Array:
        """One-hot, from the one-hot entries of the newest frame's position."""
        path, counts = self.position(spec)
        entries, made = plain[path][:, -sum(counts) :], jnp.ones((len(plain[path]), 1))
        for count in counts:
            made = (made[:, :, None] * entries[:, None, :count]).reshape(len(made), -1)
            entries = entries[:, count:]
        return made

    def empty_map(self, spec: EnvSpec) -> Array:
        """The last entry of a cell says whether it has been written."""
        return jnp.zeros((self.cells(spec), self.message_size + 1), jnp.float32)
