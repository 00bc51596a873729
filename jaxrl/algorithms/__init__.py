"""The built-in algorithms, which can be subclassed, and the parts that they are made of."""

from jaxrl.algorithms.a2c import A2C
from jaxrl.algorithms.acer import ACER
from jaxrl.algorithms.common.advantages import Minibatch
from jaxrl.algorithms.common.epochs import Epochs
from jaxrl.algorithms.common.normalizer import Normalizer
from jaxrl.algorithms.common.off_policy import LearnerState, OffPolicyState
from jaxrl.algorithms.common.on_policy import OnPolicyState
from jaxrl.algorithms.common.optimizer import Optimizer
from jaxrl.algorithms.common.params import Params
from jaxrl.algorithms.common.target_network import PeriodicTarget, SoftTarget
from jaxrl.algorithms.crossq import CrossQ
from jaxrl.algorithms.dqn import DQN, Rainbow
from jaxrl.algorithms.flashsac import FlashSAC
from jaxrl.algorithms.i2a.algorithm import I2A
from jaxrl.algorithms.imitation.bc import BC
from jaxrl.algorithms.imitation.distill import Distill
from jaxrl.algorithms.imitation.gail import GAIL
from jaxrl.algorithms.ppo import PPO
from jaxrl.algorithms.pqn import PQN
from jaxrl.algorithms.sac import SAC
from jaxrl.algorithms.symmetry import MirrorSymmetry
from jaxrl.algorithms.td3 import TD3
from jaxrl.algorithms.trpo import TRPO
from jaxrl.core.algorithm import (
    ANY_ACTIONS,
    BOUNDED_ACTIONS,
    DISCRETE_ACTIONS,
    PLAIN_ACTIONS,
    Algorithm,
    SupportedActions,
)
from jaxrl.replay.sampling import ReplayBatch

__all__ = [
    "A2C",
    "ACER",
    "ANY_ACTIONS",
    "BC",
    "BOUNDED_ACTIONS",
    "DISCRETE_ACTIONS",
    "DQN",
    "GAIL",
    "I2A",
    "PLAIN_ACTIONS",
    "PPO",
    "PQN",
    "SAC",
    "TD3",
    "TRPO",
    "CrossQ",
    "Distill",
    "Epochs",
    "FlashSAC",
    "LearnerState",
    "Minibatch",
    "MirrorSymmetry",
    "Normalizer",
    "OffPolicyState",
    "OnPolicyState",
    "Optimizer",
    "Params",
    "PeriodicTarget",
    "Rainbow",
    "ReplayBatch",
    "SoftTarget",
    "SupportedActions",
]

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "a2c": A2C,
    "trpo": TRPO,
    "acer": ACER,
    "dqn": DQN,
    "rainbow": Rainbow,
    "pqn": PQN,
    "sac": SAC,
    "td3": TD3,
    "crossq": CrossQ,
    "flashsac": FlashSAC,
    "bc": BC,
    "gail": GAIL,
    "distill": Distill,
    "i2a": I2A,
}
