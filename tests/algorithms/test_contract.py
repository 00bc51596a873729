"""What every built-in algorithm owes the trainer."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.algorithms import ALGORITHMS
from jaxrl.config import fields, schedules
from jaxrl.planning.resolve import known_settings
from jaxrl.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, StructuredAction, Tuple
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.testing import check_algorithm
from jaxrl.testing.algorithms import AlgorithmCheck, initial_state, updated
from tests.support import (
    CONTINUOUS,
    DISCRETE,
    IMAGES,
    NORMALIZE_ALL,
    SQUASHED,
    exhaustive_but,
    learn,
    make_algorithm,
    random_rollout,
    start,
    untrained_policy,
    write_expert,
)

MASKED = Dict.of({"action_mask": MultiBinary((5,)), "a": Discrete(3, -1), "b": Box((2,))})
BOX = Box((1,), low=(0.0,), high=(4.0,), squashed=True)
PARTS = EnvSpec(MASKED, Tuple((MultiDiscrete.of([2, 3]), BOX)), critic_keys=("b",), mask="inside")
CHOICE = EnvSpec(MASKED, Discrete(5), critic_keys=("b",), mask="inside")
MEMORY = {"core": "ln-lstm", "core_size": 4}
PLACED = Dict.of({"position": MultiDiscrete.of([2, 3]), "b": Box((2,))})
TEAM = EnvSpec(PLACED, CONTINUOUS.action, players=("a", "b", "c"))
TALKING = {"communication": "commnet", "message_size": 4, "message_rounds": 2, "player_id": True}
MAPPING = {"communication": "map", "message_size": 4, "reconstruction": True, **MEMORY}
ARGUMENTS = {"function": Discrete(3), "at": MultiDiscrete.of([4, 5]), "force": BOX}
COMMANDS = EnvSpec(
    Dict.of({"screen": Box((4, 5, 2), layout="HWC"), "action_mask": MultiBinary((3,))}),
    StructuredAction(Dict.of(ARGUMENTS).items, ((), ("at",), ("at", "force")), (("at", "screen"),)),
    mask="inside",
)
IMAGINING = {"imagination_size": 4, "model_channels": 4, "imagination_depth": 2}
ON_POLICY = {
    "vectors": (CONTINUOUS, {}),
    "images": (IMAGES, {}),
    "parts": (PARTS, MEMORY),
}
CASES = {
    "ppo": {
        **ON_POLICY,
        "discrete": (DISCRETE, {}),
        "map": (TEAM, MAPPING),
        "commands": (COMMANDS, {"channels": (2,)}),
    },
    "a2c": ON_POLICY | {"commnet": (TEAM, TALKING | {"central_critic": True})},
    "i2a": {
        "vectors": (DISCRETE, IMAGINING),
        "images": (IMAGES, IMAGINING | {"imagination_input": "frames"}),
        "parts": (CHOICE, IMAGINING | MEMORY | {"learner": "ppo"}),
    },
    "trpo": ON_POLICY,
    "bc": {
        **ON_POLICY,
        "vectors": (CONTINUOUS, {"validation_share": 0.5, "least_std": 1.5}),
        "parts": (PARTS, MEMORY | {"sequence_length": 4}),
    },
    "distill": ON_POLICY | {"vectors": (CONTINUOUS, {"least_std": 1.5})},
    "gail": {
        "vectors": (CONTINUOUS, {"generator": "a2c", "discriminator_penalty": 1.0}),
        "images": (IMAGES, {"generator": "ppo", "discriminator_penalty": 1.0}),
        "parts": (PARTS, MEMORY),
    },
    "acer": {"vectors": (DISCRETE, {}), "images": (IMAGES, {}), "parts": (CHOICE, MEMORY)},
    "dqn": {
        "vectors": (DISCRETE, {"prioritized": True, "n_step": 2, "target_period": 8}),
        "images": (IMAGES, {}),
        "parts": (CHOICE, {"dueling": True}),
    },
    "sac": {
        "vectors": (SQUASHED, {}),
        "images": (dataclasses.replace(IMAGES, action=BOX), {}),
        "parts": (EnvSpec(MASKED, Tuple((BOX, SQUASHED.action)), ("b",)), {"prioritized": True}),
    },
}
CASES["pqn"] = {
    "vectors": (DISCRETE, {"layer_norm": True}),
    "images": (IMAGES, {"layer_norm": True}),
    "parts": (CHOICE, MEMORY | {"dueling": True, "residual": True}),
}
CASES["td3"] = CASES["crossq"] = CASES["sac"]
BINS = {"value_bins": 11}
RAINBOW = BINS | {"dueling": True, "noisy": True, "prioritized": True, "target_period": 8}
CASES["rainbow"] = {
    "vectors": (DISCRETE, RAINBOW),
    "images": (IMAGES, RAINBOW),
    "parts": (dataclasses.replace(CHOICE, critic_keys=()), RAINBOW | {"noise_hold": 4}),
}
CASES["flashsac"] = {
    name: (spec, values | BINS | {"noise_hold": 4}) for name, (spec, values) in CASES["sac"].items()
}
for algo in ("ppo", "a2c", "trpo", "pqn", "sac", "td3", "crossq"):
    spec, values = CASES[algo]["vectors"]
    CASES[algo] = CASES[algo] | {"bins": (spec, values | BINS)}
TIERS = {(algo, "vectors"): () for algo in ALGORITHMS}  # All other cases are exhaustive.
TIERS |= {("dqn", "images"): pytest.mark.slow, ("ppo", "parts"): pytest.mark.slow}
# Floats and switches that the first case of an algorithm does not use, or that only shape a policy.
UNUSED = {"adaptive_kl", "weight_decay", "hindsight_share", "reconstruction_coef"}
UNUSED_IN = {
    "acer": {"log_std_init"},
    "i2a": {"log_std_init"},
    "dqn": {"log_std_init"},
    "rainbow": {"log_std_init"},
    "pqn": {"log_std_init"},
    "sac": {"priority_alpha", "priority_beta"},
    "td3": {"priority_alpha", "priority_beta", "log_std_init"},
    "crossq": {"priority_alpha", "priority_beta"},
    "flashsac": {"priority_alpha", "priority_beta"},
}
SIZES = {
    "a2c": {"optimizer": "rmsprop", "normalize_advantage": False},
    "trpo": {"cg_iters": 2, "vf_iters": 1, "minibatches": 1, "shared_trunk": True},
    "acer": {"replay_ratio": 0, "trust_region": False, "buffer_size": 40, "learning_starts": 64},
    "dqn": {
        "double": False,
        "dueling": True,
        "n_step": 1,
        "prioritized": False,
        "batch_size": 8,
        "target_period": 16,
        "train_freq": 8,
        "gradient_steps": 2,
        "learning_starts": 16,
    },
    "sac": {"n_step": 2, "prioritized": True, "critic_hidden": (4,), "actor_hidden": (4,)},
    "pqn": {"dueling": True, "layer_norm": False, "epochs": 1},
    "td3": {"policy_delay": 1, "residual": True},
    "crossq": {"policy_delay": 1, "layer_norm": True},
    "flashsac": {"policy_delay": 1, "value_bins": None, "actor_hidden": (4,)},
    "bc": {"gradient_steps": 1, "batch_size": 8, "normalize_obs": False},
    "i2a": {
        "learner": "ppo",
        "imagination_depth": 1,
        "imagination_input": "frames",
        "imagination_size": 3,
        "model_channels": 3,
        "model_batch_size": 8,
    },
    "gail": {
        "generator": "ppo",
        "generator_steps": 2,
        "absorbing": False,
        "discriminator_steps": 1,
        "discriminator_batch_size": 4,
        "discriminator_hidden": (3,),
        "discriminator_reward": "logit",
    },
}


def built(algo, name="vectors", **changes):
    spec, values = CASES[algo][name]
    values = (
        values | {"discriminator_batch_size": 16} | {"gradient_steps": 3 if algo == "bc" else 1}
    )
    values = {"epochs": 2, "lr": 0.01, **NORMALIZE_ALL, "center_rewards": True} | values
    return make_algorithm(spec, algo, **values | changes)


@functools.cache
def prepared(algo, name):
    return AlgorithmCheck(built(algo, name))


@pytest.fixture(
    params=[
        pytest.param((algo, name), marks=TIERS.get((algo, name), pytest.mark.exhaustive))
        for algo in ALGORITHMS
        for name in CASES[algo]
    ],
    ids="-".join,
)
def check(request):
    return prepared(*request.param)


def test_learning_needs_no_implicit_broadcasting(check):
    def update(algorithm, state):
        return algorithm.update(state, jax.random.key(0), check.rollout)

    with jax.numpy_rank_promotion("raise"):
        new, _ = jax.eval_shape(update, check.algorithm, check.state.algorithm)
    chex.assert_trees_all_equal_shapes_and_dtypes(new, check.state.algorithm)
    assert not any(x.weak_type for x in jax.tree.leaves(new))


def test_reset_steps_are_ignored_and_every_layer_learns(check):
    assert not check.rollout.valid.all()
    check.changes_the_policy()
    check.ignores_reset_steps()
    check.survives_a_rollout_of_resets()
    check.loads_its_policy()
    algorithm = check.algorithm
    states = (check.state.algorithm, check.result[0].algorithm)
    before, after = (algorithm.policy_params(x).weights for x in states)
    if not algorithm.has_critic:
        before, after = map(algorithm.actor.network.policy_weights, (before, after))
    unchanged = map(np.array_equal, jax.tree.leaves(before), jax.tree.leaves(after))
    assert not any(unchanged), "a layer has not learnt"


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_other_floats_need_no_second_trace(algo):
    usual = built(algo)
    known = known_settings(algo)
    values = fields.flatten(usual)
    halved = {name: x / 2 for name, x in values.items() if known[name].kind is float and x}
    assert len(halved) > 3
    assert jax.tree.structure(built(algo, **halved)) == jax.tree.structure(usual)
    assert jax.tree.structure(built(algo, hidden=(5,))) != jax.tree.structure(usual)


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_check_algorithm_passes(algo):
    if algo == "distill":
        untrained_policy(DISCRETE).save("teacher.safetensors")
        check_algorithm(algo, DISCRETE, teacher="teacher.safetensors")
        return
    if "expert" not in known_settings(algo):
        check_algorithm(algo)
        return
    rng = np.random.default_rng(0)
    expert = write_expert("expert.npz", rng.normal(size=(40, 3)), rng.integers(4, size=40), 10)
    check_algorithm(algo, DISCRETE, expert=expert)


@pytest.mark.slow
@pytest.mark.parametrize(
    "algo", exhaustive_but("ppo", ["ppo", "pqn", "dqn", "sac", "td3", "crossq"])
)
def test_check_algorithm_passes_with_a_categorical_head(algo):
    check_algorithm(algo, **BINS)


@pytest.mark.slow
@pytest.mark.parametrize("algo", exhaustive_but("ppo", ALGORITHMS))
def test_a_vmapped_sweep_equals_a_loop(algo):
    slow = built(algo, lr=3e-4)
    fast = built(algo, lr=3e-3, vf_lr=3e-3, gamma=0.9)
    states = [start(slow, seed) for seed in (0, 1)]
    members = [(a, s, random_rollout(a, s)) for a, s in zip((slow, fast), states, strict=True)]

    def stack(trees):
        return jax.tree.map(lambda *x: jnp.stack(x), *trees)

    looped = stack([learn(*member) for member in members])
    atol = 1e-3 if algo == "trpo" else 1e-5  # Conjugate gradient magnifies rounding.
    chex.assert_trees_all_close(jax.vmap(learn)(*stack(members)), looped, atol=atol, rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_float32_means_full_precision_in_every_product_on_an_accelerator(algo):
    def products(precision):
        algorithm = built(algo, "images", platform="gpu", precision=precision)
        state = jax.eval_shape(start, algorithm)
        rollout = jax.eval_shape(random_rollout, algorithm, state)
        lines = learn.lower(algorithm, state, rollout).as_text().splitlines()
        return [x for x in lines if "stablehlo.dot_general" in x or "stablehlo.convolution" in x]

    assert {"HIGHEST" in line for line in products("float32")} == {True}
    assert not all("HIGHEST" in line for line in products(None))


def outcome(algo, **changes):
    """The parameters of the policy after two rollouts."""
    algorithm = built(algo, **changes)
    state = initial_state(algorithm, 0)
    for _ in range(2):
        state, _ = updated(algorithm, state, prepared(algo, "vectors").rollout)
    params = algorithm.policy_params(state.algorithm)
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params)])


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_number_changes_something(algo):
    usual, values = outcome(algo), fields.flatten(built(algo))
    numbers = {name for name, x in values.items() if isinstance(x, float)}
    refused = {"log_std_init"} if algo == "td3" else set()
    unused = refused | {
        name
        for name in numbers - refused
        if np.array_equal(outcome(algo, **{name: 0.003 + values[name] / 1000}), usual)
    }
    assert unused == numbers & (UNUSED | UNUSED_IN.get(algo, set()))


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_schedule_moves_its_number(algo):
    names = [name for name in fields.flatten(built(algo)) if name.endswith(schedules.SUFFIX)]
    numbers = dict.fromkeys((name.removesuffix(schedules.SUFFIX) for name in names), 0.5)
    algorithm = built(algo, **numbers, **dict.fromkeys(names, "linear"))
    halfway = fields.flatten(schedules.applied(algorithm, jnp.int32(5), 10.0, 1))
    assert {float(halfway[name]) for name in numbers} == {0.25}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("algo", "name"), [(a, name) for a in SIZES for name in SIZES[a]])
def test_every_size_and_switch_changes_something(algo, name):
    assert not np.array_equal(outcome(algo, **{name: SIZES[algo][name]}), outcome(algo))


def test_no_size_or_switch_is_left_out():
    """Those that PPO has too are in tests/training/test_every_setting.py."""
    own = {
        name
        for algo in ALGORITHMS
        for name, x in known_settings(algo).items()
        if x.kind is not float and not name.endswith(schedules.SUFFIX)
    }
    tested = {name for changes in SIZES.values() for name in changes}
    assert own - tested - known_settings("ppo").keys() == {
        *("hindsight", "save_replay", "expert", "expert_sha256", "expert_time_limit"),
        *("max_trajectories", "clip_expert", "model_from", "noise_hold"),
        *("teacher", "teacher_sha256"),
    }
