"""The record of what a study's trials were made with, which all later trials must agree with."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from jaxrl.config.tables import Values, by_path
from jaxrl.errors import UsageError, masked_values
from jaxrl.spaces import ceil_div
from jaxrl.storage import config_file, files, migrations
from jaxrl.tuning import inputs
from jaxrl.tuning.database import Database
from jaxrl.tuning.inputs import Checksums
from jaxrl.tuning.plan import Plan

FORMAT_VERSION = 2
KEY = "jaxrl"  # The study's user attribute.
_MAX_STORED_STEP = 2**31 - 1  # Optuna's column for a step has 32 bits.


@dataclass(frozen=True)
class Record:
    """What the study's user attribute `jaxrl` holds.

    Attributes:
        settings: The result of `Plan.identity`.
        inputs: The checksums of the files, the code and the objects that the settings name.
        backend: The env's back end, which the settings name only if the user did.
        steps: The budget of a trial.
        step_unit: How many env steps are one step of Optuna's. The last one may have fewer.
        config_version: The format of a config when the study began, whose meaning it keeps.
    """

    settings: Values
    inputs: Checksums
    backend: str
    steps: int
    step_unit: int
    config_version: int

    @classmethod
    def of(cls, plan: Plan, checksums: Checksums) -> "Record":
        """Returns the record of a study that begins now."""
        steps = plan.base.run.steps
        unit = 1 if steps <= _MAX_STORED_STEP else plan.eval_every
        backend = plan.base.env_id.backend_name
        return cls(
            masked_values(plan.identity()),
            checksums,
            backend,
            steps,
            unit,
            config_file.FORMAT_VERSION,
        )

    def to_optuna(self, step: int) -> int:
        """Returns the step under which Optuna stores an evaluation."""
        return ceil_div(step, self.step_unit)

    def from_optuna(self, step: int) -> int:
        """Undoes `to_optuna`."""
        return min(step * self.step_unit, self.steps)

    def migrated(self) -> Values:
        """Returns the added settings that keep the trials as they were when the study began."""
        stored = {"backend": self.backend} | self.settings
        found = migrations.settings(self.config_version, stored["env"], stored)
        return {name: x for name, x in found.items() if name not in stored}

    def to_json(self) -> Values:
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}


def open_study(
    database: Database, name: str, now: Record, allow_changes: bool, warn: Callable[[str], None]
) -> tuple[optuna.Study, Record]:
    """Creates a study, or opens one whose trials were made with the same settings and inputs."""
    storage: Any = database
    study = optuna.create_study(
        storage=storage, study_name=name, direction="maximize", load_if_exists=True
    )
    if not study.get_trials(deepcopy=False):
        database.set_once(name, KEY, json.dumps(now.to_json()))
    stored = study.user_attrs.get(KEY)
    if stored is None:
        raise UsageError(f"the study {name} is not one of jaxrl's. Choose another study_name.")
    version = stored.pop("format_version", None)
    files.check_version(Path(name), version, FORMAT_VERSION)
    record = Record(**stored) if version > 1 else _from_version_1(stored, now, study)
    _check_settings(name, record, now.settings)
    if version == 1 and now.inputs:
        warn(
            f"the study {name} has no checksums yet, so it takes {', '.join(now.inputs)} to be as "
            "they were when it began."
        )
    if changes := ", ".join(inputs.changed(record.inputs, now.inputs)):
        if not allow_changes:
            raise UsageError(
                f"the study {name} began with other contents of {changes}, so its scores would not "
                "hold. Give another out or study_name, or --allow-changes if the task is the same."
            )
        warn(f"the study {name} keeps its scores, although it began with other {changes}.")
        record = dataclasses.replace(record, inputs=now.inputs)
    if version == 1 or changes:
        study.set_user_attr(KEY, record.to_json())
    return study, record


def note_writes(
    study: optuna.Study, names: list[str], has_stepped: bool, warn: Callable[[str], None]
) -> None:
    """Stops comparing those of the written paths that are an env's logs.

    A log is new, or is written as soon as envs step. Data that is edited later stays compared.

    Args:
        study: The study.
        names: The inputs that have been written since the last call.
        has_stepped: Whether the study had an evaluation before any of them was written.
        warn: Receives the text of each warning.
    """
    if not names:
        return
    stored = study.user_attrs[KEY]
    kept = dict(stored["inputs"])
    for name in (name for name in names if name in kept):
        if kept[name]["sha256"] and has_stepped:
            warn(
                f"{name} was written while the study ran, so its trials may have read different "
                "contents. To resume, put the old contents back, or give --allow-changes."
            )
        elif kept.pop(name)["sha256"]:
            warn(f"{name} was written as the study began, so it counts as a log, and not as data.")
    if kept != stored["inputs"]:
        study.set_user_attr(KEY, stored | {"inputs": kept})


def _from_version_1(settings: Values, now: Record, study: optuna.Study) -> Record:
    """Version 1 held only the settings, with any passwords, and Optuna's steps were env steps."""
    has_scores = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    unit = 1 if has_scores else now.step_unit
    return dataclasses.replace(
        now, settings=masked_values(settings), step_unit=unit, config_version=3
    )


def _check_settings(name: str, record: Record, settings: Values) -> None:
    before, now = (by_path(record.migrated() | x) for x in (record.settings, settings))
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            raise UsageError(
                f"the study {name} has {key} = {before.get(key, 'unset')}, and not "
                f"{now.get(key, 'unset')}. Give the settings that it began with, or another out "
                "or study_name."
            )
