"""From an env's own spaces to what the agent knows of it, alike for every back end."""

import dataclasses
import math

from jaxrl import spaces
from jaxrl.envs.env_settings import ViewSettings
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import Box, Leaf, MultiDiscrete, Space, StructuredAction, convert, structured
from jaxrl.spaces.env_spec import EnvSpec, space_with_mask, under
from jaxrl.spaces.preprocessing import MASK, Preprocessing

_MAX_UNORDERED = 32  # a Box of more integers than this is learnt as a range
_MAX_CLASSES = 4096


def make_spec(
    raw: Space,
    action: Space,
    view: ViewSettings,
    masks_beside: bool | None = None,
    players: tuple[str, ...] = (),
) -> EnvSpec:
    """`masks_beside` is whether the env has `action_masks()`, or None if it cannot have any."""
    if not view.rescale:
        raw = spaces.changed(_unscaled, raw)
    # A mask names each value of an action, and a point each cell of an image.
    named = _has_mask(raw, view.action_mask, masks_beside) and not isinstance(
        action, StructuredAction
    )
    points = dict(action.points) if isinstance(action, StructuredAction) else {}
    action = spaces.changed(lambda path, x: _action(path, x, view, named or path in points), action)
    images, repeats = bool(spaces.images(raw)), masks_beside is not None
    steps = Preprocessing(
        raw,
        view.greyscale and images,
        (view.resize or ()) if images else (),
        view.frame_stack or 1,
        view.action_repeat if repeats else 1,
    )
    mask = _mask(raw, action, view.action_mask, masks_beside)
    observation = space_with_mask(steps.space, action) if mask == "beside" else steps.space
    changed = mask == "beside" or steps != Preprocessing(raw)
    spec = EnvSpec(observation, action, view.critic_keys, mask, steps if changed else None, players)
    _check_critic_keys(spec, raw)
    structured.check_points(action, spec.images)
    return spec


def _unscaled(path: str, leaf: Leaf) -> Leaf:
    if isinstance(leaf, Box) and leaf.scaled:
        return dataclasses.replace(leaf, white=1.0, scaled=False)
    return leaf


def _action(path: str, leaf: Leaf, view: ViewSettings, values_are_named: bool) -> Leaf:
    """A part of the action as the policy treats it."""
    squashed = view.action_bound == "tanh"
    if isinstance(leaf, MultiDiscrete) and leaf.ordered:
        count = max(leaf.counts)
        if view.rescale and not values_are_named and (squashed or count > _MAX_UNORDERED):
            bounds = Box.bounded(leaf.shape, leaf.lowest.astype(float), leaf.highest.astype(float))
            leaf = dataclasses.replace(bounds, integer=True, env_dtype=leaf.env_dtype)
        elif count > _MAX_CLASSES:
            raise UsageError(
                f"{convert.where('action', path)} is a Box of integers with over "
                f"{_MAX_CLASSES:,} values. That needs rescale, and no action mask."
            )
    if not isinstance(leaf, Box):
        return leaf
    if squashed and not view.rescale and not leaf.is_bounded:
        raise UsageError(
            f"action_bound = 'tanh' needs finite bounds, and {convert.where('action', path)} has "
            "none. Declare them in the env, or turn rescale on."
        )
    return dataclasses.replace(leaf, squashed=squashed, scaled=view.rescale)


def _has_mask(raw: Space, asked: bool | None, beside: bool | None) -> bool:
    inside = any(under(path, MASK) for path in spaces.leaves(raw))
    return asked is not False and bool(asked or beside or inside)


def _mask(raw: Space, action: Space, asked: bool | None, beside: bool | None) -> str | None:
    if asked is False or not (size := spaces.choices(action)):
        return None
    if inside := [leaf for path, leaf in spaces.leaves(raw).items() if under(path, MASK)]:
        if (found := sum(math.prod(leaf.shape) for leaf in inside)) != size:
            each = (
                "function"
                if isinstance(action, StructuredAction)
                else "value of each discrete part"
            )
            raise UsageError(
                f"the observation's {MASK} has {found} entries, and the actions need {size}: one "
                f"for each {each}. With action_mask = false, it is an input like any other."
            )
        return "inside"
    if asked and beside is None:
        raise UsageError(f"action_mask is on, but the observation has no key {MASK!r}.")
    return "beside" if asked or beside else None


def _check_critic_keys(spec: EnvSpec, raw: Space) -> None:
    paths = [path for path in spaces.leaves(raw) if path]
    for key in spec.critic_keys:
        if not any(under(path, key) and spec.seen_by(path) for path in paths):
            raise UsageError(
                f"critic_keys: the observation has no input {key!r}.{suggest(key, paths)} "
                f"It has: {', '.join(paths) or 'no parts'}."
            )
    if not any(spec.seen_by(path) == "both" for path in spaces.leaves(spec.observation)):
        raise UsageError(f"critic_keys = {spec.critic_keys} leaves nothing for the actor to see.")
