"""A whole training run as one pure function, for callers to `jit` and `vmap`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.config.fields import declared, parse
from jaxrl.core.context import with_expert
from jaxrl.core.env import DeviceEnv
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import UsageError
from jaxrl.policy.policy import Policy
from jaxrl.rollout import episode_stats
from jaxrl.runtime import hardware
from jaxrl.training import warm_start
from jaxrl.training.loops import DeviceProgram
from jaxrl.training.resolve import known_settings, resolve_config
from jaxrl.training.run_settings import RunSettings
from jaxrl.training.step import TrainState

_POINTS = 100


class Trained(NamedTuple):
    """The result of `make_train`'s function. A return is NaN while no episode has ended."""

    policy: Policy  # the last finite one
    mean_return: Array  # over the latest 100 or more episodes
    curve: Array  # `mean_return` at up to 100 evenly spaced points
    diverged: Array


def make_train(
    algorithm: str, env: Any, steps: int | float | str | None = None, **settings: Any
) -> Callable[[Array], Trained]:
    """A pure function from a key to a trained policy, for an env that runs on the device.

    `agent` names the algorithm, and `settings` override the env's preset. Those that are floats,
    such as `lr`, may be traced. It shows no progress and writes no run folder.
    """
    if idle := sorted(settings.keys() & {*declared(RunSettings), "log_info"} - {"deterministic"}):
        raise UsageError(
            f"{', '.join(idle)} would have no effect: make_train writes nothing, "
            "takes a key in place of a seed, and leaves populations, devices and evaluation to its "
            "caller."
        )
    algo = str(algorithm).lower()
    given = settings if steps is None else {**settings, "steps": steps}
    given = parse(known_settings(algo), given)
    hardware.prepare(given.get("deterministic", True))
    with contextlib.closing(EnvResources(0)) as env_resources:
        experiment = resolve_config(algo, env, given, env_resources)
    if not isinstance(experiment.env, DeviceEnv):
        raise UsageError(
            f"{experiment.env_id} steps on the host, so it needs jaxrl.train, not make_train."
        )
    program, changes = (
        DeviceProgram(experiment.env),
        warm_start.changes(experiment.algorithm, experiment.config.settings),
    )
    points = min(_POINTS, experiment.iterations)
    edges = np.array([experiment.iterations * i // points for i in range(points + 1)], np.int32)

    @jax.jit
    def train(key: Array) -> Trained:
        algorithm = with_expert(
            experiment.algorithm, jax.tree.map(jnp.asarray, experiment.algorithm.context.expert)
        )

        def chunk(state: TrainState, bounds: Array) -> tuple[TrainState, Array]:
            state = program.chunk(algorithm, key, state, bounds)
            return state, episode_stats.recent_mean(state.stats.recent)

        bounds = jnp.stack([edges[:-1], edges[1:]], axis=1)
        state = program.init(algorithm, key)
        for change in changes:
            params = change(state.params)
            state = state._replace(
                algorithm=experiment.algorithm.load_params(state.algorithm, params), params=params
            )
        state, curve = jax.lax.scan(chunk, state, bounds)
        policy = experiment.policy(state.params)
        return Trained(policy, curve[-1], curve, state.stats.status[0] >= 0)

    return train
