"""Networks: the models that an algorithm picks from, and the parts to build a new one."""

from jaxrl.networks.base_model import Hidden, Model, Outputs
from jaxrl.networks.config import NetworkConfig
from jaxrl.networks.dense import Dense
from jaxrl.networks.encoders import MLP
from jaxrl.networks.inputs import flatten_observation
from jaxrl.networks.kernels import forward_mode
from jaxrl.networks.models import (
    ActorCritic,
    ActorQCritic,
    BatchNormActorCritic,
    DeterministicActorCritic,
    FlashActorCritic,
    QNetwork,
    TwinQActorCritic,
    state_value,
)

__all__ = [
    "MLP",
    "ActorCritic",
    "ActorQCritic",
    "BatchNormActorCritic",
    "Dense",
    "DeterministicActorCritic",
    "FlashActorCritic",
    "Hidden",
    "Model",
    "NetworkConfig",
    "Outputs",
    "QNetwork",
    "TwinQActorCritic",
    "flatten_observation",
    "forward_mode",
    "state_value",
]
