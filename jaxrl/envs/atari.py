"""Atari's ids, and the protocol that a run asks of Gymnasium's games."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxrl.envs import envpool_options
from jaxrl.envs.env_settings import EnvId, EnvSettings
from jaxrl.envs.workers.atari import Protocol

# Each form of id, and the chance of a sticky action that it stands for.
_FORMS = (
    (re.compile(r"ALE/(\w+)-v5"), 0.25),
    (re.compile(r"(\w+?)(?:NoFrameskip|Deterministic)?-v4"), 0.0),
    (re.compile(r"(\w+?)(?:NoFrameskip|Deterministic)?-v0"), 0.25),
    (re.compile(r"(\w+)-v5"), 0.0),
)
_NEED_RAW_FRAMES = (
    "AtariPreprocessing",
    "FrameStackObservation",
    "GrayscaleObservation",
    "MaxAndSkipObservation",
)


def read_id(name: str) -> tuple[str, float] | None:
    """The game and the chance of a sticky action, if `name` is of the form of an Atari id."""
    found = ((form.fullmatch(name), sticky) for form, sticky in _FORMS)
    return next(((match[1], sticky) for match, sticky in found if match), None)


def as_chosen(env: EnvId, chosen: Mapping[str, Any]) -> EnvId:
    """One of Gymnasium's games, under envpool's id and preset unless it is left raw."""
    follows = chosen.get("atari_protocol")
    if follows is None:
        wrappers = {x.code.short_name for x in chosen.get("wrapper", ())}
        options = chosen.get("env_kwargs", {}).keys()
        follows = wrappers.isdisjoint(_NEED_RAW_FRAMES) and not options & {"obs_type", "continuous"}
    if not follows:
        remark = "the game gets neither the Atari protocol nor its preset (see atari_protocol)"
        return dataclasses.replace(env, family="custom", remark=remark)
    game, _ = read_id(env.id) or (env.id, None)
    return dataclasses.replace(env, id=f"{game}-v5")


def protocol(env: EnvId, settings: EnvSettings) -> tuple[Protocol, dict[str, Any]]:
    """Also returns the options that are left for ale-py."""
    options = dict(settings.env_kwargs)
    if "frameskip" in options:
        options["frame_skip"] = options.pop("frameskip")
    own = {
        field.name: envpool_options.value(field.name, options.pop(field.name), field.default)
        for field in dataclasses.fields(Protocol)
        if field.name in options and field.default is not dataclasses.MISSING
    }
    if settings.time_limit:
        own["max_episode_steps"] = settings.time_limit * settings.view.action_repeat
    made = Protocol(settings.view.frames(env), settings.episodic_life, **own)
    return made, made.game_options | options
