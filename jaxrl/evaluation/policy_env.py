"""Builds a policy's env as a Gymnasium env, for a loop of the user's own."""

import contextlib
import dataclasses
from typing import Any, Literal

from jaxrl.config import fields
from jaxrl.core.env import HostEnv
from jaxrl.core.keys import Purpose
from jaxrl.envs import lookup, params
from jaxrl.envs.env_settings import STACKS_ITSELF, EnvId, EnvSettings
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import UsageError
from jaxrl.evaluation.setup import PlaySettings, Source, find_env, open_policy
from jaxrl.policy.policy import algorithm_of
from jaxrl.runtime import hardware
from jaxrl.spaces.env_spec import EnvSpec

_OF_A_LOOP = ("seed", "stochastic", "max_steps", "env_loop", "workers")


def make_env(
    policy: Source,
    env: Any = None,
    *,
    render_mode: Literal["rgb_array"] | None = None,
    **options: Any,
) -> Any:
    """Returns the env in which `jaxrl eval` would run a policy, as one `gymnasium.Env`.

    It has the run's options, wrappers, time limit and Atari preprocessing, and raw rewards. Its
    observations are what `Policy.act`, `Policy.step` and an exported file take. So it leaves out
    what those do themselves: `greyscale`, `resize`, `frame_stack` and `action_repeat`.

    Args:
        policy: A `Policy`, a `Run`, a run's folder or a policy file.
        env: An env in any form that `train` takes. By default it is the one that it trained on.
        render_mode: "rgb_array" makes `render` return pictures.
        **options: The flags of `jaxrl eval` that choose the policy and the env, such as `member`,
            `backend`, `env_kwargs` and `trust`.

    Returns:
        The env, which the caller closes.
    """
    if render_mode not in (None, "rgb_array"):
        raise UsageError(f"render_mode = {render_mode!r}: it must be 'rgb_array' or None.")
    declarations = {
        name: x for name, x in fields.declared(PlaySettings).items() if name not in _OF_A_LOOP
    }
    values = fields.parse(declarations, options)
    hardware.prepare(deterministic=True)
    resources = EnvResources(0, Purpose.EVALUATE, render=bool(render_mode))
    opened = open_policy(policy, values, say=lambda _: None)
    env_id, settings = find_env(opened, env, values, num_envs=1)
    resources.skip_ranks(values.get("first_rank", 0))
    with contextlib.ExitStack() as stack:
        stack.callback(resources.close)
        made = lookup.make(env_id, _without_the_policys_part(env_id, settings), resources)
        mismatch = _raw(made.spec).mismatch(_raw(algorithm_of(opened).context.spec), str(env_id))
        if mismatch:
            raise UsageError(mismatch)
        from jaxrl.envs.as_gymnasium import AsGymnasium  # It imports Gymnasium.

        result = made.as_gymnasium() if isinstance(made, HostEnv) else None
        if result is None:
            result = AsGymnasium(made, resources, params.fixed(made, settings.env_params))
        stack.pop_all()
    return result


def _without_the_policys_part(env_id: EnvId, settings: EnvSettings) -> EnvSettings:
    view = settings.view
    frames = view.frame_stack if env_id.family in STACKS_ITSELF else None
    return dataclasses.replace(
        settings,
        view=dataclasses.replace(
            view, frame_stack=frames, resize=None, greyscale=False, action_repeat=1
        ),
        time_limit=settings.time_limit and settings.time_limit * view.action_repeat,
        workers=0,
    )


def _raw(spec: EnvSpec) -> EnvSpec:
    return dataclasses.replace(spec, observation=spec.preprocessor.raw, preprocessing=None)
