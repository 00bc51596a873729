"""The JSON that a saved policy carries, and how its network is built again from that."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl.algorithms import ALGORITHMS
from jaxrl.algorithms.choice import AlgorithmChoice, read_algorithm
from jaxrl.config import fields, trust
from jaxrl.config.tables import Values
from jaxrl.config.trust import Trusted
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.algorithm import Algorithm
from jaxrl.core.context import AlgorithmContext
from jaxrl.errors import UsageError
from jaxrl.policy import plain_policy
from jaxrl.runtime import xla
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.storage import config_file


def describe(algo: str, env: str, values: Values, algorithm: Algorithm, **of_env: Any) -> str:
    """Returns JSON from which the network can be built again, and the env found.

    `of_env` may hold the env's `policy_metadata`, and its `replaced_wrappers`, which name the
    normalising wrappers whose work the policy does itself.
    """
    described: Values = {
        "algo": algo,
        "env": env,
        "settings": config_file.to_json(values),
        "spec": algorithm.context.spec.to_json(),
    }
    described |= {name: jax.tree.map(_plain, x) for name, x in of_env.items() if x}
    model = None if algo in ALGORITHMS else plain_policy.describe(algorithm, values)
    if model:
        described["model"] = model
    return json.dumps(described, sort_keys=True, default=repr)


def _plain(value: Any) -> Any:
    return np.asarray(value).tolist()


def load_code(
    owner: str,
    described: Mapping[str, Any],
    named_again: Values,
    trusted: bool,
    loaded: Trusted,
    offers_trust: bool = True,
) -> tuple[ObjectRef, ...]:
    """Returns the user's code that a policy needs, loaded, under the names that it has stored.

    Args:
        owner: The policy's file, for messages.
        described: Its description.
        named_again: The code that the user has named again, by the names of its settings.
        trusted: Whether the user allows the import of what only the policy names.
        loaded: The code that this process has loaded for the policy already.
        offers_trust: Whether the caller has a `trust` option.
    """

    def load(name: str, code: ObjectRef) -> ObjectRef:
        again = named_again.get(name) or next(
            (x for x in loaded.modules if x.name == code.name), None
        )
        if not again and not trusted:
            trust.check(owner, {name: code}, offers_trust=offers_trust)
        if not again and code.is_unresolved:
            raise UsageError(
                f"the {name} {code.short_name} was given in Python, and not stored. Give it again "
                f"as {name}."
            )
        return ObjectRef(code.name, (again or code).load())

    found = {}
    if described["algo"] not in ALGORITHMS and "model" not in described:
        written = read_algorithm(described["algo"])
        if named_again.get("algo") and named_again["algo"].short_name != written.short_name:
            raise UsageError(f"algo differs from the policy's, which is {written.short_name}.")
        found["algo"] = load("algo", written)
    choice = _choice(described, tuple(found.values()))
    values = _values(described, choice)
    if not trusted and not values.get("encoder"):  # The encoder would be read from `pretrained`.
        trust.check(owner, {"pretrained": values.get("pretrained")}, choice.settings, offers_trust)
    for name in ("encoder", "network"):
        is_users = isinstance(values.get(name), ObjectRef) and isinstance(
            named_again.get(name), ObjectRef
        )
        if named_again.get(name) and not is_users:
            raise UsageError(f"{name} would have no effect: it stands for a policy's own module.")
    found |= {name: load(name, x) for name, x in values.items() if isinstance(x, ObjectRef)}
    return tuple(found.values())


@functools.lru_cache(maxsize=32)
def build(description: str, modules: tuple[ObjectRef, ...]) -> Algorithm:
    """Returns an algorithm whose actor is the policy's. `modules` is what `load_code` returns."""
    described = json.loads(description)
    choice = _choice(described, modules)
    loaded = {code.name: code for code in modules}
    values = _values(described, choice)
    values |= {name: loaded[x.name] for name, x in values.items() if isinstance(x, ObjectRef)}
    context = AlgorithmContext(EnvSpec.from_json(described["spec"]), xla.platform())
    algorithm = choice.build(values, context)
    if "model" in described:
        return dataclasses.replace(algorithm, **plain_policy.arguments(described["model"]))
    return algorithm


def _choice(described: Mapping[str, Any], modules: tuple[ObjectRef, ...]) -> AlgorithmChoice:
    if "model" in described:
        return AlgorithmChoice.load(plain_policy.PlainPolicy)
    matching = (code for code in modules if code.name == described["algo"])
    return AlgorithmChoice.load(next(matching, described["algo"]))


def _values(described: Mapping[str, Any], choice: AlgorithmChoice) -> Values:
    """Returns the stored settings, less code that only training uses, such as an optimiser."""
    declarations = choice.settings
    values = fields.parse(
        declarations, {n: x for n, x in described["settings"].items() if n in declarations}
    )
    return {
        n: x for n, x in values.items() if declarations[n].shapes_policy or not any(trust.named(x))
    }
