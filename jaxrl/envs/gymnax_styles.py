"""One step of a gymnax env, in whichever style it was written, without a reset."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import PyTree
from jaxrl.envs import gymnax_limits
from jaxrl.errors import UsageError

_LIMIT = "max_steps_in_episode"
_SAYS_TRUNCATED = ("truncated", "truncation", "TimeLimit.truncated")  # keys of the info


class Moved(NamedTuple):
    obs: PyTree
    state: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    info: dict[str, Any]


def reset(env: Any, key: Array, params: Any) -> tuple[PyTree, PyTree]:
    obs, state = (env.reset_env if _has_parts(env) else env.reset)(key, params)
    return obs, state


def step(env: Any, key: Array, state: PyTree, action: PyTree, params: Any) -> Moved:
    """Before gymnax 1.0, one flag stood for both kinds of end.

    The same step with a later time limit tells them apart, and gives the final observation.
    """
    method = "step_env" if _has_parts(env) else "step"
    result = getattr(env, method)(key, state, action, params)
    if len(result) == 6:
        moved = Moved(*result)
        return moved._replace(obs=moved.info.get("final_observation", moved.obs))
    if len(result) != 5:
        raise UsageError(f"a gymnax env's step must return five or six values, not {len(result)}.")
    obs, after, reward, done, info = result
    if _owner(env, "step_env").__module__.startswith("gymnax.environments.") and _has_parts(env):
        return Moved(obs, after, reward, done, env.is_truncated(after, params), info)

    terminated = done = jnp.asarray(done, bool)
    if gymnax_limits.found(env) or gymnax_limits.found(params):
        longer, its_params = map(gymnax_limits.postponed, (env, params))
        later, _, _, ended, _ = getattr(longer, method)(key, state, action, its_params)
        terminated = done & jnp.asarray(ended, bool)
        if not _has_parts(env):
            obs = jax.tree.map(lambda a, b: jnp.where(done & ~terminated, a, b), later, obs)
    elif flags := [info[name] for name in _SAYS_TRUNCATED if name in info]:
        terminated = done & ~jnp.asarray(flags[0], bool)
    truncated = done & ~terminated
    if _has_parts(env) and _is_truncated_by_gymnax(env, after, params):
        truncated |= env.is_truncated(after, params)
    return Moved(obs, after, reward, terminated, truncated, info)


def _has_parts(env: Any) -> bool:
    """Whether `step` only adds a reset to `step_env`. A wrapper's does more."""
    parts, whole = _owner(env, "step_env"), _owner(env, "step")
    return parts is not whole and parts is not object and issubclass(parts, whole)


def _is_truncated_by_gymnax(env: Any, state: PyTree, params: Any) -> bool:
    if not _is_inherited(env, "is_truncated"):
        return True
    is_old = _is_inherited(env, "is_terminated") and not _is_inherited(env, "is_terminal")
    can = hasattr(env, "is_truncated") and hasattr(state, "time") and hasattr(params, _LIMIT)
    return can and not is_old


def _is_inherited(env: Any, name: str) -> bool:
    return _owner(env, name).__module__ in ("builtins", "gymnax.environments.environment")


def _owner(env: Any, name: str) -> type:
    return next((cls for cls in type(env).__mro__ if name in vars(cls)), object)
