"""Measures the return of a policy that acts at random."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl import spaces
from jaxrl.config import fields, trust
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.core import keys
from jaxrl.core.keys import Purpose
from jaxrl.core.timestep import TimeStep
from jaxrl.core.types import PyTree
from jaxrl.envs import lookup, params
from jaxrl.envs.env_settings import EnvSettings
from jaxrl.errors import UsageError
from jaxrl.evaluation.setup import PlaySettings, open_resources
from jaxrl.networks.heads import PolicyHead
from jaxrl.planning.run_settings import EPISODE_CAP, MAX_EVAL_ENVS
from jaxrl.rollout.episodes import EvalRunner, run_episodes
from jaxrl.runtime import hardware
from jaxrl.spaces import Box, StructuredAction
from jaxrl.spaces.env_spec import EnvSpec
from jaxrl.spaces.preprocessing import MASK

EPISODES = 128


def mean_return(config: Values, is_trusted: bool) -> float:
    """Returns a random policy's mean return in the env on which a run is evaluated.

    Args:
        config: The run's settings, with its env.
        is_trusted: Whether it may build an env of the user's own, which could be a real robot.

    Raises:
        UsageError: If the env cannot be built, or needs trust.
    """
    values: Values = {name: config[name] for name in fields.declared(EnvSettings) if name in config}
    values |= {name: config.get(name, {}) for name in trust.OPTIONS}
    values |= {"env": ObjectRef(config["env"]), "env_threads": None, "env_loop": None}
    if not is_trusted:
        trust.check("its run", values, offers_trust=False)
    hardware.prepare(deterministic=True)
    found = lookup.choose(values["env"], {n: x for n, x in values.items() if x is not None})
    if found.family == "custom" and not is_trusted:
        raise UsageError("it is an env of your own.")
    of_run: EnvSettings = fields.build(EnvSettings, values | {"backend": found.backend})
    num_envs = 1 if of_run.may_open_once(found) else MAX_EVAL_ENVS
    settings = of_run.for_evaluation(
        num_envs, values["eval_env_kwargs"], values["eval_reset_options"]
    )
    with open_resources(fields.build(PlaySettings, {}), lambda _: None) as resources:
        env = lookup.make(found, settings, resources)

        def act(_: PyTree, key: Array, carry: PyTree, step: TimeStep) -> Any:
            return random_action(env.spec, key, step.obs), carry, ()

        fixed = params.fixed(env, settings.env_params | config.get("eval_env_params", {}))
        results = run_episodes(
            EvalRunner(env, act, (), (), num_envs=num_envs, env_params=fixed),
            (),
            keys.derived(keys.roots([0]), Purpose.EVALUATE),
            episodes=EPISODES,
            max_steps=config.get("eval_max_steps", EPISODE_CAP),
        )
    if results.errors:
        raise UsageError(f"{results.errors[0]}.")
    return float(results.returns.mean())


def random_action(spec: EnvSpec, key: Array, obs: PyTree) -> PyTree:
    """Draws one env's action uniformly from those allowed. An unbounded part is normal."""
    players = math.prod(spec.agent_shape)
    leaves = spaces.leaves(spec.action)
    masks = [x.reshape(players, -1) != 0 for x in jax.tree.leaves(obs[MASK] if spec.mask else ())]
    mask = jnp.hstack(masks) if masks else None
    masked = spec.action.order[:1] if isinstance(spec.action, StructuredAction) else leaves
    parts = []
    for (path, leaf), part_key in zip(
        leaves.items(), jax.random.split(key, len(leaves)), strict=True
    ):
        shape = (*spec.agent_shape, *leaf.shape)
        if not isinstance(leaf, Box):
            size, allowed = sum(leaf.counts), None
            if mask is not None and path in masked:
                allowed, mask = mask[:, :size], mask[:, size:]
            head = PolicyHead(leaf, 0, projects=False)
            uniform: Any = head.apply({}, np.zeros((players, size), np.float32), allowed)
            parts.append(uniform.sample(part_key).reshape(shape))
        elif leaf.is_bounded:
            action = jax.random.uniform(part_key, shape, leaf.dtype, *leaf.bounds(shape))
            parts.append(spaces.from_env(leaf, action))
        else:
            parts.append(jax.random.normal(part_key, shape))
    return spaces.assemble(spec.action, parts)
