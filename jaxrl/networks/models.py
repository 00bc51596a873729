"""The built-in models. An algorithm picks one, or brings its own `Model`.

The module names here are the tensor names of saved policies, and must not change.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxrl import spaces
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError
from jaxrl.networks import multi_agent
from jaxrl.networks.base_model import Hidden, Model, Outputs
from jaxrl.networks.batch_norm import BatchNormResidualMLP, BatchRenorm
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.dense import Dense
from jaxrl.networks.features import Features
from jaxrl.networks.heads import GAIN, allowed_by
from jaxrl.networks.inputs import flattened
from jaxrl.ops import value_bins
from jaxrl.ops.distributions import RULED_OUT, squash

# With weights of unit norm, the norm of the last features bounds the logits. A narrow critic's is
# raised to this, since it could not otherwise rule out the far bins, which would bias its mean.
_LEAST_SQUARED_NORM = 128


class ActorCritic(Model):
    """A policy for any action space, and the value of the observation. PPO, A2C and TRPO use it."""

    takes_user_network = True

    def heads(self, hidden: Hidden) -> Outputs:
        value, logits = hidden.value, None
        if value is None:
            value, logits = _value_head(self.config, hidden.critic, "value")
        policy = self.policy_head(hidden)
        error = multi_agent.reconstruction_error(self.config, hidden.message, hidden.encoded.inputs)
        extras = {} if error is None else {"reconstruction": error}
        return Outputs(policy, value, extras=extras, value_logits=logits)


class ActorQCritic(Model):
    """A policy over discrete actions, and the value of each action, `q`. ACER uses it."""

    def heads(self, hidden: Hidden) -> Outputs:
        q = Dense(spaces.choices(self.config.spec.action), 1.0, name="value")(hidden.critic)
        policy = self.policy_head(hidden)
        return Outputs(policy, (nn.softmax(policy.logits) * q).sum(-1), q)


class QNetwork(Model):
    """The value of each discrete action, `q`, and a policy that is ε-greedy on it. DQN uses it.

    Attributes:
        dueling: Whether Q = V + A - mean(A), over the allowed actions (Wang et al. 2016, eq. 9).
    """

    takes_user_network = True

    dueling: bool = False

    def heads(self, hidden: Hidden) -> Outputs:
        if self.config.settings.value_bins:
            logits = self._categorical_q(hidden)
            outputs = self.epsilon_greedy(value_bins.mean(logits), hidden)
            return outputs._replace(value_logits=logits)
        value = state_value(hidden) if self.dueling else None
        q = self.policy_head(hidden).logits
        if value is not None:
            allowed = q > RULED_OUT
            shift = value - jnp.where(allowed, q, 0.0).sum(-1) / allowed.sum(-1)
            q = jnp.where(allowed, q + shift[:, None], RULED_OUT)
        return self.epsilon_greedy(q, hidden)

    def _categorical_q(self, hidden: Hidden) -> Array:
        """Returns logits, `[B, A, bins]`. A dueling network adds logits, as Rainbow does."""
        actions = spaces.choices(self.config.spec.action)
        logits = _value_logits(self.config, hidden.actor, "policy_values", actions)
        if not self.dueling:
            return logits
        mask = hidden.encoded.mask
        allowed = None if mask is None else allowed_by(mask)[..., None]
        advantages = logits - logits.mean(1, keepdims=True, where=allowed)
        return advantages + _value_logits(self.config, hidden.critic, "value")

    @nn.nowrap
    def check_settings(self) -> None:
        """Refuses the settings of the critic's layers, which only a dueling network has."""
        settings = self.config.settings
        critic_settings = {
            "critic_hidden": settings.critic_hidden,
            "critic_keys": self.config.spec.critic_keys,
            "shared_trunk = false": settings.shared_trunk is False,
        }
        for name, is_set in critic_settings.items():
            if is_set and not self.dueling:
                raise UsageError(f"{name} would have no effect: a Q-network needs dueling for it.")
        if settings.value_bins and self.config.spec.critic_keys:
            raise UsageError(
                "with value_bins, a state's value affects which action is best, so critic_keys "
                "cannot be kept from the policy. Leave out one of the two."
            )


