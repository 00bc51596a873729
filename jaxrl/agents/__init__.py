"""The algorithms, by name."""

from typing import Any

from jaxrl.agents.ppo import PPO
from jaxrl.errors import UsageError

AGENTS: dict[str, Any] = {"ppo": PPO}


def agent_class(name: str) -> Any:
    """The dataclass of the algorithm with this lower-case name."""
    if name not in AGENTS:
        raise UsageError(f"unknown algorithm {name!r}. Use one of: {', '.join(AGENTS)}.")
    return AGENTS[name]
