"""Turns what an env returns into `TimeStep` rows. The same code serves NumPy and JAX arrays."""

from collections.abc import Sequence
from typing import Any

from jaxrl.types import TimeStep


def first_row(obs: Any, zero: Any, info_size: int = 0) -> TimeStep:
    """The row that a reset gives. `zero` has the shape and dtype of a reward."""
    no, yes = zero != 0, zero == 0
    info = zero[..., None].repeat(info_size, -1) if info_size else None
    return TimeStep(obs, zero, no, no, yes, yes, no, zero, zero.astype("int32"), info)


def next_row(
    previous: TimeStep,
    obs: Any,
    reward: Any,
    terminated: Any,
    truncated: Any,
    *,
    game_over: Any,
    clip_rewards: bool,
    info: Sequence[Any] = (),
) -> TimeStep:
    """The row after `previous`. If that ended an episode, only `obs` counts."""
    xp = reward.__array_namespace__()
    first, game_first = previous.last, previous.game_last
    played = ~first
    reward = xp.where(first, 0, reward)
    return TimeStep(
        obs=obs,
        reward=xp.clip(reward, -1, 1) if clip_rewards else reward,
        terminated=terminated & played,
        truncated=truncated & played,
        first=first,
        game_first=game_first,
        game_last=((terminated & game_over) | truncated) & played,
        score=xp.where(game_first, 0, previous.score) + reward,
        length=xp.where(game_first, 0, previous.length) + played.astype("int32"),
        info=xp.stack([x.astype(reward.dtype) for x in info], axis=-1) if info else None,
    )