class TwinQActorCritic(Model):
    """A policy of continuous actions, and two critics that value an action. SAC uses it.

    `q` has both critics' values, `[2, B]`, of the given action or else of the most likely one, and
    `value` is the lower of the two. The policy and the critics share at most the encoder, which
    only the critics train (Yarats et al. 2019).
    """

    def torso(
        self, carry: PyTree, x: Features, first: Array, alive: Array | None
    ) -> tuple[PyTree, Hidden]:
        settings = self.config.settings
        encoded = stop_gradient(x.actor) if settings.shared_trunk else x.actor
        parts = [x.actor] if settings.shared_trunk else []
        if x.critic is not None:
            parts.append(x.critic)
        return carry, Hidden(self.actor_layers(encoded), flattened(parts), x)

    def heads(self, hidden: Hidden) -> Outputs:
        policy = self.squashed_policy(hidden)
        action = policy.mode() if hidden.action is None else hidden.action
        critics = _TwinCritics(self.config, self.critic_layers, name="critics")
        q, logits = critics(hidden.critic, action)
        return Outputs(policy, q.min(0), q, value_logits=logits)

    def actor_layers(self, x: Array) -> Array:
        """Applies the policy's hidden layers."""
        settings = self.config.settings
        return self.layers(x, settings.hidden + settings.actor_hidden, "actor_trunk")

    @staticmethod
    def critic_layers(config: NetworkConfig, x: Array, number: int) -> Array:
        """Applies the hidden layers of critic 0 or 1."""
        return config.dense_layers(_critic_widths(config), f"trunk{number}")(x)

    def squashed_policy(self, hidden: Hidden) -> Any:
        """Returns the distribution of the actions before their squashing."""
        return self.policy_head(hidden, state_dependent_std=True)


class DeterministicActorCritic(TwinQActorCritic):
    """The same with a deterministic policy, which explores by "action_noise". TD3 uses it."""

    def squashed_policy(self, hidden: Hidden) -> Any:
        return self.policy_head(hidden, noise=self.exploration("action_noise"))


class BatchNormActorCritic(TwinQActorCritic):
    """The same with batch renormalisation around each layer of the critics. CrossQ uses it."""

    @staticmethod
    def critic_layers(config: NetworkConfig, x: Array, number: int) -> Array:
        x = BatchRenorm(name=f"input_norm{number}")(x)
        for index, width in enumerate(_critic_widths(config)):
            x = config.dense_layers((width,), f"layer{number}_{index}")(x)
            x = BatchRenorm(name=f"norm{number}_{index}")(x)
        return x


class FlashActorCritic(TwinQActorCritic):
    """The same with a batch-normalised residual block for each layer. FlashSAC uses it.

    The policy's blocks are half as wide as `hidden` says.
    """

    def actor_layers(self, x: Array) -> Array:
        settings = self.config.settings
        widths = tuple((width + 1) // 2 for width in settings.hidden) + settings.actor_hidden
        return BatchNormResidualMLP(widths, self.config.activation, name="actor_trunk")(x)

    @staticmethod
    def critic_layers(config: NetworkConfig, x: Array, number: int) -> Array:
        widths = _critic_widths(config)
        x = BatchNormResidualMLP(widths, config.activation, name=f"trunk{number}")(x)
        return x * max(1.0, (_LEAST_SQUARED_NORM / x.shape[-1]) ** 0.5)


class _TwinCritics(nn.Module):
    """Computes two values, `[2, B]`, and any logits, of features and of unsquashed actions."""

    config: NetworkConfig
    layers: Callable[[NetworkConfig, Array, int], Array]

    @nn.compact
    def __call__(self, features: Array, action: PyTree) -> tuple[Array, Array | None]:
        config = self.config
        boxes = zip(spaces.boxes(config.spec.action), jax.tree.leaves(action), strict=True)
        x = flattened([features, *(squash(u, box.unsquashed) for box, u in boxes)])
        critics = [_value_head(config, self.layers(config, x, i), f"value{i}") for i in range(2)]
        return jax.tree.map(lambda *both: jnp.stack(both), *critics)


def _critic_widths(config: NetworkConfig) -> tuple[int, ...]:
    return config.settings.hidden + config.settings.critic_hidden


def _value_head(config: NetworkConfig, x: Array, name: str) -> tuple[Array, Array | None]:
    """Adds a layer for a value, `[B]`. With `value_bins`, it also returns the value's logits."""
    if not config.settings.value_bins:
        return Dense(1, 1.0, name=name)(x)[:, 0], None
    logits = _value_logits(config, x, name)[:, 0]
    return value_bins.mean(logits), logits


def _value_logits(config: NetworkConfig, x: Array, name: str, count: int = 1) -> Array:
    """Adds a layer for the logits of `count` values, `[B, count, bins]`, which start near 0."""
    bins = config.settings.value_bins or 1
    return config.dense(count * bins, GAIN, name=name)(x).reshape(len(x), count, bins)


def state_value(hidden: Hidden) -> Array:
    """Adds a layer for the value of each observation, `[B]`. Call it inside `Model.heads`."""
    if hidden.value is not None:
        return hidden.value
    return Dense(1, 1.0, name="value")(hidden.critic)[:, 0]


MODELS = {
    x.__name__: x
    for x in (
        ActorCritic,
        ActorQCritic,
        QNetwork,
        TwinQActorCritic,
        DeterministicActorCritic,
        BatchNormActorCritic,
        FlashActorCritic,
    )
}
