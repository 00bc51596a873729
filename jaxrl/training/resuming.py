"""What a resume takes of the code and objects that the user gives again. It changes no setting."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxrl import objects, settings
from jaxrl.errors import UsageError
from jaxrl.imports import Code
from jaxrl.runs import trust
from jaxrl.settings import Values
from jaxrl.training.request import Request

GIVEN_AGAIN = ("env_kwargs", "eval_env_kwargs", "wrapper", *trust.MODULES)


def checked(path: Path, asked: Request, env: Code | None, trusted: bool) -> Request:
    """`asked` has the run's own env, and `env` is the one that the user has given, if any."""
    stored: Values = {**asked.stored, "env": asked.env}
    given: Values = asked.given | ({"env": env} if env else {})
    for name in given.keys() & {"env", *GIVEN_AGAIN}:
        try:
            given[name] = _again(stored.get(name), given[name])
        except ValueError:
            raise UsageError(
                f"{name} differs from the run's, and a resume changes no setting. Give what "
                f"{path}/config.toml has, or start a new run with init_from."
            ) from None
    if not trusted:
        values = {name: x for name, x in stored.items() if name not in given}
        for name in stored.get("sweep", {}).keys() & set(trust.MODULES):
            values[name] = list(map(Code.of, stored["sweep"][name]))
        trust.check(str(path), values)
    return dataclasses.replace(asked, env=given.pop("env", asked.env), given=given)


def _again(stored: Any, given: Any) -> Any:
    """An object that stands for named code keeps that name in the config."""
    if isinstance(given, Code):
        if not isinstance(stored, Code) or not given.stands_for(stored):
            raise ValueError
        return given if given.value is None else Code(stored.name, given.value)
    if isinstance(given, tuple):
        return tuple(_again(*pair) for pair in zip(stored or (), given, strict=True))
    if isinstance(given, dict):
        if objects.stored(settings.merged(stored or {}, given)) != objects.stored(stored or {}):
            raise ValueError
        return given
    if not hasattr(given, "code"):
        if given != stored:
            raise ValueError
        return given
    if not stored.code.is_lost and given.options != stored.options:
        raise ValueError
    return dataclasses.replace(given, code=_again(stored.code, given.code))
