"""The base class of models: the layers that follow the encoders and that every model shares.

The module names here are the tensor names of saved policies, and their order is the order of the
optimiser's state in checkpoints. They must not change.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.config.user_code import ObjectRef
from jaxrl.core.types import PyTree
from jaxrl.networks import multi_agent, recurrent, training_mode, user_modules
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.features import Features, batch_size
from jaxrl.networks.heads import PolicyHead, allowed_by, output_sizes
from jaxrl.networks.inputs import flattened
from jaxrl.networks.structured_head import StructuredHead
from jaxrl.ops.distributions import RULED_OUT, EpsilonGreedy
from jaxrl.ops.returns import zero_reset_steps
from jaxrl.spaces import StructuredAction


class Outputs(NamedTuple):
    """What a model computes for a batch of B observations.

    Attributes:
        policy: The `Distribution` of the actions, with `sample`, `mode`, `log_prob` and `entropy`.
        value: The value of each observation, `[B]`.
        q: The value of each discrete action, `[B, A]`, or of twin critics for one action, `[2, B]`.
        features: The last hidden layer that the policy reads, `[B, F]`.
        extras: Whatever else the model computes, for its algorithm's loss.
        value_logits: With the setting `value_bins`, the logits whose means are `q`, or else
            `value`. They have one more axis, for the bins.
    """

    policy: Any
    value: Array
    q: Any = None
    features: Any = None
    extras: Any = None
    value_logits: Any = None


class Hidden(NamedTuple):
    """What a model's heads are given: the result of the encoder, the hidden layers and the core.

    Attributes:
        actor: The features for the policy, `[B, F]`.
        critic: The features for the values, `[B, F]`, which may come from layers of their own.
        encoded: The encoders' results, with the mask of the allowed actions.
        action: The actions that were taken, if the caller has given them.
        value: The values, `[B]`, if the user's own `network` has computed them. `actor` then holds
            its logits or means.
        message: What each player of a team has sent, if they communicate.
    """

    actor: Array
    critic: Any
    encoded: Features
    action: PyTree = None
    value: Array | None = None
    message: Array | None = None


class Model(nn.Module):
    """A Flax module from an observation's encoded features to a policy and values.

    To make a new kind of head, extend this class and implement `heads`. The layers before the
    heads follow the user's settings, so the model works with any encoder and observation space.

    Attributes:
        config: The env's spaces and the settings of the network.
        takes_user_network: Whether the setting `network` may replace the whole model.
    """

    takes_user_network: ClassVar[bool] = False

    config: NetworkConfig

    def heads(self, hidden: Hidden) -> Outputs:
        """Computes the outputs. It may create Flax layers, as an `nn.compact` method does.

        Layers whose names start with "critic" or "value" count as the critic's own.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement heads(self, hidden).")

    @property
    def training(self) -> bool:
        """Whether dropout and noise should be on. Only then does `self.make_rng` give keys."""
        return training_mode.is_on(self)

    @nn.compact
    def __call__(
        self,
        carry: PyTree,
        x: Features,
        first: Array,
        action: PyTree = None,
        alive: Array | None = None,
    ) -> tuple[PyTree, Outputs]:
        """Runs B sequences of L timesteps, which come as one batch of B * L, or of B * L * P.

        Args:
            carry: The recurrent state at the start of each sequence, `[B, ...]`.
            x: The encoders' results.
            first: Whether each timestep starts an episode, `[B, L]`.
            action: The actions that were taken, for heads that depend on them.
            alive: Which of the P players are alive, if there are several.

        Returns:
            The carry after each sequence, and the outputs of every timestep.
        """
        carry, hidden = self.torso(carry, x, first, alive)
        outputs = self.heads(hidden._replace(action=action))
        if isinstance(outputs, Outputs) and outputs.features is None:
            outputs = outputs._replace(features=hidden.actor)
        return carry, outputs

    def torso(
        self, carry: PyTree, x: Features, first: Array, alive: Array | None
    ) -> tuple[PyTree, Hidden]:
        """Returns the next carry, and the features that the heads read."""
        settings = self.config.settings
        if settings.network:
            call = functools.partial(self._user_network, settings.network)
            obs = x.actor if alive is None else zero_reset_steps(x.actor, alive)
            players = len(self.config.spec.players)
            carry, (actor, value) = multi_agent.each_player(call, players, carry, obs, first)
            return carry, Hidden(actor, None, x, value=value)
        carry, hidden = self._trunks(carry, x, first, alive)
        return carry, hidden._replace(
            actor=self.layers(hidden.actor, settings.actor_hidden, "actor_hidden"),
            critic=self.layers(hidden.critic, settings.critic_hidden, "critic_hidden"),
        )

    def policy_head(
        self, hidden: Hidden, state_dependent_std: bool = False, noise: Array | None = None
    ) -> Any:
        """Returns the usual distribution for the env's action space, which obeys its masks.

        With `noise`, continuous actions are deterministic, with noise of that deviation after tanh.
        """
        settings = self.config.settings
        space = self.config.spec.action
        x = hidden.encoded
        if isinstance(space, StructuredAction):
            # The weights of a run that began with version 1 have no layer for the deviation.
            varies = state_dependent_std and self.config.spec.scaling_version > 1
            head = StructuredHead(
                space, settings.autoregressive, settings.log_std_init, varies, name="policy"
            )
            return head(hidden.actor, x.maps or {}, x.mask, hidden.action)
        return PolicyHead(
            space,
            settings.log_std_init,
            projects=not settings.network,
            state_dependent_std=state_dependent_std,
            name="policy",
        )(hidden.actor, x.mask, noise)

    def epsilon_greedy(self, q: Array, hidden: Hidden) -> Outputs:
        """Returns the outputs of a policy that is ε-greedy on `q`, `[B, A]`, and obeys the masks.

        The algorithm gives ε as "epsilon" in its `exploration`. The outputs' `q` is very negative
        for an action that is not allowed, so that `argmax` and `max` leave it out.
        """
        mask = hidden.encoded.mask
        if mask is not None:
            q = jnp.where(allowed_by(mask), q, RULED_OUT)
        return Outputs(EpsilonGreedy.of(q, self.exploration("epsilon")), q.max(-1), q)

    def exploration(self, name: str) -> Array:
        """Returns a number from the algorithm's `exploration`. It is 0 in a loss."""
        return self.variable("exploration", name, jnp.zeros, (), jnp.float32).value

    @nn.nowrap
    def options(self) -> dict[str, Any]:
        """Returns the fields that a subclass has added, by name."""
        names = (field.name for field in dataclasses.fields(self))
        return {x: getattr(self, x) for x in names if x not in ("config", "parent", "name")}

    def layers(self, x: Array, widths: tuple[int, ...], name: str) -> Array:
        """Applies dense layers of these widths, as the user's settings shape them."""
        return self.config.dense_layers(widths, name)(x)

    def _trunks(
        self, carry: PyTree, x: Features, first: Array, alive: Array | None
    ) -> tuple[PyTree, Hidden]:
        """Runs the hidden layers and the core, for actor and critic together or for each apart."""
        config = self.config
        settings = config.settings
        players = len(config.spec.players)
        encoded = {"actor": x.actor, "critic": x.critic}
        if settings.shared_trunk:
            encoded = {"shared": x.actor}
        extra = config.extra_features and config.extra_features(config, name="side")(x.inputs)
        results = []
        messages = []
        next_carry: dict[str, PyTree] = {}
        for owner, y in encoded.items():
            y = multi_agent.with_player_id(config, y)
            y = self.layers(y, settings.hidden, f"{owner}_trunk")
            if extra is not None:
                y = flattened([y, extra])
            if players:
                maps, y, message = multi_agent.communicate(
                    config, owner, carry, y, x.inputs, first, alive
                )
                messages.append(message)
                next_carry |= maps
            if settings.core:
                core = recurrent.Core(
                    settings.core, settings.core_size, config.core_gradient, name=f"{owner}_core"
                )
                next_carry[owner], y = multi_agent.each_player(
                    core, players, carry[owner], y, first
                )
            results.append(y)
        if settings.shared_trunk and x.critic is not None:
            private = self.layers(x.critic, settings.hidden, "critic_trunk")
            results.append(flattened([*results, private]))
        message = messages[0] if messages else None
        return next_carry or carry, Hidden(results[0], results[-1], x, message=message)

    def _user_network(
        self, code: ObjectRef, carry: PyTree, obs: PyTree, first: Array
    ) -> tuple[PyTree, Any]:
        module = self.config.user_module(code).copy(name="network")
        training = training_mode.is_on(self)
        flags = training_mode.call_arguments(module, training)
        with user_modules.adapted_layers(training):
            if not jax.tree.leaves(carry):
                y = module(obs, **flags)
            else:
                # A first call has one step, so the module's variables are not made inside a scan.
                step = module if first.shape[1] == 1 else user_modules.as_function(module)
                step = functools.partial(step, **flags)
                fresh = _user_carry(self.config, code)
                by_time = recurrent.by_time(obs, first)
                carry, y = recurrent.over_time(step, fresh, carry, by_time, first.T)
                y = recurrent.by_sequence(y)
        batch = batch_size(obs)
        size = sum(output_sizes(self.config.spec.action))
        shapes = [getattr(x, "shape", None) for x in y] if isinstance(y, tuple) else []
        fits = shapes in ([(batch, size), (batch,)], [(batch, size), (batch, 1)])
        wanted = f"logits or means, [batch, {size}], and values, [batch]"
        user_modules.check_output(code, "outputs", y, fits, wanted)
        return carry, (y[0].astype(jnp.float32), y[1].astype(jnp.float32).reshape(batch))


def initial_carry(config: NetworkConfig) -> PyTree:
    """Returns one env's first carry: each player's recurrent state, and any shared maps."""
    settings = config.settings

    def for_each_player(start: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.broadcast_to(x, config.spec.agent_shape + x.shape), start)

    if settings.network:
        return for_each_player(_user_carry(config, settings.network))
    carry: dict[str, PyTree] = {}
    for owner in ("shared",) if settings.shared_trunk else ("actor", "critic"):
        if settings.core:
            carry[owner] = for_each_player(
                recurrent.initial_carry(settings.core, settings.core_size)
            )
        carry |= multi_agent.initial_maps(config, owner)
    return carry or ()


def _user_carry(config: NetworkConfig, code: ObjectRef) -> PyTree:
    start: PyTree = getattr(config.user_module(code), "initial_carry", tuple)()
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), start)
