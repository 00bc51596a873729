"""`init_from`: what a run takes over from a saved policy, and what it must share with it."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxrl.agents import can_train
from jaxrl.errors import UsageError
from jaxrl.imports import Code
from jaxrl.runs import files, policy_file, trust
from jaxrl.runs.policy import Policy, agent_of, description_of
from jaxrl.settings import Setting, Values, parse
from jaxrl.types import Agent, PyTree, acting_shapes

_OF_REWARDS = ("statistics/returns/", "statistics/value/")  # which a cloned policy has never seen


def load(chosen: Values) -> Policy:
    """Its own modules must be among the run's settings, since the policy may be a stranger's."""
    stored = policy_file.read(chosen["init_from"])
    given = {name: x for name, x in chosen.items() if isinstance(x, Code)}
    try:
        return stored.policy(chosen.get("init_member"), given=given)
    except UsageError as error:
        raise UsageError(str(error).replace(trust.ALLOW + ", or n", "N")) from None


def check_algorithm(start: Policy, algo: str) -> None:
    if algo not in (able := can_train(its_algo := description_of(start)["algo"])):
        raise UsageError(
            f"init_from: the policy is one of {its_algo}, and {algo} has another kind of network. "
            f"Use one of: {', '.join(able)}."
        )


def inherited(start: Policy, known: Mapping[str, Setting]) -> Values:
    """The settings that give the policy its shape."""
    stored = description_of(start)["settings"]
    return parse(known, {n: stored[n] for n, s in known.items() if s.shapes_policy and n in stored})


def misfits(start: Policy, shape: Values, values: Values, agent: Agent | None) -> list[str]:
    """A line for each way in which the run differs from the policy, whose settings are `shape`.

    `agent` is the run's, unless its settings hold a mistake.
    """
    lines = [
        f"{name} = {values[name]!r}, but the policy of init_from has {x!r}. Leave it out."
        for name, x in shape.items()
        if values[name] != x and not isinstance(x, Code)
    ]
    if lines or not agent:
        return lines
    if (made_for := agent_of(start).job.spec) != agent.job.spec:
        return [f"init_from: the env has {agent.job.spec}, but the policy was made for {made_for}."]
    ours, its = (
        {name: x.shape for name, x in files.named(p).items() if not name.startswith(_OF_REWARDS)}
        for p in (acting_shapes(agent), start.params)
    )
    if ours == its:
        return []
    return ["init_from: the policy's network has other weights than this one."]


def laid_over(fresh: PyTree, saved: PyTree) -> PyTree:
    """The `fresh` parameters of several members, with all that one `saved` policy has of them."""
    its = files.named(saved)
    parts = [
        np.broadcast_to(its.get(name, x), x.shape).copy() for name, x in files.named(fresh).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(fresh), parts)
