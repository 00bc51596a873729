"""What an agent uses of its network."""

import dataclasses
import math
import traceback
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from jaxrl import spaces
from jaxrl.config.user_code import ObjectRef
from jaxrl.core.types import PyTree
from jaxrl.errors import UsageError, suggest
from jaxrl.networks import inputs, models, pretrained
from jaxrl.networks.blueprint import Kind, NetworkConfig
from jaxrl.networks.features import ENCODER, Encoders, Features
from jaxrl.networks.inputs import Inputs
from jaxrl.networks.models import Body, Outputs

Variables = dict[str, Any]  # Flax's collections, of which only "params" is trained
_CPU_IMAGE_BATCH = 64  # the activations of more images fall out of the cache
_LIBRARIES = ("jax", "flax", "jaxrl/networks")


@dataclass(frozen=True)
class Network(NetworkConfig):
    """`encode` and then `apply` map a carry and a batch of inputs to a carry and `Outputs`."""

    def init(self, key: Array) -> Variables:
        features, made = Encoders(self).init_with_output(key, inputs.blank(self.spec))
        carry = jax.tree.map(lambda x: x[None], self.initial_carry())
        rest = Body(self).init(key, carry, features, jnp.ones((1, 1), bool))
        return {name: {**made.get(name, {}), **rest.get(name, {})} for name in {**made, **rest}}

    def initial_carry(self) -> PyTree:
        return models.initial_carry(self)

    def encode(self, variables: Variables, x: Inputs) -> Features:
        with self.at_precision():
            return Encoders(self).apply(variables, x)  # type: ignore[return-value]

    def apply(
        self,
        variables: Variables,
        carry: PyTree,
        x: Features,
        first: Array,
        action: PyTree = None,
        alive: Array | None = None,
    ) -> tuple[PyTree, Outputs]:
        with self.at_precision():
            return Body(self).apply(variables, carry, x, first, action, alive)  # type: ignore[return-value]

    def for_loss(self) -> "Network":
        return dataclasses.replace(self, in_loss=True)

    def for_tangents(self) -> "Network":
        """Without the CPU's own gradients, which have no forward mode."""
        return dataclasses.replace(self, platform="any", in_loss=False)

    @property
    def is_recurrent(self) -> bool:
        return bool(jax.tree.leaves(jax.eval_shape(self.initial_carry)))

    @property
    def frozen(self) -> bool:
        return self.settings.freeze_encoder and not self.settings.network

    @property
    def stores_features(self) -> bool:
        """Whether a rollout keeps them for learning. It does not where they are large."""
        is_large = self.reads_inputs or self.settings.encoder == "fullyconv"
        return self.frozen and self.kind is Kind.STATE_VALUE and not is_large

    def trained(self, weights: PyTree) -> PyTree:
        """The weights that are not frozen."""
        return {name: x for name, x in weights.items() if not (self.frozen and ENCODER in name)}

    def by_owner(self, weights: PyTree) -> tuple[PyTree, PyTree]:
        """The trained weights on which the policy depends, and those of the critic alone."""
        trained = self.trained(weights)
        critic = {name: x for name, x in trained.items() if name.startswith(("critic", "value"))}
        return {name: x for name, x in trained.items() if name not in critic}, critic

    def takes_raw(self, path: str) -> bool:
        """Whether a part of the observation goes to an encoder that was trained elsewhere."""
        settings = self.settings
        if isinstance(settings.encoder, ObjectRef):
            return bool(settings.pretrained) and self.spec.seen_by(path) == "both"
        leaf = spaces.leaves(self.spec.observation)[path]
        return bool(settings.pretrained) and settings.convolves(leaf)

    @property
    def values_later(self) -> bool:
        """Whether it is cheaper to run the critic on a whole rollout than at each step."""
        settings, leaves = self.settings, spaces.leaves(self.spec.observation).values()
        as_floats_is_larger = any(leaf.dtype == "uint8" for leaf in leaves)
        tied = settings.shared_trunk or self.is_recurrent or settings.network or self.side
        apart = settings.encoder == "mlp" and not tied and not as_floats_is_larger
        return apart or self.kind is not Kind.STATE_VALUE  # whose learners need none of acting's

    @property
    def batch_limit(self) -> int | None:
        """The most rows whose gradient is worth computing at once."""
        learns_to_see = self.settings.network or (
            self.settings.encoder != "mlp" and not self.frozen
        )
        heavy = (learns_to_see or self.side) and spaces.images(self.spec.observation)
        rows = max(1, _CPU_IMAGE_BATCH // math.prod(self.spec.agent_shape))
        return rows if self.platform == "cpu" and heavy else None

    def check(self) -> None:
        """Traces a user's module, so that its faults are reported before anything starts."""
        code = self.settings.network or self.settings.encoder
        if not isinstance(code, ObjectRef):
            return

        def once(key: Array) -> None:
            variables, first = self.init(key), jnp.ones((1, 1), bool)
            carry = jax.tree.map(lambda x: x[None], self.initial_carry())
            self.apply(variables, carry, self.encode(variables, inputs.blank(self.spec)), first)

        try:
            jax.eval_shape(once, jax.random.key(0))
        except UsageError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [x for x in frames if not any(f"/{p}/" in x.filename for p in _LIBRARIES)]
            place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
            shapes = {path: x.shape for path, x in inputs.blank(self.spec).parts.items()}
            raise UsageError(
                f"{code.short_name} fails on inputs of shape {shapes.get('', shapes)}{place}: "
                f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            ) from error

    def with_pretrained(self, variables: Variables) -> Variables:
        """With the weights of `pretrained` in each encoder. Leading axes pass through."""
        source = self.settings.pretrained
        assert source
        is_own = isinstance(self.settings.encoder, ObjectRef)
        stored = pretrained.of_module(source) if is_own else pretrained.of_resnet(source)
        wanted = traverse_util.flatten_dict(jax.eval_shape(self.init, jax.random.key(0)))
        flat = traverse_util.flatten_dict(variables)
        for path in (path for path in flat if ENCODER in path[1]):
            name, shape = "/".join((path[0], *path[2:])), wanted[path].shape
            if name not in stored or np.shape(stored[name]) != shape:
                found = f"has shape {np.shape(stored[name])}" if name in stored else "is missing"
                raise UsageError(
                    f"pretrained = {source!r} does not fit the encoder: {name} {found}, and should "
                    f"have shape {shape}.{'' if name in stored else suggest(name, stored)}"
                )
            flat[path] = np.broadcast_to(stored[name].astype(flat[path].dtype), flat[path].shape)
        return traverse_util.unflatten_dict(flat)
