"""Gradient steps and their learning rate."""

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl.config import schedules
from jaxrl.config.fields import Condition, pytree, setting
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError

_ADAPTIVE = Condition("lr_schedule = 'adaptive'", lambda s: s["lr_schedule"] == "adaptive")
_MANY_WEIGHTS = 100_000
_ADAMW = Condition("optimizer = 'adamw'", lambda s: s["optimizer"] == "adamw")


class OptimizerState(NamedTuple):
    moments: PyTree
    lr_scale: Array  # what the adaptive schedule has made of `lr`


@pytree
@dataclass(frozen=True)
class Optimizer:
    """An update rule with its learning rate."""

    title = "Optimiser"
    optimizer: Literal["adam", "adamw", "rmsprop"] = setting("adam", "the update rule")
    lr: float = setting(3e-4, "learning rate", gt=0)
    lr_schedule: str = setting(
        "constant",
        f"how lr changes: {schedules.FORMS}; or in PPO adaptive, which follows adaptive_kl",
        parser=functools.partial(schedules.read, others=("adaptive",)),
        metavar="SCHEDULE",
    )
    adaptive_kl: float = setting(
        0.01,
        "the KL divergence from the acting policy that the adaptive schedule aims at",
        gt=0,
        needs=_ADAPTIVE,
    )
    adaptive_kl_schedule: str = schedules.of("adaptive_kl", _ADAPTIVE)
    optimizer_eps: float = setting(1e-5, "added to the optimiser's denominator", gt=0)
    weight_decay: float = setting(0.01, "AdamW's decay", ge=0, needs=_ADAMW)
    weight_decay_schedule: str = schedules.of("weight_decay", _ADAMW)
    max_grad_norm: float | None = setting(0.5, "clip gradients to this norm, or none", gt=0)
    max_grad_norm_schedule: str = schedules.of("max_grad_norm")

    def refuse_adaptive(self) -> None:
        """For algorithms that measure no KL divergence between their gradient steps."""
        if self.lr_schedule == "adaptive":
            raise UsageError(
                "lr_schedule = 'adaptive' follows the KL divergence between PPO's epochs. Use "
                "constant, linear or cosine."
            )

    def init(self, params: PyTree, small_batches: bool = False) -> OptimizerState:
        """`small_batches` says that a step's own cost counts. `step` must be told the same."""
        moments = self._direction(params, small_batches).init(params)
        return OptimizerState(moments, jnp.ones((), jnp.float32))

    def rate(self, state: OptimizerState) -> Array:
        return self.lr * state.lr_scale

    def step(
        self, params: PyTree, state: OptimizerState, grads: PyTree, small_batches: bool = False
    ) -> tuple[PyTree, OptimizerState]:
        rule = self._direction(params, small_batches)
        direction, moments = rule.update(grads, state.moments, params)
        rate = self.rate(state)
        params = jax.tree.map(lambda p, d: p - rate * d, params, direction)
        return params, state._replace(moments=moments)

    def adapt(self, state: OptimizerState, kl: Any, measured: Array) -> OptimizerState:
        """Lets the adaptive schedule answer the KL divergence of the latest steps, if any."""
        if self.lr_schedule != "adaptive":
            return state
        adapted = schedules.adapt_to_kl(state.lr_scale, kl, self.adaptive_kl)
        return state._replace(lr_scale=jnp.where(measured, adapted, state.lr_scale))

    def _direction(self, params: PyTree, small_batches: bool) -> optax.GradientTransformation:
        clip = decay = optax.identity()
        if self.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
        if self.optimizer == "rmsprop":
            rule = optax.scale_by_rms(decay=0.99, eps=self.optimizer_eps, initial_scale=1.0)
        else:
            rule = optax.scale_by_adam(eps=self.optimizer_eps)
        if self.optimizer == "adamw":
            decay = optax.add_decayed_weights(self.weight_decay)
        # One long vector takes a few kernels, and a tree a few for each leaf. But the vector takes
        # two more passes over the weights.
        chain, size = optax.chain(clip, rule, decay), sum(x.size for x in jax.tree.leaves(params))
        return chain if small_batches and size > _MANY_WEIGHTS else optax.flatten(chain)
