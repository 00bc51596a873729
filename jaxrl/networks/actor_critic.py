"""The policy and value network, in two halves so that the first can be frozen.

The module names here are the tensor names of saved policies.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.imports import Code
from jaxrl.networks import action_values, cores, custom, encoders, inputs, resnet
from jaxrl.networks.dense import Dense
from jaxrl.networks.heads import PolicyHead, output_sizes
from jaxrl.networks.inputs import Inputs
from jaxrl.networks.settings import NetworkSettings
from jaxrl.ops.distributions import EpsilonGreedy
from jaxrl.spaces import Box, Leaf
from jaxrl.spec import EnvSpec
from jaxrl.types import PyTree

ENCODER = "_encoder"  # in the name of each
_RGB = 3


class Kind(enum.Enum):
    """What a network estimates."""

    STATE_VALUE = enum.auto()  # a policy, and the value of the state
    ACTION_VALUES = enum.auto()  # a policy, and the value of each discrete action
    GREEDY = enum.auto()  # only those values, on which its policy is ε-greedy
    DUELING = enum.auto()  # the same, as a state's value and each action's advantage
    SOFT = enum.auto()  # a policy of continuous actions, and two critics that are given one


class Features(NamedTuple):
    """What the encoders make of a batch."""

    actor: PyTree  # also the critic's, with a shared trunk
    critic: Array | None  # with a shared trunk, only those of `critic_keys`
    mask: Array | None


class Outputs(NamedTuple):
    policy: Any  # a `Distribution`
    value: Array
    q: Any = None  # [B, actions], or of twin critics [2, B] for one action


@dataclass(frozen=True)
class Blueprint:
    settings: NetworkSettings
    spec: EnvSpec
    platform: str
    kind: Kind = Kind.STATE_VALUE
    in_loss: bool = False  # whether the gradient is about to be taken

    @property
    def cpu_gradient(self) -> bool:
        return self.in_loss and self.platform == "cpu"

    @property
    def activation(self) -> encoders.Activation:
        return getattr(nn, self.settings.activation)

    def own(self, code: Code) -> Any:
        return custom.instance(code, sum(output_sizes(self.spec.action)))


class Encoders(nn.Module):
    """Joins the features of an observation's parts."""

    plan: Blueprint

    @nn.compact
    def __call__(self, x: Inputs) -> Features:
        settings, spec = self.plan.settings, self.plan.spec
        common = {path: y for path, y in x.parts.items() if spec.seen_by(path) == "both"}
        private = {path: y for path, y in x.parts.items() if path not in common}
        if settings.network:
            return Features(custom.observation(spec, common), None, x.mask)
        actor = self._common(common, "shared" if settings.shared_trunk else "actor")
        critic = [] if settings.shared_trunk else self._common(common, "critic")
        critic += self._built_in(private, "critic")
        return Features(_joined(actor), _joined(critic) if critic else None, x.mask)

    def _common(self, parts: dict[str, Array], owner: str) -> list[Array]:
        if not isinstance(code := self.plan.settings.encoder, Code):
            return self._built_in(parts, owner)
        obs, batch = custom.observation(self.plan.spec, parts), _batch(parts)
        with custom.fast_gradients(self.plan.cpu_gradient):
            y = self.plan.own(code).copy(name=owner + ENCODER)(obs)
        fits = isinstance(y, Array) and y.ndim > 1 and len(y) == batch
        custom.check_output(code, "features", y, fits, "one array, [batch, features]")
        return [y.reshape(batch, -1).astype(jnp.float32)]

    def _built_in(self, parts: dict[str, Array], owner: str) -> list[Array]:
        space = self.plan.spec.observation
        return [
            self._part(leaf, parts[path], f"{owner}{ENCODER}{index if path else ''}")
            for index, (path, leaf) in enumerate(spaces.leaves(space).items())
            if path in parts
        ]

    def _part(self, leaf: Leaf, x: Array, name: str) -> Array:
        plan, settings = self.plan, self.plan.settings
        precision = settings.precision or "float32"
        if not isinstance(leaf, Box) or not leaf.layout:
            return x.reshape(len(x), -1)
        if not settings.convolves(leaf):
            strides = [1, *(settings.pixel_stride if axis in "HW" else 1 for axis in leaf.layout)]
            return jax.lax.slice(x, [0] * x.ndim, x.shape, strides).reshape(len(x), -1)
        if blocks := resnet.BLOCKS.get(str(settings.encoder)):
            module = resnet.ResNet(blocks, precision, plan.cpu_gradient, name=name)
            return module(_as_rgb(leaf, x)).reshape(len(x), -1)
        kind: Any = encoders.Impala if settings.encoder == "impala" else encoders.CNN
        module = kind(
            settings.layers or settings.channels, plan.activation, plan.platform, name=name
        )
        return module(inputs.channels_last(leaf, x.astype(precision))).astype(jnp.float32)


