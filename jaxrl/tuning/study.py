"""Runs a study from its checks to its results."""

import contextlib
import dataclasses
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import optuna

from jaxrl.config import fields
from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import DivergenceError, StorageError, masked
from jaxrl.loggers.console import Console
from jaxrl.planning.request import RunRequest
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.storage import files, run_dir
from jaxrl.training.api import start_jax
from jaxrl.tuning import database, report, space, store
from jaxrl.tuning.inputs import Inputs
from jaxrl.tuning.plan import Plan
from jaxrl.tuning.record import Record, note_writes, open_study
from jaxrl.tuning.result import BEST, Tuned
from jaxrl.tuning.search import Search, settings_of
from jaxrl.tuning.settings import TuneSettings
from jaxrl.tuning.training import TrialTrainer


def run_study(asked: RunRequest, tuning: TuneSettings) -> Tuned:
    """Starts or resumes a study, and writes its results."""
    launched = time.time()
    folder = Path(asked.output.out) if asked.output.out else None
    if folder:
        store.check_folder(folder)
    console = Console(asked.output.quiet)
    start_jax(asked.user_settings, ProcessGroup(), console)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_quiet_optuna())
        plan, env_resources = _plan(asked, tuning, stack)
        shared = database.shared(tuning.storage, console.warn) if tuning.storage else None
        inputs = Inputs(plan.named(), launched)
        folder = folder or run_dir.numbered(f"tune-{plan.name}")
        stack.enter_context(files.watching_room(folder))
        worker = stack.enter_context(store.claimed(folder))
        storage = shared or database.in_folder(folder, console.warn)
        storage.worker = worker
        name = tuning.study_name or (plan.name if shared else store.only_name(storage, plan.name))
        now = Record.of(plan, inputs.checksums)
        study, record = open_study(storage, name, now, tuning.allow_changes, console.warn)
        if migrated := record.migrated():
            known = plan.base.declarations
            migrated = {name: x for name, x in migrated.items() if name in known}
            stored = fields.parse(known, migrated) | asked.file_settings
            env_resources.close()
            plan, env_resources = _plan(
                dataclasses.replace(asked, file_settings=stored), tuning, stack
            )
        trials = study.get_trials(deepcopy=False)
        drawn = {name: x for trial in trials for name, x in trial.distributions.items()}
        plan.space = space.continued(plan.space, drawn)
        has_stepped = any(trial.intermediate_values for trial in trials)

        def note_outputs() -> None:
            nonlocal has_stepped
            note_writes(study, inputs.take_outputs(), has_stepped, console.warn)
            has_stepped = True

        def tidy_up() -> None:
            storage.patience = 0  # The next launch does what this one cannot.
            with contextlib.suppress(StorageError):
                store.requeue_unfinished(study, worker)
                note_outputs()

        ranges = " ".join(f"{name}={own}" for name, own in plan.space.items())
        console.say(masked(f"{asked.choice.name} on {plan.base.env_id}, searching {ranges}"))
        console.say(
            f"{tuning.trials:,} trials of {plan.base.run.steps:,} steps, {plan.parallel:,} at a "
            f"time; writing to {folder}"
        )
        store.requeue_unfinished(study, worker if shared else None)
        stack.callback(tidy_up)
        trainer = stack.enter_context(
            contextlib.closing(TrialTrainer(plan, env_resources, console))
        )
        search = Search(study, record, plan, tuning, trainer, console, note_outputs)
        search.run(worker)
        tuned = _conclude(study, record, plan, search.retrain_leaders(), folder, console)
        return dataclasses.replace(tuned, study=storage.plain_study(name))


def _plan(
    asked: RunRequest, tuning: TuneSettings, stack: contextlib.ExitStack
) -> tuple[Plan, EnvResources]:
    """Returns the plan and what holds its envs, which `stack` closes."""
    env_resources = EnvResources(asked.user_settings.get("seed", 0))
    stack.callback(env_resources.close)
    return Plan(asked, tuning, env_resources), env_resources


def _conclude(
    study: optuna.Study,
    record: Record,
    plan: Plan,
    leaders: list[int],
    folder: Path,
    console: Console,
) -> Tuned:
    ranking = report.rank(study, record, leaders, plan.space)
    elsewhere = len(store.counted_trials(study)) - len(ranking)
    if elsewhere:
        console.warn(f"{elsewhere:,} trials are still running elsewhere, and are not ranked.")
    if ranking:
        report.write_table(folder, ranking, plan.space)
        report.write_plot(folder, ranking, plan.space, report.importances(study))
        console.say(report.as_text(ranking, plan.space))
    if not ranking or ranking[0]["new_seeds_mean"] is None:
        causes = [f" In trial {x['trial']}, {x['failure']}" for x in ranking if x["failure"]]
        what = "each leader has diverged on a new seed" if leaders else "no trial is complete"
        raise DivergenceError(f"{what}, so there is no {BEST}.{''.join(causes[:1])}")
    top = ranking[0]
    best = space.values_of(plan.space, top)
    note = f"Trial {top['trial']} has a mean return of {top['new_seeds_mean']:.7g} on new seeds."
    config = plan.config(settings_of(plan, study.get_trials(deepcopy=False)[top["trial"]]))
    files.write_whole(folder / BEST, f"# {note}\n{config.to_toml()}".encode())
    console.say(f"{note} Train it with `jaxrl train {folder / BEST}`.")
    return Tuned(folder, best, top["new_seeds_mean"], ranking, study)


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    """Hides Optuna's line for each trial, and its notes on features that are new."""
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(before)
