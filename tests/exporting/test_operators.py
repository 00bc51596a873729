"""The layers that users' own modules are made of give the same numbers in ONNX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from jaxrl.exporting import translation
from jaxrl.exporting.graph import Graph, Tensor

SHAPE = (4, 6, 4)


def layer(module, prepare=lambda x: x[None]):
    def apply(x):
        with jax.ensure_compile_time_eval():
            variables = module.init(jax.random.key(0), prepare(jnp.zeros(SHAPE)))
        return module.apply(variables, prepare(x))

    return apply


def index(x):
    return x[0, 0].argmax()


CASES = {
    "activations": lambda x: [f(x) for f in (nn.gelu, nn.elu, nn.silu, nn.softplus, nn.softmax)],
    "exact gelu": lambda x: nn.gelu(x, approximate=False),
    "logic": lambda x: jnp.where(x > 0, x < 1, ~(x != x[0])).any(0) ^ jnp.isfinite(x).all(0),
    "integers": lambda x: jnp.divmod((9 * x).round().astype(int), 4),
    "reductions": lambda x: [x.prod(0), x.min((0, 2)), x.argmin(1), x.cumsum(1), x.var()],
    "shapes": lambda x: [jnp.tile(x[::-1, 1::2], 2), jnp.pad(x, 1), *jnp.split(x, [1], 1)],
    "stacks": lambda x: [jnp.stack(jnp.unstack(x, axis=1)[::2], -1), x.reshape(-1, order="F")],
    "indexing": lambda x: [x[:, index(x)], x[np.array([2, 0]), :, x[:2, 0].argmax(-1)]],
    "windows": lambda x: lax.dynamic_slice(x, (index(x), 1, 0), (2, 3, 4)),
    "along an axis": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1),
    "a table": lambda x: jnp.arange(12.0).reshape(4, 3)[x.argmax(-1)],
    "branches": lambda x: lax.switch(index(x), [jnp.sin, jnp.cos, jnp.square], x),
    "scan": lambda x: lax.scan(lambda c, y: (c * x[0] + y, c), x[1], x, reverse=True),
    "pooling": lambda x: [
        nn.max_pool(x[None], (3, 3), (2, 2), "SAME"),
        nn.avg_pool(x[None], (2, 3), (2, 1)),
    ],
    "convolution": layer(nn.Conv(6, (3, 2), 2, kernel_dilation=(1, 2), feature_group_count=2)),
    "attention": layer(nn.MultiHeadDotProductAttention(2), lambda x: x),
    "norms": layer(nn.Sequential([nn.LayerNorm(), nn.GroupNorm(2), nn.RMSNorm()])),
    "remat": layer(nn.remat(nn.Dense)(3)),
}


@pytest.mark.parametrize("function", CASES.values(), ids=CASES)
def test_a_function_gives_the_same_in_onnx(function):
    (batch,) = jax.export.symbolic_shape("batch")
    mapped = jax.vmap(lambda x: jax.tree.leaves(function(x)))
    program = jax.make_jaxpr(mapped)(jax.ShapeDtypeStruct((batch, *SHAPE), np.float32))
    graph = Graph(batch)
    given = Tensor(graph.add_input("x", SHAPE, np.float32), (batch, *SHAPE), np.dtype(np.float32))
    for number, result in enumerate(translation.translate(graph, program, [given])):
        graph.add_output(f"y{number}", result.shape[1:], result.dtype, result.name)
    session = onnxruntime.InferenceSession(graph.model().SerializeToString())
    x = np.random.default_rng(0).normal(size=(5, *SHAPE)).astype(np.float32)
    for found, expected in zip(session.run(None, {"x": x}), jax.jit(mapped)(x), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-4)
