"""Turns what an env returns into `TimeStep` rows. The same code serves NumPy and JAX arrays."""

from collections.abc import Sequence
from typing import Any

from jaxrl.core.timestep import Players, TimeStep
from jaxrl.spaces.env_spec import is_over


def first_timestep(obs: Any, zero: Any, info_size: int = 0, absent: Any = None) -> TimeStep:
    """The row that a reset gives. `zero` has the shape and dtype of a score.

    With several players, `absent` says which are not in the game yet.
    """
    no, yes, players = zero != 0, zero == 0, None
    if absent is not None:
        players = Players(zero[..., None].repeat(absent.shape[-1], -1), absent, absent & False)
        info_size += absent.shape[-1]
    info = zero[..., None].repeat(info_size, -1) if info_size else None
    return TimeStep(obs, zero, no, no, yes, yes, no, zero, zero.astype("int32"), info, players)


def valid_steps(steps: TimeStep | Players) -> Any:
    """Returns which of the T actions between timesteps `[T + 1, ...]` the env really took.

    When an episode ends, the env spends one step on resetting, and discards that step's action.
    """
    return ~steps.last[:-1]


def next_timestep(
    previous: TimeStep,
    obs: Any,
    reward: Any,
    terminated: Any,
    truncated: Any,
    *,
    game_over: Any,
    clip_rewards: bool,
    info: Sequence[Any] = (),
    episode_end: str = "all",
) -> TimeStep:
    """The row after `previous`. If that ended an episode, only `obs` counts.

    With several players, the reward and the flags are each one's, and on any row a flag says that
    its player is out of the game.
    """
    xp = reward.__array_namespace__()
    first, episode_first, players = previous.last, previous.episode_last, None
    played = ~first
    reward = xp.where(previous.per_agent.last, 0, reward)
    seen = xp.clip(reward, -1, 1) if clip_rewards else reward
    if previous.players:
        own, (terminated, truncated) = _ends(previous.players, terminated, truncated, episode_end)
        scores = xp.where(episode_first[..., None], 0, previous.info[..., len(info) :]) + reward
        players, info = Players(seen, *own), [*info, *xp.moveaxis(scores, -1, 0)]
        reward, seen = reward.sum(-1), seen.sum(-1)
    return TimeStep(
        obs=obs,
        reward=seen,
        terminated=terminated & played,
        truncated=truncated & played,
        first=first,
        episode_first=episode_first,
        episode_last=((terminated & game_over) | truncated) & played,
        episode_return=xp.where(episode_first, 0, previous.episode_return) + reward,
        length=xp.where(episode_first, 0, previous.length) + played.astype("int32"),
        info=xp.stack([x.astype(reward.dtype) for x in info], axis=-1) if info else None,
        players=players,
    )


def _ends(
    previous: Players, terminated: Any, truncated: Any, episode_end: str
) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
    """The two flags of each player, and of the team. Survivors share the end of the episode."""
    acted, out = ~previous.last, terminated | truncated
    died, cut = terminated & acted, truncated & acted & ~terminated
    over = is_over(acted, out, episode_end)
    for_good = (died.any(-1) & (episode_end == "any")) | ~cut.any(-1)
    ended, stopped = over & for_good, over & ~for_good
    cut &= ~ended[..., None]
    own = (out & ~cut) | (~out & ended[..., None]), cut | (~out & stopped[..., None])
    return own, (ended, stopped)
