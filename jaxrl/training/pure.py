"""A whole training run as one pure function, for callers to `jit` and `vmap`."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.collect import scores
from jaxrl.errors import UsageError
from jaxrl.runs.policy import Policy
from jaxrl.settings import declared, parse
from jaxrl.training import hardware, warm_start
from jaxrl.training.iteration import Training
from jaxrl.training.loops import DeviceProgram
from jaxrl.training.plan import known_settings, make_plan
from jaxrl.training.settings import RunSettings
from jaxrl.types import DeviceEnv, with_expert
from jaxrl.workers.fleet import Fleet

_POINTS = 100


class Trained(NamedTuple):
    """The result of `make_train`'s function. A return is NaN while no episode has ended."""

    policy: Policy  # the last finite one
    mean_return: Array  # over the latest 100 or more episodes
    curve: Array  # `mean_return` at up to 100 evenly spaced points
    diverged: Array


def make_train(
    agent: str, env: Any, steps: int | float | str | None = None, **settings: Any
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
    algo = str(agent).lower()
    given = settings if steps is None else {**settings, "steps": steps}
    given = parse(known_settings(algo), given)
    hardware.prepare(given.get("deterministic", True))
    with contextlib.closing(Fleet(0)) as fleet:
        plan = make_plan(algo, env, given, fleet)
    if not isinstance(plan.env, DeviceEnv):
        raise UsageError(
            f"{plan.env_id} steps on the host, so it needs jaxrl.train, not make_train."
        )
    program, changes = DeviceProgram(plan.env), warm_start.changes(plan.agent, plan.config.settings)
    points = min(_POINTS, plan.iterations)
    edges = np.array([plan.iterations * i // points for i in range(points + 1)], np.int32)

    @jax.jit
    def train(key: Array) -> Trained:
        agent = with_expert(plan.agent, jax.tree.map(jnp.asarray, plan.agent.job.expert))

        def chunk(state: Training, bounds: Array) -> tuple[Training, Array]:
            state = program.chunk(agent, key, state, bounds)
            return state, scores.recent_mean(state.report.recent)

        bounds = jnp.stack([edges[:-1], edges[1:]], axis=1)
        state = program.init(agent, key)
        for change in changes:
            params = change(state.params)
            state = state._replace(agent=plan.agent.adopt(state.agent, params), params=params)
        state, curve = jax.lax.scan(chunk, state, bounds)
        policy = plan.policy(state.params)
        return Trained(policy, curve[-1], curve, state.report.fault[0] >= 0)

    return train
