"""What a run takes over from saved policies and weights, and what it must share with them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms import can_train
from jaxrl.config import trust
from jaxrl.config.fields import Setting, declared, flatten, parse
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.context import Agent, policy_shapes
from jaxrl.core.types import PyTree
from jaxrl.errors import ErrorCollector, UsageError
from jaxrl.policy.policy import Policy, algorithm_of, description_of
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import files, policy_file

# A cloned policy has never seen rewards.
_OF_REWARDS = ("statistics/returns/", "statistics/value/", "statistics/offset/")


def load(chosen: Values) -> Policy:
    """Its own modules must be among the run's settings, since the policy may be a stranger's."""
    stored = policy_file.read(chosen["init_from"])
    given = {name: x for name, x in chosen.items() if isinstance(x, ObjectRef)}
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


def mismatches(start: Policy, shape: Values, values: Values, algorithm: Agent | None) -> list[str]:
    """A line for each way in which the run differs from the policy, whose settings are `shape`.

    `agent` is the run's, unless its settings hold a mistake.
    """
    lines = [
        f"{name} = {values[name]!r}, but the policy of init_from has {x!r}. Leave it out."
        for name, x in shape.items()
        if values[name] != x and not isinstance(x, ObjectRef)
    ]
    if lines or not algorithm:
        return lines
    if other := algorithm.context.spec.mismatch(algorithm_of(start).context.spec):
        return [f"init_from: {other}"]
    ours, its = (
        {name: x.shape for name, x in files.named(p).items() if not name.startswith(_OF_REWARDS)}
        for p in (policy_shapes(algorithm), start.params)
    )
    if ours == its:
        return []
    return ["init_from: the policy's network has other weights than this one."]


def changes(
    algorithm: Agent, used: Values, start: PyTree = None
) -> list[Callable[[PyTree], PyTree]]:
    """What turns fresh parameters, of one member or several, into the run's first ones.

    `start` is those of `init_from`. It reads and checks any policy that the run borrows from.
    """
    found: list[Callable[[PyTree], PyTree]] = []
    if start is not None:
        found.append(functools.partial(_laid_over, files.named(start)))
    elif used.get("pretrained"):
        found.append(algorithm.actor.pretrained)
    for name, own in declared(type(algorithm)).items():
        if own.borrows and used.get(name):
            mistakes = ErrorCollector()
            with mistakes.noted(f"{name}: "):
                found.append(
                    functools.partial(_laid_over, _borrowed(algorithm, used[name], own.borrows))
                )
            mistakes.raise_if_any()
    return found


def _borrowed(algorithm: Agent, path: str, prefix: str) -> dict[str, np.ndarray]:
    """The tensors of a run's best member that start with `prefix`."""
    stored = policy_file.read(path)
    described = stored.descriptions[stored.places[stored.default][-1]]
    ours, its = (
        {name: x for name, x in arrays.items() if name.startswith(prefix)}
        for arrays in (files.named(policy_shapes(algorithm)), stored.arrays(stored.default))
    )
    if not its:
        raise UsageError(
            f"{stored.file} is a policy of {described['algo']}, which has none to give."
        )
    if other_env := algorithm.context.spec.mismatch(EnvSpec.from_json(described["spec"])):
        raise UsageError(other_env)
    if jax.tree.map(np.shape, ours) != jax.tree.map(np.shape, its):
        used = flatten(algorithm)
        shaping = (name for name, own in declared(type(algorithm)).items() if own.shapes_policy)
        sizes = {name: described["settings"].get(name) for name in shaping}
        other = [f"{n} = {x}" for n, x in sizes.items() if type(x) is int and x != used.get(n)]
        raise UsageError(f"its weights have other shapes. It was made with {', '.join(other)}.")
    return its


def _laid_over(saved: Mapping[str, Any], fresh: PyTree) -> PyTree:
    parts = [
        np.broadcast_to(saved[name], x.shape).copy() if name in saved else x
        for name, x in files.named(fresh).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(fresh), parts)
