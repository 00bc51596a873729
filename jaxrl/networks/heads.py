"""From features to a distribution over an action space."""

import math

import flax.linen as nn
from jax import Array

from jaxrl.networks.dense import Dense
from jaxrl.ops.distributions import Categorical, Distribution, Gaussian
from jaxrl.spaces import Discrete, Space

_GAIN = 0.01  # the first policy hardly depends on the observation


class PolicyHead(nn.Module):
    """Categorical for discrete actions; else Gaussian, with one learnt deviation per entry."""

    space: Space
    log_std_init: float
    cpu_gradient: bool

    @nn.compact
    def __call__(self, x: Array) -> Distribution:
        if isinstance(self.space, Discrete):
            return Categorical(Dense(self.space.n, self.cpu_gradient, _GAIN, name="logits")(x))
        shape = self.space.shape
        mean = Dense(math.prod(shape), self.cpu_gradient, _GAIN, name="mean")(x).reshape(
            len(x), *shape
        )
        start = nn.initializers.constant(self.log_std_init)
        return Gaussian(mean, self.param("log_std", start, shape, "float32"))
