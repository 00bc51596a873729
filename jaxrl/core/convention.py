"""Builds `TimeStep`s from what an env returns, in NumPy or JAX arrays.

Every back end goes through these two functions, so all follow the convention that `TimeStep`
describes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxrl.core.timestep import Players, TimeStep
from jaxrl.spaces.env_spec import is_over


def first_timestep(obs: Any, zero: Any, info_size: int = 0, absent: Any = None) -> TimeStep:
    """Builds the timestep with which envs start.

    Args:
        obs: The first observation.
        zero: Float32 zeros with the envs' batch shape, from the array library to use.
        info_size: The number of the env's `info_keys`.
        absent: In a multi-agent env, which agents have not joined yet, `[..., P]`.
    """
    false = zero != 0
    true = zero == 0
    players = None
    if absent is not None:
        num_agents = absent.shape[-1]
        rewards = zero[..., None].repeat(num_agents, -1)
        players = Players(rewards, terminated=absent, truncated=absent & False)
        info_size += num_agents
    return TimeStep(
        obs=obs,
        reward=zero,
        terminated=false,
        truncated=false,
        first=true,
        episode_first=true,
        episode_last=false,
        episode_return=zero,
        length=zero.astype("int32"),
        info=zero[..., None].repeat(info_size, -1) if info_size else None,
        players=players,
    )


def next_timestep(
    previous: TimeStep,
    obs: Any,
    reward: Any,
    terminated: Any,
    truncated: Any,
    *,
    episode_over: Any,
    clip_rewards: bool,
    info: Sequence[Any] = (),
    episode_end: str = "all",
) -> TimeStep:
    """Builds the timestep after `previous`, and keeps count of the episode's return and length.

    Where `previous` was the last of an episode, this is a reset step: `obs` must start the next
    episode, and the reward and the flags are ignored.

    Args:
        previous: The timestep before the action.
        obs: The new observation.
        reward: The raw reward, `[...]`, or `[..., P]` in a multi-agent env.
        terminated: Whether `obs` is terminal, of the same shape. In a multi-agent env, either flag
            says that an agent is out, even on a reset step.
        truncated: Whether the episode was cut short, of the same shape.
        episode_over: Whether a termination ends the whole episode, and not just one life.
        clip_rewards: Whether to clip the learner's reward to [-1, 1]. The return stays raw.
        info: An array `[...]` for each of the env's `info_keys`.
        episode_end: Whether a multi-agent episode ends when "all" agents are out, or "any".
    """
    xp = reward.__array_namespace__()
    first = previous.last
    episode_first = previous.episode_last
    valid = ~first
    reward = xp.where(previous.per_agent.last, 0, reward)
    learner_reward = xp.clip(reward, -1, 1) if clip_rewards else reward
    players = None
    if previous.players:
        agents, team = _multi_agent_ends(previous.players, terminated, truncated, episode_end)
        players = Players(learner_reward, agents.terminated, agents.truncated)
        returns = xp.where(episode_first[..., None], 0, previous.info[..., len(info) :]) + reward
        info = [*info, *xp.moveaxis(returns, -1, 0)]
        terminated = team.terminated
        truncated = team.truncated
        reward = reward.sum(-1)
        learner_reward = learner_reward.sum(-1)
    return TimeStep(
        obs=obs,
        reward=learner_reward,
        terminated=terminated & valid,
        truncated=truncated & valid,
        first=first,
        episode_first=episode_first,
        episode_last=((terminated & episode_over) | truncated) & valid,
        episode_return=xp.where(episode_first, 0, previous.episode_return) + reward,
        length=xp.where(episode_first, 0, previous.length) + valid.astype("int32"),
        info=xp.stack([x.astype(reward.dtype) for x in info], axis=-1) if info else None,
        players=players,
    )


class _Ends(NamedTuple):
    terminated: Any
    truncated: Any


def _multi_agent_ends(
    previous: Players, terminated: Any, truncated: Any, episode_end: str
) -> tuple[_Ends, _Ends]:
    """Returns the end flags of each agent and of the team. Survivors end as the team does."""
    acted = ~previous.last
    out = terminated | truncated
    cut_short = truncated & acted & ~terminated
    over = is_over(acted, out, episode_end)
    is_terminal = ~cut_short.any(-1)
    if episode_end == "any":
        is_terminal = is_terminal | (terminated & acted).any(-1)
    team = _Ends(terminated=over & is_terminal, truncated=over & ~is_terminal)
    cut_short = cut_short & ~team.terminated[..., None]
    agents = _Ends(
        terminated=(out & ~cut_short) | (~out & team.terminated[..., None]),
        truncated=cut_short | (~out & team.truncated[..., None]),
    )
    return agents, team
