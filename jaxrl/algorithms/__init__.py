"""The algorithms, by name."""

from typing import Any

from jaxrl import spaces
from jaxrl.algorithms.a2c import A2C
from jaxrl.algorithms.acer import ACER
from jaxrl.algorithms.dqn import DQN
from jaxrl.algorithms.i2a.algorithm import I2A
from jaxrl.algorithms.imitation.bc import BC
from jaxrl.algorithms.imitation.gail import GAIL
from jaxrl.algorithms.ppo import PPO
from jaxrl.algorithms.sac import SAC
from jaxrl.algorithms.trpo import TRPO
from jaxrl.errors import UsageError
from jaxrl.spaces.env_spec import EnvSpec

ALGORITHMS: dict[str, Any] = {
    "ppo": PPO,
    "a2c": A2C,
    "trpo": TRPO,
    "acer": ACER,
    "dqn": DQN,
    "sac": SAC,
    "bc": BC,
    "gail": GAIL,
    "i2a": I2A,
}
_SAME_NETWORK = ("ppo", "a2c", "trpo", "bc", "gail")


def algorithm_class(name: str) -> Any:
    """The dataclass of the algorithm with this lower-case name."""
    if name not in ALGORITHMS:
        raise UsageError(f"unknown algorithm {name!r}. Use one of: {', '.join(ALGORITHMS)}.")
    return ALGORITHMS[name]


def can_train(name: str) -> list[str]:
    """The algorithms that can start from a policy of this one."""
    return list(_SAME_NETWORK) if name in _SAME_NETWORK else [name]


def check_spaces(name: str, spec: EnvSpec) -> None:
    """Refuses an env that the algorithm cannot take, and names the algorithms that can."""
    able = [other for other, cls in ALGORITHMS.items() if cls.takes.test(spec.action)]
    able = [other for other in able if ALGORITHMS[other].takes.teams or not spec.players]
    if name not in able and spec.players:
        raise UsageError(
            f"{name} trains one player, and this env is a team's. Use one of: {', '.join(able)}."
        )
    if name not in able:
        raise UsageError(
            f"{name} needs {ALGORITHMS[name].takes.description}, and this env's actions are "
            f"{_named(spec.action)}. Use one of: {', '.join(able)}."
        )


def _named(space: spaces.Space) -> str:
    if isinstance(space, spaces.StructuredAction):
        return "functions with arguments"
    endless = not all(box.is_bounded for box in spaces.boxes(space))
    return f"a {type(space).__name__}" + " without bounds" * endless
