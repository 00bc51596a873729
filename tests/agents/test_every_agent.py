"""What every registered agent owes the driver."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import pytest

from jaxrl.agents import AGENTS
from jaxrl.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jaxrl.spec import EnvSpec
from tests.support import (
    CONTINUOUS,
    DISCRETE,
    IMAGES,
    NORMALIZE_ALL,
    learn,
    make_agent,
    rollout_of,
    start,
)

PARTS = EnvSpec(
    Dict.of({"action_mask": MultiBinary((5,)), "a": Discrete(3, -1), "b": Box((2,))}),
    Tuple((MultiDiscrete.of([2, 3]), Box((1,), low=(0.0,), high=(4.0,), squashed=True))),
    critic_keys=("b",),
    mask="inside",
)
CASES = {
    "discrete": (DISCRETE, {}),
    "continuous": (CONTINUOUS, {}),
    "images": (IMAGES, {}),
    "parts": (PARTS, {"core": "ln-lstm", "core_size": 4}),
}


@pytest.fixture(scope="module", params=[(a, s) for a in AGENTS for s in CASES], ids="-".join)
def case(request):
    algo, name = request.param
    spec, values = CASES[name]
    agent = make_agent(spec, algo, epochs=2, **values, **NORMALIZE_ALL)
    state = start(agent)
    return agent, state, rollout_of(agent, state)


def test_learning_keeps_shapes_and_dtypes_without_implicit_broadcasting(case):
    agent, state, rollout = case
    with jax.numpy_rank_promotion("raise"):
        new, metrics = jax.eval_shape(learn, agent, state, rollout)
    chex.assert_trees_all_equal_shapes_and_dtypes(new, state)
    assert not any(x.weak_type for x in jax.tree.leaves(new))
    assert {(x.shape, x.dtype.name) for x in metrics.values()} == {((), "float32")}


def test_other_numbers_and_later_iterations_need_no_second_trace(case):
    agent, state, rollout = case
    traces = []

    @jax.jit
    def counted(agent, iteration):
        traces.append(None)
        return agent.learn(state, jax.random.key(0), rollout, iteration)

    counted.trace(agent, 0)
    counted.trace(jax.tree.map(lambda x: x / 2, agent), 1)
    assert len(traces) == 1


def test_garbage_in_filler_rows_changes_nothing(case):
    agent, state, rollout = case
    filler = rollout.steps.last[:-1]
    assert filler.any()

    def spoil(x):
        return x.at[filler].set(jnp.nan if x.dtype.kind == "f" else 99)

    spoilt = rollout._replace(
        steps=rollout.steps._replace(
            reward=jnp.concatenate([rollout.steps.reward[:1], spoil(rollout.steps.reward[1:])])
        ),
        action=jax.tree.map(spoil, rollout.action),
        extras=rollout.extras._replace(log_prob=spoil(rollout.extras.log_prob)),
    )
    chex.assert_trees_all_equal(learn(agent, state, spoilt), learn(agent, state, rollout))


@pytest.mark.parametrize("valid_rows", [0, 1])
def test_a_rollout_with_hardly_a_valid_row_leaves_everything_finite(case, valid_rows):
    agent, state, rollout = case
    truncated = jnp.ones_like(rollout.steps.truncated).at[0, :valid_rows].set(False)
    rollout = rollout._replace(steps=rollout.steps._replace(truncated=truncated))
    chex.assert_tree_all_finite(learn(agent, state, rollout))


@pytest.mark.parametrize("algo", AGENTS)
def test_a_vmapped_sweep_equals_a_loop(algo):
    slow = make_agent(CONTINUOUS, algo, epochs=2, **NORMALIZE_ALL)
    fast = dataclasses.replace(slow, optimizer=dataclasses.replace(slow.optimizer, lr=3e-3))
    states = [start(slow, seed) for seed in (0, 1)]
    members = [(a, s, rollout_of(a, s)) for a, s in zip((slow, fast), states, strict=True)]

    def stack(trees):
        return jax.tree.map(lambda *x: jnp.stack(x), *trees)

    looped = stack([learn(*member) for member in members])
    chex.assert_trees_all_close(jax.vmap(learn)(*stack(members)), looped, atol=1e-5, rtol=1e-4)
