"""Runs a study from its checks to its results."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import optuna

from jaxrl.envs.workers.resources import EnvResources
from jaxrl.errors import DivergenceError
from jaxrl.loggers.console import Console
from jaxrl.runtime import xla
from jaxrl.runtime.multihost import ProcessGroup
from jaxrl.spaces.arithmetic import ceil_div
from jaxrl.storage import files, run_dir
from jaxrl.training.api import start_jax
from jaxrl.training.request import RunRequest
from jaxrl.tuning import report, space, store
from jaxrl.tuning.plan import Plan
from jaxrl.tuning.result import BEST, Tuned
from jaxrl.tuning.search import Search
from jaxrl.tuning.settings import MAX_PARALLEL, TuneSettings
from jaxrl.tuning.training import TrialTrainer

_ROUNDS = 4
_CPU_PARALLEL = 16


def run_study(asked: RunRequest, tuning: TuneSettings) -> Tuned:
    """Starts or resumes a study, and writes its results."""
    folder = Path(asked.output.out) if asked.output.out else None
    if folder:
        store.check_folder(folder)
    console = Console(asked.output.quiet)
    start_jax(asked.chosen, ProcessGroup(), console)
    most = _CPU_PARALLEL if xla.platform() == "cpu" else MAX_PARALLEL
    parallel = tuning.parallel or min(ceil_div(tuning.trials, _ROUNDS), most)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_quiet_optuna())
        env_resources = EnvResources(asked.chosen.get("seed", 0))
        env_resources.members = parallel
        stack.callback(env_resources.close)
        plan = Plan(asked, tuning.search, env_resources)
        shared = store.open_storage(tuning.storage) if tuning.storage else None
        folder = folder or run_dir.numbered(f"tune-{plan.name}")
        stack.enter_context(files.watching_room(folder))
        worker = stack.enter_context(store.claimed(folder))
        storage = shared or store.own_storage(folder)
        name = tuning.study_name or (plan.name if shared else store.only_name(storage, plan.name))
        study = store.open_study(storage, name, plan.identity())

        ranges = " ".join(f"{name}={own}" for name, own in plan.space.items())
        console.say(f"{asked.choice.name} on {plan.base.env_id}, searching {ranges}")
        console.say(
            f"{tuning.trials:,} trials of {plan.base.run.steps:,} steps, {parallel:,} at a time; "
            f"writing to {folder}"
        )
        store.requeue_unfinished(study, worker if shared else None)
        stack.callback(store.requeue_unfinished, study, worker)
        trainer = stack.enter_context(
            contextlib.closing(TrialTrainer(plan, env_resources, console))
        )
        search = Search(study, plan, tuning, trainer, console)
        search.run(parallel, worker)
        return _conclude(study, plan, search.retrain_leaders(), folder, console)


def _conclude(
    study: optuna.Study, plan: Plan, leaders: list[int], folder: Path, console: Console
) -> Tuned:
    ranking = report.rank(study, leaders, plan.space)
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
    files.write_whole(folder / BEST, f"# {note}\n{plan.config(best).to_toml()}".encode())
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
