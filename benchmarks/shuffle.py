"""Compares the CPU time of jaxrl's minibatch shuffle with that of `jax.random.permutation`.

    python benchmarks/shuffle.py

Both are compiled first, and then timed in alternating repeats. A time is that of all threads.
"""

import functools
import time
from collections.abc import Callable
from statistics import median

import jax
import report
from jax import Array

from jaxrl.ops import minibatches

_EPOCHS = 4
_SHAPES = ((4, 128), (64, 128), (1, 8192))  # The blocks, and the samples in each.
_REPEATS = 9
_CALLS = 20


def permutation(key: Array, epochs: int, blocks: int, samples: int) -> Array:
    """Does the work of `minibatches.shuffle` with JAX's own shuffle."""
    keys = jax.random.split(key, (epochs, blocks))
    return jax.vmap(jax.vmap(lambda key: jax.random.permutation(key, samples)))(keys)


def milliseconds(shuffle: Callable[[Array], Array], key: Array) -> float:
    """Returns the mean CPU time of a call."""
    began = time.process_time()
    for _ in range(_CALLS):
        shuffle(key).block_until_ready()
    return 1000 * (time.process_time() - began) / _CALLS


def compare(blocks: int, samples: int) -> list[str]:
    """Returns the table's row for one shape."""
    key = jax.random.key(0)
    sizes = {"epochs": _EPOCHS, "blocks": blocks, "samples": samples}
    programs = [
        jax.jit(functools.partial(shuffle, **sizes)).lower(key).compile()
        for shuffle in (minibatches.shuffle, permutation)
    ]
    repeats = [[milliseconds(program, key) for program in programs] for _ in range(_REPEATS)]
    ours, theirs = zip(*repeats, strict=True)
    cells = [f"{median(x):.2f} ({min(x):.2f} to {max(x):.2f})" for x in (ours, theirs)]
    return [f"{blocks} x {samples:,}", *cells, f"{median(theirs) / median(ours):.1f}x"]


if __name__ == "__main__":
    head = ["Blocks x samples", "Swap-or-not (ms)", "`jax.random.permutation` (ms)", "Gain"]
    print(report.markdown(head, [compare(*shape) for shape in _SHAPES]))
