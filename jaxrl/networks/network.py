"""A model together with its encoders, as an algorithm uses them."""

import math
import re
import traceback
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, traverse_util
from jax import Array

from jaxrl import spaces
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError, suggest
from jaxrl.networks import base_model, inputs, kernels, pretrained, training_mode
from jaxrl.networks.base_model import Model, Outputs
from jaxrl.networks.batch_norm import BATCH_STATS
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.features import ENCODER, Encoders, Features, batch_size
from jaxrl.networks.inputs import Inputs
from jaxrl.networks.models import MODELS
from jaxrl.networks.network_settings import NetworkSettings
from jaxrl.ops import batching
from jaxrl.runtime import jax_internals, xla
from jaxrl.spaces.env_spec import EnvSpec

Variables = dict[str, Any]  # These are Flax's collections, of which only "params" is trained.
_CPU_IMAGE_BATCH = 64  # The activations of more images fall out of the cache.
_LIBRARIES = ("jax", "flax", "jaxrl/networks")


@dataclass(frozen=True)
class Network:
    """A network in two halves: `encode` makes features of observations, and `apply` runs the model.

    They are apart so that a frozen encoder need only run once for each observation.
    """

    model: Model

    @property
    def config(self) -> NetworkConfig:
        return self.model.config

    @property
    def spec(self) -> EnvSpec:
        return self.config.spec

    @property
    def settings(self) -> NetworkSettings:
        return self.config.settings

    def init(self, key: Array) -> Variables:
        """Returns the first variables of the encoders and the model."""
        features, encoders = Encoders(self.config).init_with_output(key, inputs.blank(self.spec))
        model = self.model.init(key, self._one_carry(), features, jnp.ones((1, 1), bool))
        return {x: {**encoders.get(x, {}), **model.get(x, {})} for x in {**encoders, **model}}

    def initial_carry(self) -> PyTree:
        """Returns one env's recurrent state before its first observation, or `()`."""
        return base_model.initial_carry(self.config)

    def encode(self, variables: Variables, x: Inputs) -> Features:
        """Runs the encoders on a batch of normalised observations."""
        variables, key = training_mode.split(variables)
        encode: Any = Encoders(self.config).apply
        is_trained = isinstance(self.settings.encoder, ObjectRef) and not self.has_frozen_encoder

        def with_noise(key: Array, carry: PyTree, x: Inputs) -> tuple[PyTree, Features]:
            with self.config.at_precision():
                return carry, encode(variables, x, rngs=training_mode.streams(key))

        if key is not None and is_trained:
            if key.ndim == 1:
                return with_noise(key, (), x)[1]
            return training_mode.each_timestep(with_noise, key[:, None], (), x)[1]
        if self.config.convolves_by_products:  # These merge the batch axis into another.
            if xla.shards() > 1:
                encode = batching.in_shards(encode, xla.shards())
            elif not kernels.in_gradient():  # Acting maps over envs, with one image each.
                encode = batching.in_one_batch(encode)
        with self.config.at_precision():
            return encode(variables, x)

    def apply(
        self,
        variables: Variables,
        carry: PyTree,
        x: Features,
        first: Array,
        action: PyTree = None,
        alive: Array | None = None,
    ) -> tuple[PyTree, Outputs]:
        """Runs the model. `Model.__call__` explains the arguments."""
        variables, key = training_mode.split(variables)

        def run(key: Array | None, carry: PyTree, arguments: PyTree) -> Any:
            with self.config.at_precision():
                return self.model.apply(
                    variables, carry, *arguments, rngs=training_mode.streams(key)
                )

        if key is None or (key.ndim == 1 and first.shape[1] == 1):
            return run(key, carry, (x, first, action, alive))
        if key.ndim == 1:
            key = jax.random.bits(training_mode.as_key(key), (first.size, 2), jnp.uint32)
        arguments = (x, first.reshape(-1, 1), action, alive)
        keys = key.reshape(*first.shape, 2)
        carry, outputs = training_mode.each_timestep(run, keys, carry, arguments)
        training_mode.require_dataclass(outputs.policy)
        return carry, outputs

    def apply_to_batch(
        self, variables: Variables, x: Features, action: PyTree
    ) -> tuple[Outputs, Variables]:
        """Runs a model without a core on a batch, by whose own statistics it may normalise.

        Returns:
            The outputs, and the collection of running statistics with this batch counted.
        """
        variables, key = training_mode.split(variables)
        first = jnp.ones((batch_size(x), 1), bool)
        rngs = training_mode.streams(key)
        with self.config.at_precision():
            (_, outputs), constants = self.model.apply(
                variables, (), x, first, action, rngs=rngs, mutable=[BATCH_STATS]
            )
        return outputs, dict(constants)

    def blank_outputs(self, variables: Variables, action: PyTree = None) -> Outputs:
        """Returns the outputs for one observation of zeros, or for one of each player."""
        return self._blank_pass(variables, action)[1]

    def has_training_mode(self, variables: Variables) -> bool:
        """Returns whether the network computes anything else in training than in evaluation.

        A network that does not is spared the keys, so it keeps its speed.
        """

        def program(training: bool) -> str:
            def run(variables: Variables, key: Array) -> list[Array]:
                variables = variables | ({training_mode.KEY: key} if training else {})
                carry, outputs = self._blank_pass(variables)
                return training_mode.arrays_in((carry, outputs, outputs.policy.mode()))

            jaxpr = jax.make_jaxpr(run)(training_mode.split(variables)[0], np.zeros(2, np.uint32))
            return re.sub(r"0x\w+", "", str(jax_internals.without_dead_code(jaxpr)))

        return bool(self._user_code or self.settings.noisy) and program(True) != program(False)

    @property
    def is_recurrent(self) -> bool:
        return bool(jax.tree.leaves(jax.eval_shape(self.initial_carry)))

    @property
    def is_built_in(self) -> bool:
        """Whether the model is one of jaxrl's, with nothing joined to it."""
        return type(self.model) in MODELS.values() and not self.config.extra_features

    @property
    def has_frozen_encoder(self) -> bool:
        return self.settings.freeze_encoder and not self.settings.network

    @property
    def has_reusable_features(self) -> bool:
        """Whether the encoder is frozen, and its features are small enough to keep in a rollout."""
        are_large = self.config.reads_inputs or self.settings.encoder == "fullyconv"
        return self.has_frozen_encoder and not are_large

    @property
    def has_separate_critic(self) -> bool:
        """Whether it is cheaper to run the critic on a whole rollout than at each step."""
        settings = self.settings
        has_bytes = any(x.dtype == "uint8" for x in spaces.leaves(self.spec.observation).values())
        shares_work = settings.shared_trunk or settings.network or self.config.extra_features
        return settings.encoder == "mlp" and not (shares_work or self.is_recurrent or has_bytes)

    @property
    def batch_limit(self) -> int | None:
        """The most samples whose gradient is worth computing at once, or None for any number."""
        settings = self.settings
        trains_encoder = settings.encoder != "mlp" and not self.has_frozen_encoder
        convolves = settings.network or trains_encoder or self.config.extra_features
        if self.config.platform == "cpu" and convolves and spaces.images(self.spec.observation):
            return max(1, _CPU_IMAGE_BATCH // math.prod(self.spec.agent_shape))
        return None

    def trained(self, weights: PyTree) -> PyTree:
        """Returns the weights that are not frozen."""
        if not self.has_frozen_encoder:
            return dict(weights)
        return {name: x for name, x in weights.items() if ENCODER not in name}

    def policy_weights(self, weights: PyTree) -> PyTree:
        """Returns the trained weights on which the policy depends."""
        of_critic = self.critic_weights(weights)
        return {name: x for name, x in self.trained(weights).items() if name not in of_critic}

    def actor_weights(self, weights: PyTree) -> PyTree:
        """Returns the trained weights on which only the policy depends."""
        return {n: x for n, x in self.trained(weights).items() if n.startswith(("actor", "policy"))}

    def critic_weights(self, weights: PyTree) -> PyTree:
        """Returns the trained weights on which only the values depend."""
        return {n: x for n, x in self.trained(weights).items() if n.startswith(("critic", "value"))}

    def shared_weights(self, weights: PyTree) -> PyTree:
        """Returns the trained weights on which both the policy and the values depend."""
        return {n: x for n, x in self.trained(weights).items() if n.startswith("shared")}

    def takes_raw(self, path: str) -> bool:
        """Returns whether a part of the observation goes to an encoder that was pretrained."""
        settings = self.settings
        if isinstance(settings.encoder, ObjectRef):
            return bool(settings.pretrained) and self.spec.seen_by(path) == "both"
        leaf = spaces.leaves(self.spec.observation)[path]
        return bool(settings.pretrained) and settings.convolves(leaf)

    def check(self) -> None:
        """Traces the network where it may not fit, so that errors show before anything starts."""
        self._check_user_code()
        if self.settings.value_bins and jax.eval_shape(self._value_logits) is None:
            raise UsageError(
                f"value_bins would have no effect: {type(self.model).__name__} has no categorical "
                "head. Leave it out."
            )

    def _value_logits(self) -> Array | None:
        return self.blank_outputs(self.init(jax.random.key(0))).value_logits

    def _check_user_code(self) -> None:
        names = self._user_code
        if not names:
            return
        try:
            jax.eval_shape(lambda key: self._check_outputs(self.init(key)), jax.random.key(0))
        except UsageError:
            raise
        except errors.InvalidRngError as error:
            raise UsageError(
                f"{' with '.join(names)} draws random numbers in evaluation, where it gets no key. "
                "Draw them only if `self.training` is true in a Model, or the argument `training` "
                "in an encoder or a network."
            ) from error
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            frames = [x for x in stack if not any(f"/{p}/" in x.filename for p in _LIBRARIES)]
            place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
            shapes = {path: x.shape for path, x in inputs.blank(self.spec).parts.items()}
            raise UsageError(
                f"{' with '.join(names)} fails on inputs of shape {shapes.get('', shapes)}{place}: "
                f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            ) from error

    def pretrained_variables(self) -> Variables:
        """Reads the variables of each encoder from the setting `pretrained`."""
        source = self.settings.pretrained
        assert source
        is_module = isinstance(self.settings.encoder, ObjectRef)
        tensors = pretrained.of_module(source) if is_module else pretrained.of_resnet(source)
        shapes = traverse_util.flatten_dict(jax.eval_shape(self.init, jax.random.key(0)))
        variables = {}
        for path, like in shapes.items():
            collection, module, *rest = path
            if ENCODER not in module:
                continue
            name = "/".join((collection, *rest))
            if name not in tensors or np.shape(tensors[name]) != like.shape:
                problem = (
                    f"has shape {np.shape(tensors[name])}" if name in tensors else "is missing"
                )
                hint = "" if name in tensors else suggest(name, tensors)
                raise UsageError(
                    f"pretrained = {source!r} does not fit the encoder: {name} {problem}, and "
                    f"should have shape {like.shape}.{hint}"
                )
            variables[path] = tensors[name].astype(like.dtype)
        return traverse_util.unflatten_dict(variables)

    @property
    def _user_code(self) -> list[str]:
        """The names of the module and of the model, as far as they are the user's own."""
        code = self.settings.network or self.settings.encoder
        names = [code.short_name] if isinstance(code, ObjectRef) else []
        return names + ([] if type(self.model) in MODELS.values() else [type(self.model).__name__])

    def _blank_pass(self, variables: Variables, action: PyTree = None) -> tuple[PyTree, Outputs]:
        features = self.encode(variables, inputs.blank(self.spec))
        return self.apply(variables, self._one_carry(), features, jnp.ones((1, 1), bool), action)

    def _one_carry(self) -> PyTree:
        return jax.tree.map(lambda x: x[None], self.initial_carry())

    def _check_outputs(self, variables: Variables) -> None:
        outputs = self.blank_outputs(variables)
        name = f"{type(self.model).__name__}.heads"
        if not isinstance(outputs, Outputs):
            raise UsageError(f"{name} must return Outputs, and not a {type(outputs).__name__}.")
        batch = math.prod(self.spec.agent_shape)
        if np.shape(outputs.value) != (batch,):
            raise UsageError(
                f"{name} returns a value of shape {list(np.shape(outputs.value))} for a batch of "
                f"{batch}, but it must be [batch]."
            )
        self.blank_outputs(variables | {training_mode.KEY: jnp.zeros(2, jnp.uint32)})
