"""What a run takes over from a saved policy or from other weights, and what it must share."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl import spaces
from jaxrl.algorithms import ALGORITHMS
from jaxrl.algorithms.choice import AlgorithmChoice
from jaxrl.algorithms.common.normalizer import Statistics
from jaxrl.algorithms.common.running import Running
from jaxrl.config.fields import Setting, parse
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.algorithm import Algorithm, policy_shapes
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError, suggest
from jaxrl.planning import fixed_numbers
from jaxrl.policy import loading
from jaxrl.policy.policy import Policy, algorithm_of, description_of
from jaxrl.spaces import Leaf, origins
from jaxrl.storage import files, policy_file

# A cloned policy has never seen rewards, so it lacks these statistics.
_OF_REWARDS = ("statistics/returns/", "statistics/value/", "statistics/offset/")
_NOT_IN_VERSION_1 = re.compile(r"statistics/obs/(\d+/)?(own/|deviation$)")
# Inherited statistics weigh as much as the larger of these, so they give way to the new env's
# slowly enough for the policy to adapt.
_INHERITED_SAMPLES = 100_000
_INHERITED_ROLLOUTS = 100


def load(choice: AlgorithmChoice, user_settings: Values) -> Policy:
    """Opens the policy of `init_from`. It may be a stranger's, so the run must name its code."""
    file = policy_file.read(user_settings["init_from"])
    named_again = {name: x for name, x in user_settings.items() if isinstance(x, ObjectRef)}
    written = ObjectRef(file.description(file.member(user_settings.get("init_member")))["algo"])
    if choice.name == written.short_name:
        named_again["algo"] = choice.algorithm
    return loading.policy_from(
        file, user_settings.get("init_member"), named_again, offers_trust=False
    )


def check_algorithm(start: Policy, choice: AlgorithmChoice) -> None:
    """Refuses a built-in algorithm whose model differs from that of a built-in one's policy."""
    its_algo = description_of(start)["algo"]
    if its_algo not in ALGORITHMS or choice.name not in ALGORITHMS:
        return  # Only `mismatches` can tell, once the algorithm has been built.
    able = [name for name, cls in ALGORITHMS.items() if cls.model is ALGORITHMS[its_algo].model]
    if choice.name not in able:
        raise UsageError(
            f"init_from: the policy is one of {its_algo}, and {choice.name} has another kind of "
            f"network. Use one of: {', '.join(able)}."
        )


def inherited(start: Policy, declarations: Mapping[str, Setting]) -> Values:
    """Returns the settings that give the policy its shape."""
    # A policy from before these settings has none of them, whatever the preset says.
    settings = {"layer_norm": False, "residual": False, "noisy": False, "value_bins": None}
    settings |= description_of(start)["settings"]
    if not any(x.version_1 for x in spaces.boxes(algorithm_of(start).context.spec.action)):
        settings.pop("scaling_version", None)  # Its weights mean the same under today's scaling.
    return parse(
        declarations,
        {n: settings[n] for n, x in declarations.items() if x.shapes_policy and n in settings},
    )


def mismatches(
    start: Policy, shape: Values, values: Values, algorithm: Algorithm | None
) -> list[str]:
    """Returns a line for each way in which a run differs from the policy of its `init_from`.

    Args:
        start: The policy.
        shape: What `inherited` returns for it.
        values: The run's settings.
        algorithm: The run's algorithm, or None if its settings have an error.
    """
    lines = [
        f"{name} = {values[name]!r}, but the policy of init_from has {x!r}. Leave it out."
        for name, x in shape.items()
        if values[name] != x and not isinstance(x, ObjectRef)
    ]
    if lines or not algorithm:
        return lines
    other_spaces = algorithm.context.spec.mismatch(algorithm_of(start).context.spec)
    if other_spaces:
        return [f"init_from: {other_spaces}"]
    if _shapes(policy_shapes(algorithm)) != _shapes(start.params):
        return ["init_from: the policy's network has other weights than this one."]
    of_run = fixed_numbers.of_actor(algorithm)
    return [
        f"{path.rpartition('.')[2]} = {of_run[path]!r}, but the policy of init_from acts with "
        f"{x!r}. Give that value."
        for path, x in fixed_numbers.of_actor(algorithm_of(start)).items()
        if of_run.get(path, x) != x
    ]


def initial_arrays(algorithm: Algorithm, start: Policy | None = None) -> dict[str, Any]:
    """Returns the arrays that replace freshly initialised parameters, by their paths.

    They are the algorithm's own `initial_params`, laid over those of `start`, from `init_from`.
    """
    of_algorithm = algorithm.initial_params(has_start=start is not None)
    wanted = files.named(policy_shapes(algorithm)) if of_algorithm else {}
    for name, x in of_algorithm.items():
        if name not in wanted or np.shape(x) != wanted[name].shape:
            raise UsageError(
                f"{type(algorithm).__name__}.initial_params returns {name} with shape "
                f"{list(np.shape(x))}, and its policy has no such array.{suggest(name, wanted)}"
            )
    return (files.named(_handed_on(start, algorithm)) if start else {}) | of_algorithm


def _handed_on(start: Policy, algorithm: Algorithm) -> PyTree:
    """Returns a policy's parameters, with statistics that are ready to follow the new run's env."""
    rollout = algorithm.context.num_envs * algorithm.rollout_length
    weight = float(max(_INHERITED_SAMPLES, _INHERITED_ROLLOUTS * rollout))
    old, new = (x.context.spec.observation for x in (algorithm_of(start), algorithm))

    def moved(seen: Running | None, before: Leaf, after: Leaf) -> Running | None:
        shift = origins.of(before) - origins.of(after)
        if seen is None or not shift.any():
            return seen
        return seen._replace(mean=(np.asarray(seen.mean) + shift).astype(np.float32))

    def renewed(x: PyTree) -> PyTree:
        if not isinstance(x, Statistics):
            return x
        if x.obs is not None:
            leaves = (spaces.leaves(space).values() for space in (old, new))
            parts = list(map(moved, x.by_part(), *leaves))
            x = x._replace(obs=parts if isinstance(x.obs, list) else parts[0])
        return x.inherited(weight)

    return jax.tree.map(renewed, start.params, is_leaf=lambda x: isinstance(x, Statistics))


def laid_over(arrays: Mapping[str, Any], fresh: PyTree) -> PyTree:
    """Returns `fresh` parameters, of one member or of several, with these arrays in them."""
    leaves = [
        np.broadcast_to(arrays[name], x.shape).astype(x.dtype) if name in arrays else x
        for name, x in files.named(fresh).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def _shapes(params: PyTree) -> dict[str, tuple[int, ...]]:
    """Leaves out the statistics that a run can make anew."""
    named = files.named(params).items()
    return {
        n: x.shape
        for n, x in named
        if not n.startswith(_OF_REWARDS) and not _NOT_IN_VERSION_1.match(n)
    }