class Body(nn.Module):
    """Takes B carries, and sequences of L rows as a batch of B * L. `first` is `[B, L]`.

    Twin critics value `action`, or else the policy's most likely one.
    """

    plan: Blueprint

    @nn.compact
    def __call__(
        self, carry: PyTree, x: Features, first: Array, action: PyTree = None
    ) -> tuple[PyTree, Outputs]:
        plan, settings = self.plan, self.plan.settings
        if plan.kind is Kind.SOFT:
            return carry, self._soft(x, action)
        if settings.network:
            carry, (actor, value) = self._own(settings.network, carry, x.actor, first)
        else:
            carry, actor, critic = self._trunks(carry, x, first)
            actor = self._layers(actor, settings.actor_hidden, "actor_hidden")
            critic = self._layers(critic, settings.critic_hidden, "critic_hidden")
            value = None if plan.kind is Kind.GREEDY else self._values(critic)
        policy = self._policy(actor, x.mask)
        if plan.kind is Kind.STATE_VALUE:
            return carry, Outputs(policy, value)
        if plan.kind is Kind.ACTION_VALUES:
            return carry, Outputs(policy, (nn.softmax(policy.logits) * value).sum(-1), value)
        q = policy.logits
        q = action_values.dueling(value, q) if plan.kind is Kind.DUELING else q
        epsilon = self.variable("exploration", "epsilon", jnp.zeros, (), jnp.float32).value
        return carry, Outputs(EpsilonGreedy.of(q, epsilon), q.max(-1), q)

    def _values(self, x: Array) -> Any:
        if self.plan.kind is Kind.ACTION_VALUES:
            size = spaces.choices(self.plan.spec.action)
            return Dense(size, self.plan.cpu_gradient, 1.0, name="value")(x)
        return Dense(1, self.plan.cpu_gradient, 1.0, name="value")(x)[:, 0]

    def _policy(self, x: Array, mask: Array | None) -> Any:
        plan, settings = self.plan, self.plan.settings
        shape = plan.spec.action, settings.log_std_init, plan.cpu_gradient, not settings.network
        return PolicyHead(*shape, plan.kind is Kind.SOFT, name="policy")(x, mask)

    def _soft(self, x: Features, action: PyTree) -> Outputs:
        """Only the critics train an encoder that is shared (Yarats et al. 2019)."""
        plan, settings = self.plan, self.plan.settings
        actor = self._layers(
            jax.lax.stop_gradient(x.actor) if settings.shared_trunk else x.actor,
            settings.hidden + settings.actor_hidden,
            "actor_trunk",
        )
        policy = self._policy(actor, None)
        seen = [x.actor] * bool(settings.shared_trunk) + ([] if x.critic is None else [x.critic])
        shape = settings.hidden + settings.critic_hidden, plan.activation, plan.cpu_gradient
        critics = action_values.TwinCritics(*shape, name="critics")
        q = critics(_joined(seen), policy.mode() if action is None else action)
        return Outputs(policy, q.min(0), q)

    def _trunks(self, carry: PyTree, x: Features, first: Array) -> tuple[PyTree, Array, Array]:
        settings = self.plan.settings
        given = {"actor": x.actor, "critic": x.critic}
        given = {"shared": x.actor} if settings.shared_trunk else given
        made, after = [], {}
        for owner, y in given.items():
            y = self._layers(y, settings.hidden, f"{owner}_trunk")
            if settings.core:
                shape = settings.core, settings.core_size, self.plan.in_loss, self.plan.cpu_gradient
                after[owner], y = cores.Core(*shape, name=f"{owner}_core")(carry[owner], y, first)
            made.append(y)
        if settings.shared_trunk and x.critic is not None:
            made.append(_joined([*made, self._layers(x.critic, settings.hidden, "critic_trunk")]))
        return after or carry, made[0], made[-1]

    def _layers(self, x: Array, widths: tuple[int, ...], name: str) -> Array:
        return encoders.MLP(widths, self.plan.activation, self.plan.cpu_gradient, name=name)(x)

    def _own(self, code: Code, carry: PyTree, obs: PyTree, first: Array) -> tuple[PyTree, Any]:
        module = self.plan.own(code).copy(name="network")
        with custom.fast_gradients(self.plan.cpu_gradient):
            if not jax.tree.leaves(carry):
                y = module(obs)
            else:
                # A first call has one step, so the module's variables are not made inside a scan.
                step = module if first.shape[1] == 1 else _as_function(module)
                rows = cores.by_time(obs, first)
                carry, y = cores.over_time(step, initial_carry(self.plan), carry, rows, first.T)
                y = cores.by_sequence(y)
        batch, size = _batch(obs), sum(output_sizes(self.plan.spec.action))
        shapes = [getattr(x, "shape", None) for x in y] if isinstance(y, tuple) else []
        fits = shapes in ([(batch, size), (batch,)], [(batch, size), (batch, 1)])
        wanted = f"logits or means, [batch, {size}], and values, [batch]"
        custom.check_output(code, "outputs", y, fits, wanted)
        return carry, (y[0].astype(jnp.float32), y[1].astype(jnp.float32).reshape(batch))


def initial_carry(plan: Blueprint) -> PyTree:
    settings = plan.settings
    if settings.network:
        start: PyTree = getattr(plan.own(settings.network), "initial_carry", tuple)()
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
    if not settings.core:
        return ()
    owners = ("shared",) if settings.shared_trunk else ("actor", "critic")
    return dict.fromkeys(owners, cores.initial_carry(settings.core, settings.core_size))


def _as_function(module: nn.Module) -> Any:
    unbound, variables = module.unbind()
    return lambda *arguments: unbound.apply(variables, *arguments)


def _as_rgb(image: Box, x: Array) -> Array:
    """`[B * frames, H, W, 3]`. Unless there are three channels, each is a grey frame."""
    x = inputs.as_frames(image, x)
    if x.shape[-1] != _RGB:
        x = x.reshape(*x.shape[:3], -1, 1).repeat(_RGB, -1)
    return x.transpose(0, 3, 1, 2, 4).reshape(-1, *x.shape[1:3], _RGB)


def _joined(features: list[Array]) -> Array:
    return jnp.concatenate(features, 1)


def _batch(tree: PyTree) -> int:
    return len(jax.tree.leaves(tree)[0])
