"""A study's folder, and its record in Optuna's storage."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.trial import FrozenTrial, TrialState

from jaxrl.config.tables import Values, by_path
from jaxrl.errors import UsageError
from jaxrl.storage import files, links, run_dir

FORMAT_VERSION = 1
DATABASE = "study.db"
# The keys of the user attributes that jaxrl gives a study or a trial.
IDENTITY = "jaxrl"
RETRAINED = "jaxrl.retrained.{}"
WORKER = "worker"
SEED = "seed"
CAUSE = "failure"


def check_folder(out: Path) -> None:
    """Refuses a folder that is neither free nor a study's."""
    if not (out / run_dir.STUDY).is_file():
        run_dir.check_free(out, run_dir.STUDY)


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[str]:
    """Creates or takes over a study's folder, and yields the id that marks its trials."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"out = '{folder}' cannot be written: {error.strerror}.") from None
    with run_dir.locked(folder):
        links.refuse_links(folder.glob(f"{DATABASE}*"))
        links.unshare(folder.glob(f"{DATABASE}*"))
        yield files.lasting_id(folder / run_dir.STUDY, FORMAT_VERSION)


def open_storage(url: str, name: str = "storage") -> Any:
    """Connects to a database. An error gives its `name`, since the URL may hold a password."""
    try:
        return optuna.storages.RDBStorage(url)
    except Exception as error:  # Each database's driver has errors of its own.
        cause = error.__cause__ or error
        text = " ".join(f"{type(cause).__name__}: {cause}".split()).replace(url, "the URL")
        raise UsageError(f"{name} cannot be opened: {text:.300}") from None


def own_storage(folder: Path) -> Any:
    """Opens the SQLite file in a study's folder, and creates it first if need be."""

    def connect(file: Path) -> Any:
        url = sqlalchemy.URL.create("sqlite", database=str(file.absolute()))
        return open_storage(url.render_as_string(), str(folder / DATABASE))

    if not (folder / DATABASE).exists():  # A kill must not leave it with half of its tables.
        with files.replacing(folder / DATABASE) as partial:
            connect(partial).engine.dispose()
    return connect(folder / DATABASE)


def only_name(storage: Any, usual: str) -> str:
    """Returns the name of the study that a folder's own database has, or else `usual`."""
    return next(iter(optuna.get_all_study_names(storage)), usual)


def open_study(storage: Any, name: str, identity: Values) -> optuna.Study:
    """Creates a study, or opens one whose trials were made with the same settings."""
    study = optuna.create_study(
        storage=storage, study_name=name, direction="maximize", load_if_exists=True
    )
    stored = study.user_attrs.get(IDENTITY)
    if stored is None and study.trials:
        raise UsageError(f"the study {name} is not one of jaxrl's. Choose another study_name.")
    if stored is None:
        study.set_user_attr(IDENTITY, {"format_version": FORMAT_VERSION, **identity})
        return study
    files.check_version(Path(name), stored.pop("format_version", None), FORMAT_VERSION)
    before, now = by_path(stored), by_path(identity)
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) != now.get(key):
            raise UsageError(
                f"the study {name} has {key} = {before.get(key, 'unset')}, and not "
                f"{now.get(key, 'unset')}. Give the settings that it began with, or another out "
                "or study_name."
            )
    return study


def requeue_unfinished(study: optuna.Study, worker: str | None) -> None:
    """Gives up the trials that a worker has left running, and queues their settings again.

    With a `worker` of None, those are all running trials.
    """
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        if worker in (None, trial.user_attrs.get(WORKER)):
            study.tell(trial.number, state=TrialState.FAIL)
            if trial.params:
                study.enqueue_trial(trial.params)


def counted_trials(study: optuna.Study) -> list[FrozenTrial]:
    """Returns the trials that count towards the budget: not those queued, or cut off by a kill."""
    return [
        trial
        for trial in study.get_trials(deepcopy=False)
        if trial.state != TrialState.WAITING
        and (trial.state != TrialState.FAIL or CAUSE in trial.user_attrs)
    ]
