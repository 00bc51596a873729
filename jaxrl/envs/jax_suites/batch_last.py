"""Batches a simulator's step with the envs on the last axis of every array.

`jax.vmap` puts the batch first, and a CPU uses vector instructions only along the last axis. In
rigid-body physics that axis is a vector or a quaternion, too short to gain from them. So the step's
jaxpr is evaluated here with one more axis at the end. An operation without a rule of its own is
left to `jax.vmap`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from jaxrl.core.types import PyTree
from jaxrl.runtime import jax_internals

_LONGEST_SUM = 16  # XLA vectorises a sum only along the last axis, so long ones are faster there.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}
_JOINING = ("concatenate", "stack")
_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "pow", "atan2", "max", "min", "select_n"),
    *("lt", "le", "gt", "ge", "eq", "ne", "and", "or"),
)


class _Value(NamedTuple):
    """An array, which has the batch as an extra last axis unless it is the same for all envs."""

    array: Array
    is_batched: bool = True

    def with_axis(self) -> Array:
        return self.array if self.is_batched else self.array[..., None]

    def for_all(self, shape: tuple[int, ...], size: int) -> Array:
        return jnp.broadcast_to(self.with_axis(), (*shape, size))

    def batched(self, size: int) -> Array:
        return self.array if self.is_batched else self.for_all(self.array.shape, size)


def for_cpu(function: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Returns a function that `jax.vmap` batches in the way that is faster on a CPU."""
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    if _longest_sum(program.jaxpr) > _LONGEST_SUM:
        return function
    program = jax_internals.without_dead_code(program)
    batchable = jax.custom_batching.custom_vmap(function)

    @functools.partial(jax.jit, static_argnums=(0, 1))  # All programs share this trace.
    def of_batch(size: int, are_batched: tuple[bool, ...], arrays: list[Array]) -> list[Array]:
        pairs = zip(arrays, are_batched, strict=True)
        values = [_Value(jnp.moveaxis(x, 0, -1) if batched else x, batched) for x, batched in pairs]
        return [jnp.moveaxis(x, -1, 0) for x in _results(program, values, size)]

    @batchable.def_vmap
    def rule(size: int, are_batched: PyTree, *arguments: PyTree) -> tuple[PyTree, PyTree]:
        arrays = of_batch(size, tuple(jax.tree.leaves(are_batched)), jax.tree.leaves(arguments))
        results = jax.tree.unflatten(jax.tree.structure(shapes), arrays)
        return results, jax.tree.map(lambda _: True, results)

    return batchable


def _longest_sum(jaxpr: Any) -> int:
    """Returns the most terms that any sum or matrix product adds up."""
    lengths = [_longest_sum(inner) for inner in core.subjaxprs(jaxpr)]
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            axes = equation.params["dimension_numbers"][0][0]
        elif equation.primitive.name == "reduce_sum":
            axes = equation.params["axes"]
        else:
            continue
        lengths.append(math.prod(equation.invars[0].aval.shape[axis] for axis in axes))
    return max(lengths, default=0)


def _evaluate(program: Any, arguments: Sequence[_Value], size: int) -> list[_Value]:
    jaxpr = program.jaxpr
    constants = [_Value(jnp.asarray(x), False) for x in program.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> _Value:
        dtype = getattr(variable.aval, "dtype", None)
        if isinstance(variable, core.Literal):
            return _Value(jnp.asarray(variable.val, dtype), False)
        return values[variable]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if not any(x.is_batched for x in operands):
            results = [_Value(x, False) for x in _bind(equation, *(x.array for x in operands))]
        elif equation.primitive.name in _CALLS:
            results = _evaluate(equation.params[_CALLS[equation.primitive.name]], operands, size)
        else:
            results = list(map(_Value, _apply(equation, operands, size)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _results(program: Any, arguments: Sequence[_Value], size: int) -> list[Array]:
    return [x.batched(size) for x in _evaluate(program, arguments, size)]


def _bind(equation: Any, *arrays: Array) -> list[Array]:
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def _apply(equation: Any, operands: list[_Value], size: int) -> Sequence[Array]:
    """Returns the batched results of an operation, of whose operands at least one is batched."""
    name, params = equation.primitive.name, equation.params
    shapes = [variable.aval.shape for variable in equation.outvars]
    if name in _ELEMENTWISE:
        return _bind(equation, *(x.for_all(shapes[0], size) for x in operands))
    if name in _JOINING:
        return _bind(equation, *(x.batched(size) for x in operands))
    if name == "broadcast_in_dim":
        axes = (*params["broadcast_dimensions"], len(shapes[0]))
        return [lax.broadcast_in_dim(operands[0].array, (*shapes[0], size), axes)]
    if name == "dot_general":
        left, right = (x.with_axis().astype(equation.outvars[0].aval.dtype) for x in operands)
        return [_product(left, right, params["dimension_numbers"])]
    if name == "cond" and operands[0].is_batched:
        branches = [_results(branch, operands[1:], size) for branch in params["branches"]]
        return [
            lax.select_n(operands[0].for_all(shape, size), *cases)
            for shape, *cases in zip(shapes, *branches, strict=True)
        ]
    if name == "scan":
        return _scan(equation, operands, size)
    if name == "while":
        return _while(params, operands, size)
    in_axes = [-1 if x.is_batched else None for x in operands]
    return jax.vmap(functools.partial(_bind, equation), in_axes, -1)(*(x.array for x in operands))


def _product(left: Array, right: Array, dimension_numbers: Any) -> Array:
    """Computes `lax.dot_general` by multiplying and adding, which XLA joins to other kernels."""
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    shared = len(left_summed) + len(left_batch)
    left = jnp.moveaxis(left, (*left_summed, *left_batch), range(shared))
    right = jnp.moveaxis(right, (*right_summed, *right_batch), range(shared))
    middle = left.ndim - 1
    left = jnp.expand_dims(left, range(middle, middle + right.ndim - 1 - shared))
    right = jnp.expand_dims(right, range(shared, middle))
    return (left * right).sum(range(len(left_summed)), dtype=left.dtype)


def _scan(equation: Any, operands: list[_Value], size: int) -> list[Array]:
    params = equation.params
    num_fixed, num_carried = jax_internals.scan_counts(equation)
    fixed, rows = operands[:num_fixed], operands[num_fixed + num_carried :]

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        scanned = [_Value(x, whole.is_batched) for x, whole in zip(row, rows, strict=True)]
        results = _results(params["jaxpr"], [*fixed, *map(_Value, carry), *scanned], size)
        return results[:num_carried], results[num_carried:]

    start = [x.batched(size) for x in operands[num_fixed : num_fixed + num_carried]]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, start, [x.array for x in rows], **options)
    return carry + stacked


def _while(params: dict[str, Any], operands: list[_Value], size: int) -> list[Array]:
    """Loops until every env has finished. One that finishes early keeps its values."""
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def with_condition(carry: list[Array]) -> tuple[Array, list[Array]]:
        arguments = [*operands[:first], *map(_Value, carry)]
        return _results(params["cond_jaxpr"], arguments, size)[0], carry

    def step(state: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        goes_on, carry = state
        new = _results(params["body_jaxpr"], [*operands[first:second], *map(_Value, carry)], size)
        pairs = zip(new, carry, strict=True)
        return with_condition(
            [lax.select(jnp.broadcast_to(goes_on, x.shape), x, y) for x, y in pairs]
        )

    start = with_condition([x.batched(size) for x in operands[second:]])
    return lax.while_loop(lambda state: state[0].any(), step, start)[1]
