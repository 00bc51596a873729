"""Scoring a saved policy on fresh envs."""

import functools
import os
import statistics
from dataclasses import dataclass
from typing import Any

import jax

from jaxrl import envs, settings
from jaxrl.collect.play import play
from jaxrl.envs.settings import EnvSettings
from jaxrl.errors import UsageError
from jaxrl.keys import Purpose, derive
from jaxrl.runs.policy import Policy, agent_of, description_of
from jaxrl.runs.policy_file import load
from jaxrl.settings import setting
from jaxrl.training import hardware
from jaxrl.training.plan import parse

_MOST_ENVS = 32
_OF_TRAINING = ("num_envs", "env_groups", "env_threads")


@dataclass(frozen=True)
class EvaluationSettings:
    """How many games to play, and how."""

    title = "Evaluation"
    episodes: int = setting(10, "whole games to play", least=1)
    seed: int = setting(
        0, "decides the envs, which differ from training's", least=0, most=2**32 - 1
    )
    member: int | None = setting(
        None, "which member of a population. Default: the best of the best settings", least=0
    )
    stochastic: bool = setting(False, "sample actions, in place of taking the most likely")


@dataclass(frozen=True)
class Evaluation:
    """Raw, whole-game returns."""

    mean: float
    std: float
    returns: list[float]
    lengths: list[int]


def evaluate(
    policy: Policy | str | os.PathLike[str], env: str | None = None, **options: Any
) -> Evaluation:
    """Plays a policy, or that of a run, on `env` or else on the env that it was trained on.

    The options are `episodes` (10), `seed` (0), `stochastic` (False) and a population's `member`.
    """
    given = parse(settings.declared(EvaluationSettings), options)
    asked: EvaluationSettings = settings.build(EvaluationSettings, given)
    hardware.prepare(deterministic=True)
    if not isinstance(policy, Policy):
        policy = load(policy, member=asked.member)
    elif asked.member is not None:
        raise UsageError("member would have no effect: a Policy is one member. Give the run.")
    described, agent = description_of(policy), agent_of(policy)

    known = settings.declared(EnvSettings)
    stored = {
        n: x for n, x in described["settings"].items() if n in known and n not in _OF_TRAINING
    }
    values = parse(known, {**stored, "num_envs": min(asked.episodes, _MOST_ENVS)})
    if env in (None, described["env"]):
        found = envs.find(described["env"], values["backend"])
    else:
        found = envs.find(env)
        del values["env_kwargs"]
    made = envs.make(found, settings.build(EnvSettings, values))
    if made.spec != agent.job.spec:
        raise UsageError(f"{found} has {made.spec}, but the policy was made for {agent.job.spec}.")

    returns, lengths = play(
        made,
        functools.partial(agent.act, greedy=not asked.stochastic),
        agent.initial_carry(),
        policy.params,
        derive(jax.random.key(asked.seed), Purpose.EVALUATE),
        num_envs=values["num_envs"],
        games=asked.episodes,
    )
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), returns, lengths)
