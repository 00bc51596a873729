"""How an env declares that its actions are functions with arguments."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxrl import spaces
from jaxrl.errors import UsageError, suggest
from jaxrl.spaces import FUNCTION, Box, Dict, Discrete, Leaf, MultiDiscrete, Space, StructuredAction

FUNCTIONS, POINTS = "action_functions", "action_points"


def declared(action: Space, attribute: Callable[[str], Any]) -> Space:
    """`action`, as a `StructuredAction` if the env says so. `attribute` gives the env's, or None."""
    if not isinstance(action, Dict):
        return action
    functions, points = attribute(FUNCTIONS), attribute(POINTS)
    arguments, is_table = spaces.children(action), isinstance(functions, Mapping)
    if not is_table and FUNCTION in arguments and (functions is not None or points is not None):
        raise UsageError(
            f"{FUNCTIONS} = {functions!r:.200}: it must be a dict from each function's name to a "
            "list of its arguments."
        )
    if not is_table or any(map(callable, functions.values())):  # the env's own business
        return action
    if arguments.pop(FUNCTION, None) != Discrete(len(functions)):
        raise UsageError(
            f"{FUNCTIONS} names {len(functions)} functions, so the action space needs a "
            f"Discrete({len(functions)}) under the key {FUNCTION!r}."
        )
    uses = tuple(_arguments(name, own, arguments) for name, own in functions.items())
    for name, space in arguments.items():
        if not any(name in own for own in uses):
            raise UsageError(f"{FUNCTIONS}: no function uses {name!r}. Take it out of the space.")
        if not isinstance(space, Leaf):
            raise UsageError(f"the argument {name!r} has parts. Give each a key of its own.")
    points = {} if points is None else points
    if not isinstance(points, Mapping) or not all(isinstance(x, str) for x in points.values()):
        raise UsageError(
            f"{POINTS} = {points!r:.200}: it must map arguments to their images' keys."
        )
    for name in points:
        if name not in arguments:
            raise UsageError(
                f"{POINTS}: there is no argument {name!r}.{suggest(str(name), arguments)}"
            )
    return StructuredAction(action.items, uses, tuple(sorted(points.items())))


def pass_on(env: Any, adapter: Any) -> None:
    """Gives an adapter the declarations of the env in it."""
    inner = getattr(env, "unwrapped", env)
    for name in (FUNCTIONS, POINTS):
        setattr(adapter, name, getattr(env, name, getattr(inner, name, None)))


def check_points(action: Space, images: Mapping[str, Box]) -> None:
    """`images` are those that the actor sees, by their paths."""
    for name, path in action.points if isinstance(action, StructuredAction) else ():
        if path not in images:
            raise UsageError(
                f"{POINTS}: {name!r} points at {path!r}, and the actor sees no such image. "
                f"It sees: {', '.join(map(repr, images)) or 'none'}. Numbers that are no pixels "
                "count as an image with image_layout."
            )
        sides = [images[path].side(axis) for axis in "HW"]
        if spaces.children(action)[name] != MultiDiscrete.of(sides):
            raise UsageError(
                f"{POINTS}: {name!r} is a row and a column of {path!r}, which the agent gets at "
                f"{sides[0]}x{sides[1]}. So its space must be MultiDiscrete({sides})."
            )


def _arguments(function: Any, given: Any, known: Mapping[str, Space]) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple):  # a set has no order
        raise UsageError(f"{FUNCTIONS}: {function!r} has {given!r:.200}, and not a list of names.")
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise UsageError(
                f"{FUNCTIONS}: {function!r} uses {name!r}, and the action space has no such "
                f"argument.{suggest(str(name), known)}"
            )
    return tuple(dict.fromkeys(names))
