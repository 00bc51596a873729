"""Small on-device envs whose best and random returns are known, for `learning.py`."""

from typing import Any

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jax import Array

State = tuple[Array, ...]
Step = tuple[Any, State, Array, Any, Any, dict]


class Whisper:
    """Two players each see only the other's goal, one of four, and are paid for naming their own.

    They stand on random cells of a 4x4 grid for four steps. The best return is 1, and guessing
    earns 0.25.
    """

    possible_agents = ("left", "right")

    def observation_space(self) -> spaces.Dict:
        return spaces.Dict(other=spaces.Discrete(4), position=spaces.MultiDiscrete([4, 4]))

    def action_space(self) -> spaces.Discrete:
        return spaces.Discrete(4)

    def reset(self, key: Array, params: None) -> tuple[dict[str, Array], State]:
        draws = jax.random.randint(key, (2, 3), 0, 4)
        state = draws[:, 0], draws[:, 1:], jnp.int32(0)
        return self._observe(state), state

    def step(self, key: Array, state: State, action: Array, params: None) -> Step:
        goals, cells, time = state
        state = goals, cells, time + 1
        return self._observe(state), state, (action == goals) / 8, time == 3, False, {}

    def _observe(self, state: State) -> dict[str, Array]:
        goals, cells, _ = state
        return {"other": goals[::-1], "position": cells}


class Pairs:
    """The agent plays two of eight cards, and is paid once for each card that it plays as a pair.

    It observes nothing, so over its 8 steps it must pick at random. If the second card may depend
    on the first, the best return is 8 (1 - (7/8)^8) = 5.25. Independent cards earn about 1.83.
    """

    action_functions = {"wait": [], "play": ["first", "second"]}  # noqa: RUF012

    def observation_space(self) -> spaces.Box:
        return spaces.Box(0, 1, (1,))

    def action_space(self) -> spaces.Dict:
        card = spaces.Discrete(8)
        return spaces.Dict(function=spaces.Discrete(2), first=card, second=card)

    def reset(self, key: Array, params: None) -> tuple[Array, State]:
        return jnp.ones(1), (jnp.zeros(8, bool), jnp.int32(0))

    def step(self, key: Array, state: State, action: dict[str, Array], params: None) -> Step:
        paid, time = state
        card = action["first"]
        pays = (action["function"] == 1) & (card == action["second"]) & ~paid[card]
        return jnp.ones(1), (paid.at[card].max(pays), time + 1), pays, time == 7, False, {}
