"""Settings that several algorithms declare alike."""

from typing import Any

from jaxrl.config.fields import setting


def rollout_length(default: int) -> Any:
    return setting(default, "steps of each env per iteration", ge=1, affects_memory=True)


def gamma() -> Any:
    return setting(0.99, "the discount factor", ge=0, le=1, schedule=True)


def entropy_coef(default: float = 0.01) -> Any:
    return setting(default, "weight of the entropy bonus", ge=0, schedule=True)


def value_coef() -> Any:
    return setting(0.5, "weight of the squared value error", ge=0, schedule=True)


def normalize_obs() -> Any:
    text = "standardise each entry of the observation, but for what a pretrained encoder sees"
    return setting(False, text, shapes_policy=True)
