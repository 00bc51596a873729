"""Translates a traced JAX function into ONNX nodes, one primitive at a time.

jaxrl does this itself, because jax2onnx 0.20 needs an older orbax-checkpoint than jaxrl does.
A value here is a `Tensor` of the graph, or an array if it does not depend on the inputs. Work on
arrays is done at once, so the file holds neither random keys nor the arithmetic on its weights.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Literal

from jaxrl.exporting import expansions, operators
from jaxrl.exporting.graph import Graph, NotExportableError, Tensor, widened
from jaxrl.runtime import jax_internals

# The primitives that only call a function, and the parameter that holds it.
_CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}


def translate(graph: Graph, program: Any, inputs: Sequence[Any]) -> list[Tensor]:
    """Adds a jaxpr to the graph, without the parts that its results do not depend on.

    Raises:
        NotExportableError: With the place of the operation in its `place`.
    """
    results = _evaluate(graph, jax_internals.without_dead_code(program), inputs)
    return [_in_graph(graph, x) for x in results]


def _evaluate(graph: Graph, program: Any, inputs: Sequence[Any], expanded: str = "") -> list[Any]:
    """Translates a jaxpr, which may be the expansion of the primitive named `expanded`."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = map(jnp.asarray, getattr(program, "consts", ()))
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            return jnp.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
        return values[variable]

    for equation in (x for x in jaxpr.eqns if x.outvars):  # A debug print has no results.
        try:
            results = _apply(graph, equation, list(map(read, equation.invars)), expanded)
        except NotExportableError as error:
            error.place = _place_of(equation)  # The outermost call is in the network's own code.
            raise
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(graph: Graph, equation: Any, operands: list[Any], expanded: str) -> list[Any]:
    primitive = equation.primitive
    params = equation.params
    if primitive.name in _CALLS:
        return _evaluate(graph, params[_CALLS[primitive.name]], operands, expanded)
    if primitive.name == "scan":
        return _unroll(graph, equation, operands)
    if primitive.name == "cond" and not isinstance(operands[0], Tensor):
        return _evaluate(graph, params["branches"][int(operands[0])], operands[1:])

    shapes = [variable.aval for variable in equation.outvars]
    has_batch = any(jax.export.is_symbolic_dim(size) for x in shapes for size in x.shape)
    if not has_batch and not any(isinstance(x, Tensor) for x in operands):
        results = primitive.bind(*operands, **params)
        return results if primitive.multiple_results else [results]
    expansion = primitive.name != expanded and expansions.find(primitive.name, operands)
    if expansion:
        inputs = [_shape_to_expand(variable.aval) for variable in equation.invars]
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in (*inputs, *shapes))):
            program = jax.make_jaxpr(functools.partial(expansion, **params))(*inputs)
            (result,) = _evaluate(graph, program, operands, primitive.name)
        names = [_in_graph(graph, result).name]
    else:
        names = _by_rule(graph, equation, operands)
    if jnp.issubdtype(shapes[0].dtype, jnp.floating):
        names = [graph.rounded(name, x.dtype) for name, x in zip(names, shapes, strict=True)]
    return [Tensor(n, x.shape, widened(x.dtype)) for n, x in zip(names, shapes, strict=True)]


def _shape_to_expand(x: Any) -> jax.ShapeDtypeStruct:
    """Widens a narrow float to float32 for an expansion, so that only its result is rounded."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return jax.ShapeDtypeStruct(x.shape, widened(x.dtype) if is_float else x.dtype)


def _by_rule(graph: Graph, equation: Any, operands: list[Any]) -> list[str]:
    primitive = equation.primitive.name
    if primitive not in operators.RULES:
        raise NotExportableError(f"the operation {primitive}")
    out = equation.outvars[0].aval
    tensors = (_in_graph(graph, x) for x in operands)
    names = operators.RULES[primitive](graph, *tensors, out=out, **equation.params)
    if not isinstance(names, str):
        return names
    can_overflow = primitive in operators.OVERFLOWING and jnp.issubdtype(out.dtype, jnp.integer)
    return [graph.rounded(names, out.dtype) if can_overflow else names]


def _unroll(graph: Graph, equation: Any, operands: list[Any]) -> list[Any]:
    """Writes a scan out step by step."""
    params = equation.params
    num_fixed, num_carried = jax_internals.scan_counts(equation)
    fixed = operands[:num_fixed]
    carry = operands[num_fixed : num_fixed + num_carried]
    rows = [_rows(graph, x) for x in operands[num_fixed + num_carried :]]
    outputs = {}
    for t in sorted(range(params["length"]), reverse=params["reverse"]):
        results = _evaluate(graph, params["jaxpr"], [*fixed, *carry, *(x[t] for x in rows)])
        carry = results[:num_carried]
        outputs[t] = [_in_graph(graph, x) for x in results[num_carried:]]
    stacked = []
    for parts in zip(*(outputs[t] for t in sorted(outputs)), strict=True):
        name = operators.RULES["stack"](graph, *parts, axis=0)
        stacked.append(Tensor(str(name), (len(parts), *parts[0].shape), parts[0].dtype))
    return carry + stacked


def _rows(graph: Graph, x: Any) -> list[Any]:
    if not isinstance(x, Tensor):
        return list(x)
    names = operators.RULES["unstack"](graph, x, axis=0)
    return [Tensor(name, x.shape[1:], x.dtype) for name in names]


def _in_graph(graph: Graph, x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    dtype = widened(x.dtype)
    return Tensor(graph.constant(x, dtype), x.shape, dtype)


def _place_of(equation: Any) -> str:
    """Returns the path of the Flax module that holds an operation, and its file and line."""
    module = re.sub(r"vmap\(|\)", "", str(equation.source_info.name_stack)).strip("/")
    return f"{module or 'the actor'}, at {source_info_util.summarize(equation.source_info)}"
