"""The second half of a network: from features to a policy and values.

The module names here are the tensor names of saved policies.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl import spaces
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.types import PyTree
from jaxrl.networks import action_values, encoders, inputs, multi_agent, recurrent, user_modules
from jaxrl.networks.blueprint import Kind, NetworkConfig
from jaxrl.networks.dense import Dense
from jaxrl.networks.features import Features, batch_size
from jaxrl.networks.heads import PolicyHead, output_sizes
from jaxrl.networks.inputs import flattened
from jaxrl.networks.structured_head import StructuredHead
from jaxrl.ops.distributions import EpsilonGreedy
from jaxrl.ops.minibatches import flatten_agents
from jaxrl.ops.returns import zero_reset_steps
from jaxrl.spaces import StructuredAction


class Outputs(NamedTuple):
    policy: Any  # a `Distribution`
    value: Array
    q: Any = None  # [B, actions], or of twin critics [2, B] for one action
    reconstruction: Array | None = None  # the error of each message


class Body(nn.Module):
    """Takes B carries, and sequences of L rows as a batch of B * L. `first` is `[B, L]`.

    With several players the batch is B * L * P, and `present` says which are in the game. Twin
    critics value `action`, and structured actions have their entropy along it. By default it is
    the policy's most likely one.
    """

    config: NetworkConfig

    @nn.compact
    def __call__(
        self,
        carry: PyTree,
        x: Features,
        first: Array,
        action: PyTree = None,
        alive: Array | None = None,
    ) -> tuple[PyTree, Outputs]:
        config, settings = self.config, self.config.settings
        if config.kind is Kind.SOFT:
            return carry, self._soft(x, action)
        sent = None
        if settings.network:
            own = functools.partial(self._own, settings.network)
            obs = x.actor if alive is None else zero_reset_steps(x.actor, alive)
            carry, (actor, value) = multi_agent.each_player(
                own, len(config.spec.players), carry, obs, first
            )
        else:
            carry, actor, critic, sent = self._trunks(carry, x, first, alive)
            actor = self._layers(actor, settings.actor_hidden, "actor_hidden")
            critic = self._layers(critic, settings.critic_hidden, "critic_hidden")
            value = None if config.kind is Kind.GREEDY else self._values(critic)
        policy = self._policy(actor, x, action)
        if config.kind is Kind.STATE_VALUE:
            return carry, Outputs(policy, value, reconstruction=self._reconstruction(sent, x))
        if config.kind is Kind.ACTION_VALUES:
            return carry, Outputs(policy, (nn.softmax(policy.logits) * value).sum(-1), value)
        q = policy.logits
        q = action_values.dueling(value, q) if config.kind is Kind.DUELING else q
        epsilon = self.variable("exploration", "epsilon", jnp.zeros, (), jnp.float32).value
        return carry, Outputs(EpsilonGreedy.of(q, epsilon), q.max(-1), q)

    def _values(self, x: Array) -> Any:
        if self.config.kind is Kind.ACTION_VALUES:
            size = spaces.choices(self.config.spec.action)
            return Dense(size, self.config.cpu_gradient, 1.0, name="value")(x)
        return Dense(1, self.config.cpu_gradient, 1.0, name="value")(x)[:, 0]

    def _policy(self, y: Array, x: Features, taken: PyTree = None) -> Any:
        config, settings = self.config, self.config.settings
        if isinstance(space := config.spec.action, StructuredAction):
            rules = settings.autoregressive, settings.log_std_init, config.cpu_gradient
            return StructuredHead(space, *rules, name="policy")(y, x.maps or {}, x.mask, taken)
        shape = config.spec.action, settings.log_std_init, config.cpu_gradient, not settings.network
        return PolicyHead(*shape, config.kind is Kind.SOFT, name="policy")(y, x.mask)

    def _soft(self, x: Features, action: PyTree) -> Outputs:
        """Only the critics train an encoder that is shared (Yarats et al. 2019)."""
        config, settings = self.config, self.config.settings
        actor = self._layers(
            jax.lax.stop_gradient(x.actor) if settings.shared_trunk else x.actor,
            settings.hidden + settings.actor_hidden,
            "actor_trunk",
        )
        policy = self._policy(actor, x)
        seen = [x.actor] * bool(settings.shared_trunk) + ([] if x.critic is None else [x.critic])
        shape = settings.hidden + settings.critic_hidden, config.activation, config.cpu_gradient
        critics = action_values.TwinCritics(*shape, name="critics")
        q = critics(flattened(seen), policy.mode() if action is None else action)
        return Outputs(policy, q.min(0), q)

    def _trunks(
        self, carry: PyTree, x: Features, first: Array, alive: Array | None
    ) -> tuple[PyTree, Array, Array, Array | None]:
        """The next carry, the features of actor and critic, and the actor's messages."""
        config, settings, players = self.config, self.config.settings, len(self.config.spec.players)
        given = {"actor": x.actor, "critic": x.critic}
        given = {"shared": x.actor} if settings.shared_trunk else given
        side = config.side and config.side(config, name="side")(x.inputs)
        made, sent = [], []
        after: dict[str, PyTree] = {}
        for owner, y in given.items():
            if players and settings.team.player_id:
                y = flattened([y, jnp.tile(jnp.eye(players), (len(y) // players, 1))])
            y = self._layers(y, settings.hidden, f"{owner}_trunk")
            y = y if side is None else flattened([y, side])
            if players:
                maps, y, message = self._together(owner, carry, y, x, first, alive)
                sent.append(message)
                after |= maps
            if settings.core:
                shape = settings.core, settings.core_size, config.core_gradient, config.cpu_gradient
                core = recurrent.Core(*shape, name=f"{owner}_core")
                after[owner], y = multi_agent.each_player(core, players, carry[owner], y, first)
            made.append(y)
        if settings.shared_trunk and x.critic is not None:
            made.append(flattened([*made, self._layers(x.critic, settings.hidden, "critic_trunk")]))
        return after or carry, made[0], made[-1], next(iter(sent), None)

    def _together(
        self, owner: str, carry: PyTree, y: Array, x: Features, first: Array, alive: Array | None
    ) -> tuple[dict[str, Array], Array, Array | None]:
        """Any map's next carry, each player's features after it has listened, and its message."""
        config, team, name = self.config, self.config.settings.team, f"{owner}_team"

        def by_player(z: Array) -> Array:
            return z.reshape(-1, *config.spec.agent_shape, *z.shape[1:])

        here = by_player(jnp.ones(len(y), bool) if alive is None else alive)
        y, maps, sent = jnp.where(here[..., None], by_player(y), 0.0), {}, None
        width = (config.settings.hidden or (multi_agent.WIDTH,))[-1]
        shape = team.message_size, width, config.activation, config.cpu_gradient
        if owner == "critic" and team.central_critic:
            y = multi_agent.Central(*shape, name=name)(y, here)
        elif team.communication == "commnet":
            y, sent = multi_agent.CommNet(*shape, team.message_rounds, name=name)(y, here)
        elif team.communication == "map":
            assert x.inputs
            cell = by_player(team.cell(config.spec, x.inputs.plain))
            maps[name], y, sent = multi_agent.NeuralMap(*shape, name=name)(
                carry[name], y, cell, here, first
            )
        return maps, flatten_agents(y, 1), flatten_agents(sent, 1)

    def _reconstruction(self, sent: Array | None, x: Features) -> Array | None:
        if sent is None or not self.config.settings.team.reconstruction:
            return None
        assert x.inputs
        target = flattened(inputs.for_actor(self.config.spec, x.inputs.parts).values())
        guess = Dense(target.shape[1], self.config.cpu_gradient, 1.0, name="reconstruction")(sent)
        return jnp.square(guess - target).mean(1)

    def _layers(self, x: Array, widths: tuple[int, ...], name: str) -> Array:
        return encoders.MLP(widths, self.config.activation, self.config.cpu_gradient, name=name)(x)

    def _own(self, code: ObjectRef, carry: PyTree, obs: PyTree, first: Array) -> tuple[PyTree, Any]:
        module = self.config.own(code).copy(name="network")
        with user_modules.fast_gradients(self.config.cpu_gradient):
            if not jax.tree.leaves(carry):
                y = module(obs)
            else:
                # A first call has one step, so the module's variables are not made inside a scan.
                step = module if first.shape[1] == 1 else user_modules.as_function(module)
                rows = recurrent.by_time(obs, first)
                carry, y = recurrent.over_time(
                    step, _own_carry(self.config, code), carry, rows, first.T
                )
                y = recurrent.by_sequence(y)
        batch, size = batch_size(obs), sum(output_sizes(self.config.spec.action))
        shapes = [getattr(x, "shape", None) for x in y] if isinstance(y, tuple) else []
        fits = shapes in ([(batch, size), (batch,)], [(batch, size), (batch, 1)])
        wanted = f"logits or means, [batch, {size}], and values, [batch]"
        user_modules.check_output(code, "outputs", y, fits, wanted)
        return carry, (y[0].astype(jnp.float32), y[1].astype(jnp.float32).reshape(batch))


def initial_carry(config: NetworkConfig) -> PyTree:
    """One env's: each player's own memory, and any maps that they share."""
    settings, team = config.settings, config.settings.team

    def for_each(start: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, config.spec.agent_shape + x.shape), start)

    if settings.network:
        return for_each(_own_carry(config, settings.network))
    made: dict[str, PyTree] = {}
    for owner in ("shared",) if settings.shared_trunk else ("actor", "critic"):
        if settings.core:
            made[owner] = for_each(recurrent.initial_carry(settings.core, settings.core_size))
        if team.communication == "map" and not (owner == "critic" and team.central_critic):
            made[f"{owner}_team"] = team.empty_map(config.spec)
    return made or ()


def _own_carry(config: NetworkConfig, code: ObjectRef) -> PyTree:
    start: PyTree = getattr(config.own(code), "initial_carry", tuple)()
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
