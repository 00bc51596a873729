"""What several algorithms declare alike: settings, and the actions that they take."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl import spaces
from jaxrl.config.fields import setting
from jaxrl.spaces import Box, Discrete, Space, StructuredAction


class Takes(NamedTuple):
    description: str
    test: Callable[[Space], bool]
    teams: bool = False


ANYTHING = Takes("any actions", lambda _: True, teams=True)
PLAIN_ACTIONS = Takes(
    "actions without arguments", lambda space: not isinstance(space, StructuredAction)
)
ONE_CHOICE = Takes("one Discrete action", lambda space: isinstance(space, Discrete))
BOUNDED = Takes(
    "continuous actions with finite bounds",
    lambda space: all(
        isinstance(x, Box) and (x.is_bounded or x.scaled) for x in spaces.leaves(space).values()
    ),
)


def rollout_length(default: int) -> Any:
    return setting(default, "steps of each env per iteration", ge=1)


def gamma() -> Any:
    return setting(0.99, "discount", ge=0, le=1)


def entropy_coef(default: float = 0.01) -> Any:
    return setting(default, "weight of the entropy bonus", ge=0)


def value_coef() -> Any:
    return setting(0.5, "weight of the squared value error", ge=0)


def normalize_obs() -> Any:
    text = "standardise each entry of the observation, but for what a pretrained encoder sees"
    return setting(False, text, shapes_policy=True)
