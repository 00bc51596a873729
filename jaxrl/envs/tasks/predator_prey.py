"""Predators that each see little of a grid, and must close in on prey together."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

from jaxrl.config.fields import setting
from jaxrl.envs.gymnax_styles import Moved
from jaxrl.envs.tasks import options
from jaxrl.errors import UsageError

_MOVES = np.array([(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)], np.int32)
_UNSEEN, _SEEN, _PREDATOR, _PREY = (40, 40, 40), (235, 235, 235), (214, 39, 40), (44, 160, 44)


class State(NamedTuple):
    predators: Array  # [P, 2]: a row and a column
    alive: Array
    prey: Array
    time: Array


@dataclass
class PredatorPrey:
    """A capture pays 1, which its catchers share, and the prey starts again somewhere else."""

    predators: int = setting(4, "players", ge=1, le=256)
    view_radius: int = setting(1, "cells that each sees in every direction", ge=0, le=64)
    size: int = setting(9, "the side of the grid", ge=3, le=256)
    prey: int = setting(2, "which walk at random", ge=1, le=256)
    catchers: int = setting(2, "predators on or next to a prey's cell that capture it", ge=1)
    danger: float = setting(0.0, "the chance that a free prey kills one on its cell", ge=0, le=1)
    max_steps: int = setting(50, "in an episode", ge=1, le=2**24)

    def __post_init__(self) -> None:
        options.check(self)
        if self.catchers > self.predators:
            raise UsageError(
                f"env_kwargs: a capture takes catchers = {self.catchers}, and there are only "
                f"predators = {self.predators}. Lower catchers."
            )

    @property
    def possible_agents(self) -> list[str]:
        return [f"predator_{number}" for number in range(self.predators)]

    def observation_space(self) -> spaces.Dict:
        """The view's channels are other predators, prey, and what lies outside the grid."""
        view = spaces.Box(0, 1, (2 * self.view_radius + 1,) * 2 + (3,))
        return spaces.Dict(view=view, position=spaces.MultiDiscrete([self.size] * 2))

    def action_space(self) -> spaces.Space[Any]:
        return spaces.Discrete(len(_MOVES))

    def reset(self, key: Array, params: None) -> tuple[dict[str, Array], State]:
        places = self._places(key, self.predators + self.prey)
        alive = jnp.ones(self.predators, bool)
        state = State(places[: self.predators], alive, places[self.predators :], jnp.int32(0))
        return self._observe(state), state

    def step(self, key: Array, state: State, action: Array, params: None) -> Moved:
        flight, birth, fight = jax.random.split(key, 3)
        predators = self._moved(state.predators, jnp.where(state.alive, action, 0))
        distance = jnp.abs(predators[:, None] - state.prey[None]).sum(-1)  # [P, prey]
        near = (distance <= 1) & state.alive[:, None]
        caught = near.sum(0) >= self.catchers
        reward = (near * (caught / jnp.maximum(near.sum(0), 1))[None]).sum(1)
        exposed = ((distance == 0) & ~caught[None]).any(1)
        alive = state.alive & ~(exposed & jax.random.bernoulli(fight, self.danger, exposed.shape))

        prey = self._moved(state.prey, jax.random.randint(flight, (self.prey,), 0, len(_MOVES)))
        prey = jnp.where(caught[:, None], self._places(birth, self.prey), prey)
        state = State(predators, alive, prey, state.time + 1)
        return Moved(self._observe(state), state, reward, ~alive, state.time >= self.max_steps, {})

    def draw_observation(self, obs: dict[str, np.ndarray]) -> np.ndarray:
        """The whole grid, lit where a predator sees."""
        radius, side = self.view_radius, self.size + 2 * self.view_radius
        picture = np.full((side, side, 3), _UNSEEN, np.uint8)
        living = ~obs["view"][..., 2].all((1, 2))
        for (row, column), view in zip(obs["position"][living], obs["view"][living], strict=True):
            if len(view) == 2 * radius + 1:  # unless it has been resized
                lit = np.where(view[..., 1:2] > 0, _PREY, _SEEN)
                picture[row : row + len(view), column : column + len(view)] = lit
        picture[tuple(obs["position"][living].T + radius)] = _PREDATOR
        return picture[radius : radius + self.size, radius : radius + self.size]

    def _places(self, key: Array, count: int) -> Array:
        return jax.random.randint(key, (count, 2), 0, self.size)

    def _moved(self, places: Array, moves: Array) -> Array:
        return jnp.clip(places + jnp.asarray(_MOVES)[moves], 0, self.size - 1)

    def _observe(self, state: State) -> dict[str, Array]:
        """To the dead, every cell lies outside."""
        offsets = np.indices((2 * self.view_radius + 1,) * 2).transpose(1, 2, 0) - self.view_radius
        cells = state.predators[:, None, None] + offsets[None]  # [P, rows, columns, 2]

        def holds(places: Array) -> Array:
            return (cells[..., None, :] == places[None, None, None]).all(-1)

        others = state.alive[None] & ~np.eye(self.predators, dtype=bool)
        seen = (holds(state.predators) & others[:, None, None]).any(-1), holds(state.prey).any(-1)
        outside = ((cells < 0) | (cells >= self.size)).any(-1) | ~state.alive[:, None, None]
        view = jnp.stack([*(x & ~outside for x in seen), outside], -1).astype(jnp.float32)
        return {"view": view, "position": state.predators}
