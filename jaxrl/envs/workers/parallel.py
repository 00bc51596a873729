"""PettingZoo's parallel envs, which are told by their classes' names, so that it stays optional."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium

from jaxrl.errors import MismatchError, UsageError
from jaxrl.spaces import convert, structured
from jaxrl.spaces.env_spec import player_names


class Turn(NamedTuple):
    """One player's part of a step. One who is out is `terminated`, with its last observation."""

    obs: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: Any


def is_pettingzoo(env: Any, base: str = "") -> bool:
    """Of an env or its class."""
    bases = (env if isinstance(env, type) else type(env)).__mro__
    return any(x.__module__.startswith("pettingzoo.") and base in x.__name__ for x in bases)


class Team(gymnasium.Env[Any, Any]):
    """Has the spaces of one player, and numbers the players."""

    def __init__(self, env: Any) -> None:
        if not is_pettingzoo(env, "ParallelEnv"):
            raise UsageError(
                "this PettingZoo env lets its players act in turn, and jaxrl takes parallel ones. "
                "Name its module's parallel_env."
            )
        self._env, self._agents = env, list(env.possible_agents)
        self.players = player_names(self._agents)
        self.observation_space = self._shared("observation", convert.observations, "flat")
        self.action_space = self._shared("action", convert.actions)
        structured.pass_on(env, self)

    def begin(self, seed: int | None) -> list[Turn]:
        obs, info = _tables(self._env.reset(seed=seed), "reset", "observations, infos")
        if not self._env.agents:
            raise MismatchError("after reset, the env's agents are empty")
        self._seen = dict.fromkeys(self._agents, obs.get(self._env.agents[0]))
        return self._turns(obs, {}, {}, {}, info)

    def play(self, actions: Mapping[int, Any]) -> list[Turn]:
        result = self._env.step({self._agents[number]: x for number, x in actions.items()})
        names = "observations, rewards, terminations, truncations, infos"
        return self._turns(*_tables(result, "step", names))

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _turns(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> list[Turn]:
        playing, turns = set(self._env.agents), []
        if strangers := playing - self._seen.keys():
            raise MismatchError(f"the player {strangers.pop()!r} is not in possible_agents")
        for agent in self._agents:
            cut = bool(truncated.get(agent))
            dead = bool(terminated.get(agent)) or (agent not in playing and not cut)
            if agent in obs:
                self._seen[agent] = obs[agent]
            elif not dead and not cut:
                raise MismatchError(f"the player {agent!r} is in the game, and has no observation")
            turns.append(
                Turn(self._seen[agent], reward.get(agent, 0.0), dead, cut, info.get(agent) or {})
            )
        return turns

    def _shared(self, what: str, read: Any, *options: Any) -> Any:
        first, *others = map(getattr(self._env, f"{what}_space"), self._agents)
        for name, space in zip(self.players[1:], others, strict=True):
            if read(space, *options) != read(first, *options):
                fix = "pad_observations_v0" if what == "observation" else "pad_action_space_v0"
                raise UsageError(
                    f"the players share one network, so they need the same {what} space, but "
                    f"{self.players[0]} has {first!r:.200} and {name} has {space!r:.200}. Pad them "
                    f"with a wrapper, such as supersuit:{fix}."
                )
        return first


def _tables(result: Any, method: str, names: str) -> Any:
    fits = isinstance(result, tuple | list) and len(result) == len(names.split())
    if not fits or not all(isinstance(x, Mapping) for x in result):
        raise MismatchError(f"{method} must return the dicts ({names}): {result!r:.200}")
    return result
