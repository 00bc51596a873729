"""What the players of one env tell each other. Features are `[rows, P, ...]`."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config import conditions, schedules
from jaxrl.config.fields import Condition, pytree, setting
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError, suggest
from jaxrl.networks import recurrent
from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import Activation
from jaxrl.networks.initializers import orthogonal
from jaxrl.ops.distributions import RULED_OUT
from jaxrl.ops.minibatches import flatten_agents
from jaxrl.spaces import Discrete, MultiDiscrete
from jaxrl.spaces.env_spec import EnvSpec

WIDTH = 64  # of the layer that joins what a player hears, if there is no hidden layer to follow
_MAX_CELLS = 2**14


def _team(description: str = "", test: Callable[[Any], Any] = bool) -> dict[str, Any]:
    def holds(s: Any) -> bool:
        return conditions.TEAM.test(s) and not s["network"] and bool(test(s))

    said = description or f"{conditions.TEAM.description}, and no network"
    return {"needs": Condition(said, holds), "shapes_policy": True}


_TALKS = _team("communication", lambda s: s["communication"])
_RECONSTRUCTS = _team("reconstruction", lambda s: s["communication"] and s["reconstruction"])[
    "needs"
]


@pytree
@dataclass(frozen=True)
class TeamSettings:
    """All players share the weights. By default each acts on its own observations."""

    title = "Teams"
    communication: Literal["commnet", "map"] | None = setting(
        None,
        "after the hidden layers, players hear the mean of the others' messages, or write and "
        "read a shared map at their positions. Default: none",
        **_team(),
    )
    message_size: int = setting(32, "the width of a message or a map's cell", ge=1, **_TALKS)
    message_rounds: int = setting(
        1,
        "exchanges of messages in each step",
        ge=1,
        le=16,
        **_team("communication = 'commnet'", lambda s: s["communication"] == "commnet"),
    )
    map_key: str = setting(
        "position",
        "the part of the observation that holds a player's cell: a Discrete or MultiDiscrete",
        metavar="KEY",
        **_team("communication = 'map'", lambda s: s["communication"] == "map"),
    )
    reconstruction: bool = setting(
        False, "also train each message to give back its sender's observation", **_TALKS
    )
    reconstruction_coef: float = setting(
        1.0, "weight of that mean squared error", ge=0, needs=_RECONSTRUCTS
    )
    reconstruction_coef_schedule: str = schedules.of("reconstruction_coef", _RECONSTRUCTS)
    central_critic: bool = setting(
        False, "the critic has its own trunk, and sees all players' features", **_team()
    )
    player_id: bool = setting(False, "each player also sees its own number", **_team())

    def validate(self, spec: EnvSpec, built_in: bool) -> "TeamSettings":
        if not spec.players or not built_in:  # the planner reports those that were given
            return dataclasses.replace(self, communication=None, central_critic=False)
        if self.communication == "map" and (cells := self.cells(spec)) > _MAX_CELLS:
            raise UsageError(
                f"map_key = {self.map_key!r} has {cells:,} values, and a map has at most "
                f"{_MAX_CELLS:,} cells. Give the players a coarser position."
            )
        return self

    def position(self, spec: EnvSpec) -> tuple[str, tuple[int, ...]]:
        """The path of `map_key`, and the counts of its entries in one frame."""
        frames = spaces.leaves(spec.steps.frame_space)
        usable = {
            spec.inner(path): path
            for path, leaf in spaces.leaves(spec.observation).items()
            if isinstance(leaf, Discrete | MultiDiscrete) and spec.seen_by(path) == "both"
        }
        if self.map_key not in usable:
            raise UsageError(
                "communication = 'map' needs each player's cell as a Discrete or MultiDiscrete "
                f"part of its observation, and it has none under map_key = {self.map_key!r}."
                f"{suggest(self.map_key, usable)} Add one with a wrapper, or use 'commnet'."
            )
        return usable[self.map_key], frames[self.map_key].counts  # type: ignore[union-attr]

    def cells(self, spec: EnvSpec) -> int:
        return math.prod(self.position(spec)[1])

    def cell(self, spec: EnvSpec, plain: dict[str, Array]) -> Array:
        """One-hot, from the one-hot entries of the newest frame's position."""
        path, counts = self.position(spec)
        entries, made = plain[path][:, -sum(counts) :], jnp.ones((len(plain[path]), 1))
        for count in counts:
            made = (made[:, :, None] * entries[:, None, :count]).reshape(len(made), -1)
            entries = entries[:, count:]
        return made

    def empty_map(self, spec: EnvSpec) -> Array:
        """The last entry of a cell says whether it has been written."""
        return jnp.zeros((self.cells(spec), self.message_size + 1), jnp.float32)


