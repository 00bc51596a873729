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
    return setting(0.5, "weight of the critic's loss", ge=0, schedule=True)


def normalize_obs() -> Any:
    text = "standardise each entry of the observation, but for what a pretrained encoder sees"
    return setting(False, text, shapes_policy=True)


def epochs() -> Any:
    return setting(4, "passes over each rollout", ge=1)


def epsilon() -> Any:
    text = "the first probability of a random action"
    return setting(1.0, text, ge=0, le=1, schedule="linear:0.05@10%")


def dueling() -> Any:
    text = "learn a state's value and the actions' advantages apart"
    return setting(False, text, shapes_policy=True)


def temperature() -> Any:
    return setting(1.0, "the first weight of the entropy, which is learnt", gt=0)


def target_entropy() -> Any:
    text = "the entropy that the temperature aims at, for actions scaled to [-1, 1]"
    return setting(None, f"{text}. Default: -1 for each of them, or in flashsac -0.48")


def policy_delay(default: int) -> Any:
    return setting(default, "steps of the critics for each step of the policy", ge=1)
