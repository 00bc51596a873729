"""What a resume takes of the code and objects that the user gives again. It changes no setting."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from jaxrl.config import literals, tables, trust
from jaxrl.config.tables import Values
from jaxrl.config.user_code import ObjectRef
from jaxrl.errors import UsageError
from jaxrl.storage import policy_file
from jaxrl.training.request import RunRequest

GIVEN_AGAIN = ("backend", "env_kwargs", "eval_env_kwargs", "wrapper", *trust.MODULES)


def validate(
    path: Path, asked: RunRequest, env: ObjectRef | None, trusted: bool, has_checkpoint: bool
) -> RunRequest:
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
        trust.check(str(path), _taken_on_trust(stored, given, has_checkpoint))
    env, kept = given.pop("env", asked.env), _masks_as_begun(path, asked)
    return dataclasses.replace(asked, env=env, stored=kept, given=given)


def check_experts(stored: Values, planned: Values) -> None:
    """The files of a swept `expert` have their checksums side by side in the config."""
    if stored.get("expert_sha256") not in (None, planned.get("expert_sha256")):
        raise UsageError(
            "a file that the sweep names as expert has changed since the run began. Put it back."
        )


def _taken_on_trust(stored: Values, given: Values, has_checkpoint: bool) -> Values:
    """The run's settings that a resume acts on, and that the user has not given again."""
    sweep, unread = stored.get("sweep", {}), []
    if stored.get("expert_sha256") and "expert" not in sweep:
        unread += ["expert"]  # no file is used but the one that the run has already read
    if has_checkpoint:  # which has replaced the first weights
        unread += ["init_from", "model_from"] + ["pretrained"] * bool(stored.get("encoder"))
    values = trust.not_given(
        stored | {"sweep": trust.not_given(sweep, dict.fromkeys(unread))}, given
    )
    return {name: x for name, x in values.items() if name not in unread}


def _masks_as_begun(path: Path, asked: RunRequest) -> Values:
    """A config does not say whether an env's masks were found, and the run's policy does."""
    if asked.stored.get("backend") == "gymnasium" and "action_mask" not in asked.stored:
        with contextlib.suppress(UsageError):  # the run may have no sound policy yet
            described = policy_file.read(path).descriptions
            if all(x["settings"].get("action_mask") is False for x in described):
                return asked.stored | {"action_mask": False}
    return asked.stored


def _again(stored: Any, given: Any) -> Any:
    """An object that stands for named code keeps that name in the config."""
    if isinstance(given, ObjectRef):
        if not isinstance(stored, ObjectRef) or not given.stands_for(stored):
            raise ValueError
        return given if given.value is None else ObjectRef(stored.name, given.value)
    if isinstance(given, tuple):
        return tuple(_again(*pair) for pair in zip(stored or (), given, strict=True))
    if isinstance(given, dict):
        if literals.stored(tables.merged(stored or {}, given)) != literals.stored(stored or {}):
            raise ValueError
        return given
    if not hasattr(given, "code"):
        if given != stored:
            raise ValueError
        return given
    if not stored.code.is_unresolved and given.options != stored.options:
        raise ValueError
    return dataclasses.replace(given, code=_again(stored.code, given.code))
