"""Batching on the last axis gives what a loop over the envs gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxrl.envs.jax_suites import batch_last

MATRIX = np.arange(12, dtype="float32").reshape(3, 4) / 10


def products(x, y):
    outer = jnp.einsum("ij,ik->ikj", x, x[:, :2])
    return x.T @ x, MATRIX @ y, x @ MATRIX.T, outer, jnp.einsum("ij,ij", x, MATRIX)


def arrays(x, y):
    joined = jnp.concatenate([x, MATRIX, y[None]]), jnp.stack([y, MATRIX[0]], 1)
    indexed = x[x[:, 0].argmax()], x[np.array([2, 0])], x.at[1].add(y), x.reshape(2, 6).T
    return joined, indexed, jnp.where(x > y[None], 1.0, x), jax.nn.relu(x) ** 2, MATRIX, y.sum()


def scan(x, y):
    def step(carry, rows):
        count, total = carry
        return (count + 1, 0.5 * total + rows[0] * rows[1] * y), (total, count)

    return lax.scan(step, (0, jnp.zeros(4)), (x, MATRIX), reverse=True)


def loop_of_unequal_lengths(x, y):
    limit = 1 + jnp.square(x).sum()
    return lax.while_loop(lambda s: s[0] < limit, lambda s: (2 * s[0], s[1] + y), (1.0, y))


def branches(x, y):
    choice = lax.switch(x[:, 0].argmax(), [jnp.sin, jnp.zeros_like, lambda y: y * x[0]], y)
    return choice, lax.cond(y[0] > 0, lambda: x, lambda: jnp.asarray(MATRIX))


def random_numbers(x, y):
    key = jax.random.fold_in(jax.random.key(0), x.argmax())
    return y + jax.random.normal(jax.random.split(key)[1], (4,))


def in_a_loop(function, x, y):
    return jax.tree.map(lambda *parts: np.stack(parts), *map(jax.jit(function), x, y))


def assert_same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


def inputs(*batch):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(*batch, *shape)).astype("float32") for shape in ((3, 4), (4,))]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "function", [products, arrays, scan, loop_of_unequal_lengths, branches, random_numbers]
)
def test_each_env_gets_its_own_result(function, size):
    x, y = inputs(size)
    batchable = batch_last.for_cpu(function, x[0], y[0])
    assert batchable is not function
    jax.tree.map(assert_same, jax.jit(jax.vmap(batchable))(x, y), in_a_loop(function, x, y))


def test_a_population_and_a_shared_argument_are_batched_too():
    x, y = inputs(2, 5)
    batchable = batch_last.for_cpu(scan, x[0, 0], y[0, 0])
    ours = jax.vmap(jax.vmap(batchable, (0, None)))(x, y[:, 0])
    for member in range(2):
        expected = in_a_loop(scan, x[member], [y[member, 0]] * 5)
        jax.tree.map(assert_same, jax.tree.map(lambda z, m=member: z[m], ours), expected)


def test_a_long_sum_keeps_the_batch_first():
    def function(x):
        return lax.scan(lambda x, _: (x / x.sum(), None), x, length=2)[0]

    assert batch_last.for_cpu(function, np.ones(17, "float32")) is function