class _Layers(nn.Module):
    size: int  # of a message
    width: int  # of the result
    activation: Activation
    cpu_gradient: bool

    def dense(self, width: int, name: str, *parts: Array, gain: float = 1.0) -> Array:
        x = jnp.concatenate(parts, -1)
        y = Dense(width, self.cpu_gradient, gain, name=name)(x.reshape(-1, x.shape[-1]))
        return y.reshape(*x.shape[:-1], width)

    def joined(self, name: str, *parts: Array) -> Array:
        return self.activation(self.dense(self.width, name, *parts, gain=2**0.5))


class CommNet(_Layers):
    """Sukhbaatar, Szlam and Fergus 2016, arXiv:1605.07736. Also returns the first messages."""

    rounds: int

    @nn.compact
    def __call__(self, x: Array, alive: Array) -> tuple[Array, Array]:
        sent, speaks = [], alive[..., None]
        others = jnp.maximum(speaks.sum(1, keepdims=True) - speaks, 1)
        for number in range(self.rounds):
            sent.append(jnp.tanh(self.dense(self.size, f"message{number}", x)) * speaks)
            heard = (sent[-1].sum(1, keepdims=True) - sent[-1]) / others
            x = self.joined(f"joined{number}", x, heard)
        return x, sent[0]


class NeuralMap(_Layers):
    """Parisotto and Salakhutdinov 2017, arXiv:1702.08360, with one map for all players.

    They write first, so that a message is read in the step in which it is sent. It takes B maps,
    and `first` is `[B, L]`. It returns the maps, the features, and what each player wrote.
    """

    @nn.compact
    def __call__(
        self, maps: Array, x: Array, cell: Array, alive: Array, first: Array
    ) -> tuple[Array, Array, Array]:
        kernel = self.param("kernel", orthogonal(1.0), (self.size, 3 * self.size), "float32")

        def write(maps: Array, row: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            given, at = row  # [B, P, 3 * size] and [B, P, cells]
            old = at @ maps[..., :-1]
            (new,) = recurrent.gru(None, (old,), given, jnp.einsum("bpi,io->bpo", old, kernel))
            writers = at.sum(1)[..., None]
            mean = at.mT @ jnp.pad(new, [(0, 0), (0, 0), (0, 1)], constant_values=1.0)
            maps = jnp.where(writers > 0, mean / jnp.maximum(writers, 1), maps)
            return maps, (maps, new)

        rows = self.dense(3 * self.size, "write", x), cell * alive[..., None]
        fresh = jnp.zeros_like(maps[0])
        maps, made = recurrent.over_time(
            write, fresh, maps, recurrent.by_time(rows, first), first.T
        )
        seen, sent = recurrent.by_sequence(made)
        contents, written = seen[..., :-1], seen[:, None, :, -1] > 0

        whole = jnp.tanh(self.dense(self.size, "read", contents.reshape(len(seen), 1, -1)))
        whole = jnp.broadcast_to(whole, sent.shape)
        query = self.dense(self.size, "query", x, whole)
        scores = jnp.where(written, query @ contents.mT / self.size**0.5, RULED_OUT)
        return maps, self.joined("joined", x, whole, nn.softmax(scores) @ contents, sent), sent


class Central(_Layers):
    """Joins each player's features to those of all players, in the order of their numbers."""

    @nn.compact
    def __call__(self, x: Array, alive: Array) -> Array:
        everyone = jnp.concatenate([x, alive[..., None]], -1).reshape(len(x), 1, -1)
        return self.activation(
            self.dense(self.width, "own", x) + self.dense(self.width, "all", everyone)
        )


def each_player(
    function: Callable[[PyTree, PyTree, Array], tuple[PyTree, PyTree]],
    players: int,
    carry: PyTree,
    x: PyTree,
    first: Array,
) -> tuple[PyTree, PyTree]:
    """Runs each player's memory. `carry` is `[B, P]`, `x` `[B * L * P]` and `first` `[B, L]`."""
    if not players:
        return function(carry, x, first)
    sequences, length = first.shape

    def swapped(tree: PyTree, *sizes: int) -> PyTree:
        return jax.tree.map(
            lambda y: y.reshape(sequences, *sizes, -1).swapaxes(1, 2).reshape(y.shape), tree
        )

    flat = flatten_agents(carry, 1)
    after, y = function(flat, swapped(x, length, players), first.repeat(players, 0))
    return jax.tree.map(lambda a, b: a.reshape(b.shape), after, carry), swapped(y, players, length)
