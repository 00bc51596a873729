"""The algorithms, by name."""

from typing import Any

from jaxrl import spaces
from jaxrl.agents.a2c import A2C
from jaxrl.agents.acer import ACER
from jaxrl.agents.bc import BC
from jaxrl.agents.dqn import DQN
from jaxrl.agents.gail import GAIL
from jaxrl.agents.i2a import I2A
from jaxrl.agents.ppo import PPO
from jaxrl.agents.sac import SAC
from jaxrl.agents.trpo import TRPO
from jaxrl.errors import UsageError
from jaxrl.spec import EnvSpec

AGENTS: dict[str, Any] = {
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


def agent_class(name: str) -> Any:
    """The dataclass of the algorithm with this lower-case name."""
    if name not in AGENTS:
        raise UsageError(f"unknown algorithm {name!r}. Use one of: {', '.join(AGENTS)}.")
    return AGENTS[name]


def can_train(name: str) -> list[str]:
    """The algorithms that can start from a policy of this one."""
    return list(_SAME_NETWORK) if name in _SAME_NETWORK else [name]


def check_spaces(name: str, spec: EnvSpec) -> None:
    """Refuses an env that the algorithm cannot take, and names the algorithms that can."""
    able = [other for other, cls in AGENTS.items() if cls.takes.test(spec.action)]
    able = [other for other in able if AGENTS[other].takes.teams or not spec.players]
    if name not in able and spec.players:
        raise UsageError(
            f"{name} trains one player, and this env is a team's. Use one of: {', '.join(able)}."
        )
    if name not in able:
        raise UsageError(
            f"{name} needs {AGENTS[name].takes.description}, and this env's actions are "
            f"{_named(spec.action)}. Use one of: {', '.join(able)}."
        )


def _named(space: spaces.Space) -> str:
    if isinstance(space, spaces.Command):
        return "functions with arguments"
    endless = not all(box.is_bounded for box in spaces.boxes(space))
    return f"a {type(space).__name__}" + " without bounds" * endless
