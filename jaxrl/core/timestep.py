"""What envs give to an algorithm: single timesteps, and rollouts of them."""

from typing import Any, NamedTuple

from jaxrl.core.types import PyTree


class Players(NamedTuple):
    """Each player's own part of a row, `[P]`.

    A player who is out of the game is `terminated` on every row, so those are fillers for it.
    """

    reward: Any
    terminated: Any
    truncated: Any

    @property
    def last(self) -> Any:
        return self.terminated | self.truncated


class TimeStep(NamedTuple):
    """One row of an env's stream, in NumPy or JAX arrays.

    An episode's last row holds its final observation. The action taken on that row is
    discarded, and the row after it is the `first` of the next episode. A game is one or more
    episodes: they differ only where a lost life ends an episode. With several `players`, `obs` has
    their axis, and the other fields are the team's.
    """

    obs: Any
    reward: Any  # what the learner sees, for the action that led to this row
    terminated: Any
    truncated: Any
    first: Any
    episode_first: Any
    episode_last: Any
    episode_return: Any  # the game's raw return so far
    length: Any  # the game's transitions so far
    info: Any = None  # a float for each of the env's `info_keys`, and then each player's score
    players: Players | None = None

    @property
    def per_agent(self) -> "TimeStep | Players":
        """The rewards and endings of whoever acts."""
        return self.players or self

    @property
    def alive(self) -> Any:
        """Which players are in the game, if there are several."""
        return ~self.players.terminated if self.players else None

    @property
    def last(self) -> Any:
        return self.terminated | self.truncated


class Rollout(NamedTuple):
    """T actions between T + 1 rows, time-major. The last row starts the next rollout."""

    steps: TimeStep  # [T + 1, N]
    action: PyTree  # [T, N], as the policy drew it
    extras: PyTree  # [T, N], whatever else `act` returned
    carry: PyTree  # [N], before the first action
