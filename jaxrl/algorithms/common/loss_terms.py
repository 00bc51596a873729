"""Adds `LossTerm`s to an algorithm's loss, and keeps their parameters beside the network's."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxrl.algorithms.common.params import Params
from jaxrl.core import contract
from jaxrl.core.extensions import LossTerm
from jaxrl.core.timestep import Rollout
from jaxrl.core.types import Metrics, PyTree
from jaxrl.networks.base_model import Outputs
from jaxrl.networks.network import Network

_KEY = (
    "loss_terms"  # Their parameters are in `weights`, and their state in `constants`, under this.
)


def init(terms: Sequence[LossTerm], key: Array, network: Network, params: Params) -> Params:
    """Returns `params` with the terms' first parameters and states, if they have any."""
    if not terms:
        return params
    outputs = network.blank_outputs(params.variables)
    weights = {}
    states = {}
    for number, term in enumerate(terms):
        result = term.init(jax.random.fold_in(key, number), outputs)
        own = contract.unpack(term, "init", result, "parameters", "state")
        own = contract.arrays(term, "init", own)
        if jax.tree.leaves(own):
            weights[term.prefix()], states[term.prefix()] = own
    if not weights:
        return params
    return params.with_weights({_KEY: weights}).with_constants(**{_KEY: states})


def update_states(terms: Sequence[LossTerm], params: Params, rollout: Rollout) -> Params:
    """Returns `params` with the state that each term has after seeing the rollout."""
    if _KEY not in params.constants:
        return params
    states = dict(params.constants[_KEY])
    for term in (term for term in terms if term.prefix() in states):
        weights, state = _own(term, params)
        new = term.update_state(weights, state, rollout)
        states[term.prefix()] = contract.same_state(term, "update_state", state, new)
    return params.with_constants(**{_KEY: states})


def added(
    terms: Sequence[LossTerm],
    params: Params,
    outputs: Outputs,
    batch: Any,
    loss: Array,
    metrics: Metrics,
) -> tuple[Array, Metrics]:
    """Returns the loss of each sample and its metrics, with those of the terms added."""
    for term in terms:
        result = term(*_own(term, params), outputs, batch)
        own_loss, own_metrics = contract.per_sample(term, "__call__", result, len(outputs.value))
        loss = loss + own_loss
        metrics = contract.merged_metrics(term, metrics, own_metrics)
    return loss, metrics


def removed(params: Params) -> Params:
    """Returns `params` without what belongs to the terms."""
    return params._replace(
        weights={name: x for name, x in params.weights.items() if name != _KEY},
        constants={name: x for name, x in params.constants.items() if name != _KEY},
    )


def _own(term: LossTerm, params: Params) -> tuple[PyTree, PyTree]:
    weights = params.weights.get(_KEY, {})
    states = params.constants.get(_KEY, {})
    return weights.get(term.prefix(), {}), states.get(term.prefix(), {})
