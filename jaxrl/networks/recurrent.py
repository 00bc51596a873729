"""Recurrent cores. Acting and learning run the same code, over one step or over many."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.core.types import PyTree
from jaxrl.networks.dense import Dense, kernel_gradient
from jaxrl.networks.initializers import orthogonal

Carry = tuple[Array, ...]  # the output comes first
# From its own weights, the carry, and what the input and the last output add to the gates.
Cell = Callable[[PyTree, Carry, Array, Array], Carry]


def _lstm(_: PyTree, carry: Carry, given: Array, recalled: Array) -> Carry:
    """Hochreiter and Schmidhuber 1997, with a forget gate."""
    cell, shown = _gate(carry[1], given + recalled)
    return shown * jnp.tanh(cell), cell


def _ln_lstm(weights: PyTree, carry: Carry, given: Array, recalled: Array) -> Carry:
    """Ba, Kiros and Hinton 2016, eq. 20 to 22."""
    scales = weights["given"][None], weights["recalled"][None]
    gates = _standard(given) * scales[0] + _standard(recalled) * scales[1] + weights["bias"][None]
    cell, shown = _gate(carry[1], gates)
    return shown * jnp.tanh(_standard(cell) * weights["cell"][None]), cell


def gru(_: PyTree, carry: Carry, given: Array, recalled: Array) -> Carry:
    """Cho et al. 2014, with the reset gate after the product."""
    x, h = jnp.split(given, 3, -1), jnp.split(recalled, 3, -1)
    keep = nn.sigmoid(x[0] + h[0] + 1)  # it starts by remembering
    return (keep * carry[0] + (1 - keep) * jnp.tanh(x[2] + nn.sigmoid(x[1] + h[1]) * h[2]),)


def _gate(cell: Array, gates: Array) -> tuple[Array, Array]:
    write, keep, show, new = jnp.split(gates, 4, -1)
    return nn.sigmoid(keep + 1) * cell + nn.sigmoid(write) * jnp.tanh(new), nn.sigmoid(show)


def _standard(x: Array) -> Array:
    x = x - x.mean(-1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-5)


# Each one's step, gates, and arrays in the carry.
_CELLS: dict[str, tuple[Cell, int, int]] = {
    "lstm": (_lstm, 4, 2),
    "ln-lstm": (_ln_lstm, 4, 2),
    "gru": (gru, 3, 1),
}


def initial_carry(kind: str, size: int) -> Carry:
    return (jnp.zeros(size, jnp.float32),) * _CELLS[kind][2]


def over_time(
    step: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    fresh: PyTree,
    carry: PyTree,
    xs: PyTree,
    first: Array,
) -> tuple[PyTree, PyTree]:
    """Scans `[L, B]` rows. The carry is `fresh` again on each `first` row of an episode."""

    def one(carry: PyTree, row: tuple[PyTree, Array]) -> tuple[PyTree, PyTree]:
        def cleared(start: Array, x: Array) -> Array:
            return jnp.where(jnp.expand_dims(row[1], range(1, x.ndim)), start[None], x)

        return step(jax.tree.map(cleared, fresh, carry), row[0])

    if len(first) > 1:
        return jax.lax.scan(one, carry, (xs, first))
    carry, ys = one(carry, jax.tree.map(lambda x: x[0], (xs, first)))
    return carry, jax.tree.map(lambda y: y[None], ys)


def by_time(tree: PyTree, first: Array) -> PyTree:
    """`[B * L, ...] -> [L, B, ...]`, for a `first` that is `[B, L]`."""
    return jax.tree.map(lambda x: x.reshape(*first.shape, *x.shape[1:]).swapaxes(0, 1), tree)


def by_sequence(tree: PyTree) -> PyTree:
    """The inverse of `by_time`."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), tree)


class Core(nn.Module):
    """Takes a carry `[B]`, rows `[B * L]` and `first`, `[B, L]`. Returns a carry and rows."""

    kind: str
    size: int
    own_gradient: bool

    @nn.compact
    def __call__(self, carry: Carry, x: Array, first: Array) -> tuple[Carry, Array]:
        cell, gates, _ = _CELLS[self.kind]
        width, weights = gates * self.size, {}
        given = Dense(width, 1.0, name="input")(x)  # of all steps at once
        kernel = self.param("kernel", orthogonal(1.0), (self.size, width), "float32")
        if self.kind == "ln-lstm":
            for name, size in (("given", width), ("recalled", width), ("cell", self.size)):
                weights[name] = self.param(f"{name}_scale", nn.initializers.ones, (size,))
            weights["bias"] = self.param("bias", nn.initializers.zeros, (width,))
        unroll = _unroll_for_gradient if self.own_gradient else _unroll
        carry, outputs = unroll(cell, kernel, first.T, weights, carry, by_time(given, first))
        return carry, by_sequence(outputs)


def _probed(
    cell: Cell, kernel: Array, first: Array, probe: Array | None, *learnt: Any
) -> tuple[tuple[Carry, Array], Array]:
    """`probe` is added to each product with `kernel`. Also returns their left sides."""
    weights, carry, given = learnt

    def step(carry: Carry, row: tuple[Array, Array | None]) -> tuple[Carry, tuple[Array, Array]]:
        recalled = carry[0] @ kernel
        after = cell(weights, carry, row[0], recalled if row[1] is None else recalled + row[1])
        return after, (after[0], carry[0])

    fresh = tuple(jnp.zeros_like(x[0]) for x in carry)
    carry, (outputs, before) = over_time(step, fresh, carry, (given, probe), first)
    return (carry, outputs), before


def _unroll(
    cell: Cell, kernel: Array, first: Array, weights: PyTree, carry: Carry, given: Array
) -> tuple[Carry, Array]:
    return _probed(cell, kernel, first, None, weights, carry, given)[0]


# JAX would add up the kernel's gradient step by step, and pass over all of it each time. This
# form keeps the gradient of each step's product, and makes one large product of them at the end.
_unroll_for_gradient = jax.custom_vjp(_unroll, nondiff_argnums=(0,))


def _forward(cell: Cell, kernel: Array, first: Array, *learnt: Any) -> tuple[Any, Any]:
    function = functools.partial(_probed, cell, kernel, first)
    result, *saved = jax.vjp(function, jnp.zeros_like(learnt[-1]), *learnt, has_aux=True)
    return result, saved


def _backward(_: Cell, saved: Any, of_result: Any) -> tuple[Any, ...]:
    pull_back, before = saved
    of_products, *of_learnt = pull_back(of_result)
    sides = (by_sequence(x) for x in (before, of_products))
    return kernel_gradient(*sides), None, *of_learnt


_unroll_for_gradient.defvjp(_forward, _backward)
