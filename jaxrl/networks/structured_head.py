"""From features to a distribution over functions and their arguments (Vinyals et al. 2017)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.networks import inputs
from jaxrl.networks.dense import Dense
from jaxrl.networks.heads import GAIN, PolicyHead
from jaxrl.networks.user_modules import as_function
from jaxrl.ops.distributions import Autoregressive, Distribution, Point
from jaxrl.spaces import FUNCTION, Leaf, MultiDiscrete, StructuredAction

_CONTEXT = 64  # the width of the layer that joins the earlier parts to the features


class StructuredHead(nn.Module):
    """`maps` has the features of each cell, `[B, H, W, C]`, of any images that keep them."""

    space: StructuredAction
    autoregressive: bool
    log_std_init: float

    @nn.compact
    def __call__(
        self, x: Array, maps: dict[str, Array], mask: Array | None, taken: dict[str, Array] | None
    ) -> Autoregressive:
        space, leaves = self.space, spaces.leaves(self.space)
        points, heads = dict(space.points), {}
        for number, name in enumerate(space.order):
            shape = leaves[name], name in points, self.log_std_init
            head = _Part(*shape, name=f"part{number}")
            # The distribution outlives this call, and a bound module would not.
            heads[name] = head if self.is_initializing() else as_function(head)

        def part(name: str, earlier: dict[str, Array]) -> Distribution:
            told = [
                inputs.action_features(leaves[n], leaves[n].to_env(y)) for n, y in earlier.items()
            ]
            cells = maps.get(points[name]) if name in points else None
            allowed = mask if name == FUNCTION else None
            return heads[name](x, told if self.autoregressive else [], cells, allowed)

        chain = Autoregressive(space.order, space.table, part, taken)
        if self.is_initializing():
            chain.mode()
        return chain


class _Part(nn.Module):
    """A point's logit is its cell's features times a query, plus terms for its row and column."""

    space: Leaf
    is_point: bool
    log_std_init: float

    @nn.compact
    def __call__(
        self, x: Array, earlier: list[Array], cells: Array | None, mask: Array | None
    ) -> Distribution:
        def dense(width: int, gain: float, name: str, y: Array) -> Array:
            return Dense(width, gain, name=name)(y)

        if earlier:
            told = dense(_CONTEXT, 2.0, "earlier", jnp.concatenate(earlier, 1))
            x = nn.relu(dense(_CONTEXT, 1.0, "features", x) + told)
        if not self.is_point:
            return PolicyHead(self.space, self.log_std_init, name="head")(x, mask)
        assert isinstance(self.space, MultiDiscrete)
        height, width = self.space.counts
        logits = (
            dense(height, GAIN, "rows", x)[:, :, None] + dense(width, GAIN, "columns", x)[:, None]
        )
        if cells is not None:
            logits += (cells * dense(cells.shape[-1], GAIN, "query", x)[:, None, None]).sum(-1)
        return Point(logits.reshape(len(x), -1), width=width)
