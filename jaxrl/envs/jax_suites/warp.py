"""Runs a Playground env on MuJoCo Warp, in such a way that each env of a batch can reset alone."""

from typing import Any

import jax
import warp
from jax import Array
from mujoco import mjx
from mujoco.mjx.third_party.mujoco_warp import OverflowType
from mujoco_playground import wrapper

_CAPACITIES = ("naconmax", "naccdmax", "njmax")


def quieten(env: Any) -> None:
    """Keeps Warp from printing each kernel that it loads, and each solve that it cuts short.

    Playground allows the solver few iterations on purpose. Warp still warns of lost contacts.
    """
    warp.config.log_level = warp.LOG_WARNING
    warned = env.mjx_model.opt._impl.warn_overflow
    warned &= ~int(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS)
    env.unwrapped._mjx_model = env.mjx_model.tree_replace({"opt._impl.warn_overflow": warned})


class OnWarp(wrapper.Wrapper):  # type: ignore[misc]  # Playground has no types.
    """Leaves Warp's working arrays out of the env's state, and gives each step new ones.

    Some of those arrays hold the contacts of all envs together, so no part of them belongs to one
    env. A step fills them before it reads them. All that lasts is in MuJoCo's public fields.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        shapes = jax.eval_shape(env.reset, jax.random.PRNGKey(0)).data._impl
        capacities = {name: getattr(shapes, name) for name in _CAPACITIES}
        self._working_arrays = mjx.make_data(env.mj_model, impl="warp", **capacities)._impl

    def reset(self, rng: Array) -> Any:
        return _with_working_arrays(self.env.reset(rng), None)

    def step(self, state: Any, action: Array) -> Any:
        state = _with_working_arrays(state, self._working_arrays)
        return _with_working_arrays(self.env.step(state, action), None)


def _with_working_arrays(state: Any, arrays: Any) -> Any:
    return state.replace(data=state.data.replace(_impl=arrays))
