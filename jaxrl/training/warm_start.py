"""`init_from`: what a run takes over from a saved policy, and what it must share with it."""

from collections.abc import Mapping

from jaxrl.runs.policy import Policy, agent_of, description_of
from jaxrl.settings import Setting, Values, parse
from jaxrl.spaces import EnvSpec


def inherited(start: Policy, known: Mapping[str, Setting]) -> Values:
    """The settings that give the policy its shape."""
    stored = description_of(start)["settings"]
    return parse(known, {n: stored[n] for n, s in known.items() if s.shapes_policy and n in stored})


def misfits(start: Policy, algo: str, shape: Values, values: Values, spec: EnvSpec) -> list[str]:
    """A line for each way in which the run differs from the policy, whose settings are `shape`."""
    if (its_algo := description_of(start)["algo"]) != algo:
        return [f"init_from: the policy is one of {its_algo}, not of {algo}."]
    lines = [
        f"{name} = {values[name]!r}, but the policy of init_from has {x!r}. Leave it out."
        for name, x in shape.items()
        if values[name] != x
    ]
    if not lines and (made_for := agent_of(start).job.spec) != spec:
        return [f"init_from: the env has {spec}, but the policy was made for {made_for}."]
    return lines
